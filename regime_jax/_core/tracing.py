"""The conventions that every kernel shares: compilation, pytrees and batching."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key, PRNGKeyArray

Arguments = ParamSpec("Arguments")
T = TypeVar("T")

# Batched work is cut into chunks of about this many numbers, 1 MB for each float32 array. A `vmap`
# over seeds multiplies that, unseen from here.
CHUNK_ELEMENTS = 2**18

RECORDS: dict[str, type] = {}


def kernel(*static: str) -> Callable[[Callable[Arguments, T]], Callable[Arguments, T]]:
    """`jax.jit` with the named arguments static, and without a GPU's TF32 products."""

    def decorate(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
        @functools.wraps(function)
        def precise(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
            with jax.default_matmul_precision("highest"):
                return function(*args, **kwargs)

        return cast(Callable[Arguments, T], jax.jit(precise, static_argnames=static))

    return decorate


def static(default: Any = dataclasses.MISSING) -> Any:
    """A record's field that is part of its structure (a size or a mode), and so is not a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def record(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that is a pytree, and that `save` and `load` know by name."""
    RECORDS[cls.__name__] = cls
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def numbered_keys(key: PRNGKeyArray, count: int, start: Any = 0) -> Key[Array, "count"]:
    """One key for each item. An item's key does not depend on how many others there are."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, start + jnp.arange(count))


def chunked_map(function: Callable[[Any], T], inputs: Any, *, elements_each: int) -> T:
    """`vmap` over the leading axis, a chunk at a time when all at once would be too large."""
    count = len(jax.tree.leaves(inputs)[0])
    chunks = -(-count // max(1, CHUNK_ELEMENTS // elements_each))
    if chunks <= 1:
        return jax.vmap(function)(inputs)
    # Equal chunks compile once; `lax.map(batch_size=)` would compile the remainder again.
    size = -(-count // chunks)
    rows = jnp.minimum(jnp.arange(chunks * size), count - 1).reshape(chunks, size)
    outputs = jax.lax.map(lambda chunk: jax.vmap(function)(take(inputs, chunk)), rows)
    return jax.tree.map(lambda leaf: leaf.reshape(chunks * size, *leaf.shape[2:])[:count], outputs)


def take(tree: T, index: Any) -> T:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)
