"""Two ways to keep `vmap` from doing harm: needless branches, and batched LAPACK calls.

On a CPU, jaxlib 0.10 splits a batched LAPACK call over XLA's thread pool and blocks until the parts
finish. The call itself runs on that pool, so as many calls at once as there are cores deadlock.
A call on one matrix is not split, and so every batch becomes a loop: `one_at_a_time` does that for
a function of ours, and `LoopedLapack` applies it to the calls in a user's.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jaxtyping import Array, Bool

T = TypeVar("T")

LINEAR_ALGEBRA = {each for each in vars(jax.lax.linalg).values() if isinstance(each, Primitive)}


def when(condition: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if the condition holds. Under `vmap` it runs only if some member needs it."""

    def chosen() -> T:
        return jax.tree.map(functools.partial(jnp.where, condition), compute(), otherwise)

    return jax.lax.cond(anywhere(condition), chosen, lambda: otherwise)


@jax.custom_batching.custom_vmap
def anywhere(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    return condition


@anywhere.def_vmap
def anywhere_in_batch(size: int, mapped: list[bool], conditions: Array) -> tuple[Array, bool]:
    return anywhere(jnp.any(conditions)), False


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `vmap` of a function that calls LAPACK a loop, on CPU."""
    looped = jax.custom_batching.custom_vmap(function)

    @looped.def_vmap
    def batched(size: int, mapped: list[bool], *arrays: Array) -> tuple[Any, Any]:
        stacks = [
            array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))
            for array, is_mapped in zip(arrays, mapped, strict=True)
        ]
        outputs = jax.lax.platform_dependent(
            *stacks,
            cpu=lambda *stacks: jax.lax.map(lambda member: looped(*member), stacks),
            default=jax.vmap(function),
        )
        return outputs, jax.tree.map(lambda _: True, outputs)

    return lambda *arrays: looped(*arrays)


@dataclasses.dataclass(frozen=True)
class LoopedLapack:
    """Calls `function` with `one_at_a_time` around every batched LAPACK call that it makes.

    Two of these are equal if their functions are, so that `jit` compiles them once.
    """

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(lambda: self.function(*arguments), return_shape=True)()
        outputs = jaxpr_as_fun(_with_loops(traced, {}))()
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _with_loops(code: Any, done: dict[Jaxpr, Jaxpr]) -> Any:
    """Rewrite a jaxpr and those nested in it. `done` keeps a shared one shared."""
    if isinstance(code, ClosedJaxpr):
        return code.replace(jaxpr=_with_loops(code.jaxpr, done))
    if not isinstance(code, Jaxpr):
        return code
    if code not in done:
        rewrite = functools.partial(_with_loops, done=done)
        done[code] = code.replace(
            eqns=[
                _as_loop(call)
                if call.primitive in LINEAR_ALGEBRA
                else call.replace(params=jax.tree.map(rewrite, call.params))
                for call in code.eqns
            ]
        )
    return done[code]


def _as_loop(call: JaxprEqn) -> JaxprEqn:
    """Replace a linear-algebra call by a loop over its batch axes, if it has any."""
    operands: list[Any] = [operand.aval for operand in call.invars]
    batch_axes = max(operand.ndim for operand in operands) - 2
    if batch_axes <= 0:
        return call
    function = one_at_a_time(lambda *arrays: call.primitive.bind(*arrays, **call.params))
    for _ in range(batch_axes):
        function = jax.vmap(function)
    # `jit` makes the whole loop one equation.
    (loop,) = jax.make_jaxpr(jax.jit(function))(*operands).eqns
    return loop.replace(invars=call.invars, outvars=call.outvars)
