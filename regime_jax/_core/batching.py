"""Two ways to keep `vmap` from doing harm: needless branches, and batched LAPACK calls."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool


def when(condition: Bool[Array, ""], compute: Callable[[], Array], otherwise: Array) -> Array:
    """`compute()` if the condition holds. Under `vmap` it runs only if some member needs it."""
    return jax.lax.cond(
        anywhere(condition), lambda: jnp.where(condition, compute(), otherwise), lambda: otherwise
    )


@jax.custom_batching.custom_vmap
def anywhere(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    return condition


@anywhere.def_vmap
def anywhere_in_batch(size: int, mapped: list[bool], conditions: Array) -> tuple[Array, bool]:
    return anywhere(jnp.any(conditions)), False


def one_at_a_time(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make `vmap` of a function that calls LAPACK a loop, on CPU.

    A batched LAPACK call waits on XLA's thread pool from inside that pool, so two at once on two
    cores wait for each other for ever.
    """
    looped = jax.custom_batching.custom_vmap(function)

    @looped.def_vmap
    def batched(size: int, mapped: list[bool], *arrays: Array) -> tuple[Array, bool]:
        stacks = [
            array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))
            for array, is_mapped in zip(arrays, mapped, strict=True)
        ]
        return jax.lax.platform_dependent(
            *stacks,
            cpu=lambda *stacks: jax.lax.map(lambda member: looped(*member), stacks),
            default=jax.vmap(function),
        ), True

    return lambda *arrays: looped(*arrays)
