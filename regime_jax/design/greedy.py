"""The design loop, for searches that start afresh at every pair."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from regime_jax._core.linalg import rank_one_update
from regime_jax._core.tracing import numbered_keys

T = TypeVar("T")


def greedy_design(
    key: PRNGKeyArray,
    root: Float[Array, "D"],
    pairs: int,
    search: Callable[[PRNGKeyArray, Float[Array, "D D"]], tuple[T, Float[Array, "D"]]],
) -> tuple[T, Float[Array, "N D"]]:
    """N times, `search(key, W)` with Σ⁻¹ = WWᵀ gives a pair and its difference, which joins Σ."""

    def add(factor: Array, key: PRNGKeyArray) -> tuple[Array, tuple[T, Array]]:
        pair, difference = search(key, factor)
        return rank_one_update(factor, difference)[0], (pair, difference)

    return jax.lax.scan(add, jnp.diag(root), numbered_keys(key, pairs))[1]
