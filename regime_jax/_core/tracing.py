"""The conventions that every kernel shares: compilation, pytrees and batching."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key, PRNGKeyArray

Arguments = ParamSpec("Arguments")
T = TypeVar("T")

# Batched work is cut into chunks of about this many numbers, 1 MB for each float32 array. A `vmap`
# over seeds multiplies that, unseen from here.
CHUNK_ELEMENTS = 2**18

RECORDS: dict[str, type] = {}


@contextlib.contextmanager
def conventions() -> Iterator[None]:
    """Broadcast and promote as NumPy does, whatever the user has set, and forgo a GPU's TF32."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        yield


def public(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Run a function that users call under the `conventions`, in the precision of its data.

    That is float32, even where float64 is enabled, if all its matrices and tables are float32.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        double = jax.enable_x64.value
        if double:
            double = not _single((args, kwargs))
            args, kwargs = _in_precision((args, kwargs), np.float64 if double else np.float32)
        with conventions(), jax.enable_x64(double):
            return function(*args, **kwargs)

    return call


def _in_precision(arguments: T, dtype: type) -> T:
    """Cast JAX's float arrays, so that the records of one call agree. NumPy's are cast later."""

    def convert(leaf: Any) -> Any:
        floating = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(dtype) if floating and leaf.dtype != dtype else leaf

    return jax.tree.map(convert, arguments, is_leaf=lambda node: isinstance(node, list))


def _single(arguments: Any) -> bool:
    leaves = jax.tree.leaves(arguments, is_leaf=lambda node: isinstance(node, list))
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray)]
    floats = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    deciding = [array for array in floats if array.ndim > 1] or floats
    return {array.dtype for array in deciding} == {np.dtype(np.float32)}


def kernel(*static: str) -> Callable[[Callable[Arguments, T]], Callable[Arguments, T]]:
    """`jax.jit` with the named arguments static, under the package's `conventions`."""

    def decorate(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
        @functools.wraps(function)
        def precise(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
            with conventions():
                return function(*args, **kwargs)

        return cast(Callable[Arguments, T], jax.jit(precise, static_argnames=static))

    return decorate


def static(default: Any = dataclasses.MISSING) -> Any:
    """A record's field that is part of its structure (a size or a mode), and so is not a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


def unsaved() -> Any:
    """A static field for one of the user's functions, which `save` writes as None."""
    return dataclasses.field(default=None, metadata={"static": True, "unsaved": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static, unsaved))
def record(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that is a pytree, and that `save` and `load` know by name."""
    RECORDS[cls.__name__] = cls
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def numbered_keys(key: PRNGKeyArray, count: int, start: Any = 0) -> Key[Array, "count"]:
    """One key for each item. An item's key does not depend on how many others there are."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, start + jnp.arange(count))


def scan(
    traced: bool, step: Callable[[T, Any], tuple[T, Any]], carry: T, inputs: Any
) -> tuple[T, Any]:
    """`lax.scan`, or the same loop in Python if its body cannot be traced."""
    if traced:
        return jax.lax.scan(step, carry, inputs)
    outputs = []
    for index in range(leading(inputs)):
        carry, output = step(carry, take(inputs, index))
        outputs.append(output)
    return carry, jax.tree.map(lambda *leaves: np.stack(leaves), *outputs)


def repeat(traced: bool, unfinished: Callable[[T], Any], step: Callable[[T], T], carry: T) -> T:
    """`lax.while_loop`, or the same loop in Python if its body cannot be traced."""
    if traced:
        return jax.lax.while_loop(unfinished, step, carry)
    while unfinished(carry):
        carry = step(carry)
    return carry


def in_chunks(function: Callable[[Any], T], inputs: Any, size: int, traced: bool = True) -> T:
    """Apply a function of a batch to at most `size` rows of the leading axis at a time."""
    count = leading(inputs)
    chunks = -(-count // max(1, size))
    if chunks <= 1:
        return function(inputs)
    size = -(-count // chunks)
    if not traced:
        parts = (take(inputs, slice(start, start + size)) for start in range(0, count, size))
        return concatenated(*map(function, parts))
    # Equal chunks compile once; `lax.map(batch_size=)` would compile the remainder again.
    rows = jnp.minimum(jnp.arange(chunks * size), count - 1).reshape(chunks, size)
    return take(
        merged(jax.lax.map(lambda chunk: function(take(inputs, chunk)), rows)), slice(count)
    )


def chunked_map(function: Callable[[Any], T], inputs: Any, *, elements_each: int) -> T:
    """`vmap` over the leading axis, a chunk at a time when all at once would be too large."""
    return in_chunks(jax.vmap(function), inputs, CHUNK_ELEMENTS // elements_each)


def leading(tree: Any) -> int:
    """The length of the leaves' leading axis."""
    return len(jax.tree.leaves(tree)[0])


def merged(tree: T) -> T:
    """Merge the two leading axes of every leaf."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def transposed(tree: T) -> T:
    """Swap the two leading axes of every leaf."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)


def concatenated(*trees: T) -> T:
    """Join trees along the leading axis. NumPy leaves stay on the host, in their own precision."""

    def join(*leaves: Any) -> Any:
        on_host = any(isinstance(leaf, np.ndarray) for leaf in leaves) and not is_traced(leaves)
        return (np if on_host else jnp).concatenate(leaves)

    # By leaves, since a state's own container types do not survive `save` and `load`.
    leaves = map(join, *map(jax.tree.leaves, trees))
    return jax.tree.unflatten(jax.tree.structure(trees[-1]), leaves)


def as_vector(tree: Any) -> Array:
    """A pytree's numbers as one float vector, without any random keys that it carries."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    numbers = [x for x in leaves if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]
    return jnp.concatenate([leaf.astype(float).ravel() for leaf in numbers])


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def is_plain(*values: Any) -> bool:
    """Whether these are concrete, and no `jit` is tracing the call."""
    return not is_traced((values, _probe()))


@jax.jit
def _probe() -> Array:
    return jnp.zeros(1)


def take(tree: T, index: Any) -> T:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)
