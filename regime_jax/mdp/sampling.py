"""Drawing from a discrete distribution with one uniform number."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from regime_jax._core.linalg import UNROLLED


def cumulative(probabilities: Array, axis: int = -1) -> Array:
    """Running sums taken in order: a parallel sum would give impossible outcomes a sliver."""
    rows = jnp.moveaxis(probabilities, axis, 0)
    if len(rows) <= UNROLLED:
        return jnp.stack(list(itertools.accumulate(rows)), axis)
    sums = jax.lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros_like(rows[0]), rows)[1]
    return jnp.moveaxis(sums, 0, axis)


def draw(probabilities: Float[Array, "n"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """Draw an index with these probabilities."""
    if len(probabilities) > UNROLLED:
        sums = cumulative(probabilities)
        return bisect(lambda index: sums[index], len(sums), uniform)
    *lower, total = itertools.accumulate(probabilities)
    return sum((part <= uniform * total for part in lower), jnp.zeros((), jnp.int32))


def bisect(sums: Callable[[Any], Array], size: int, uniform: Float[Array, ""]) -> Int[Array, ""]:
    """Invert a cumulative distribution, of which `sums(index)` gives one entry."""
    level, low = uniform * sums(size - 1), jnp.zeros((), jnp.int32)
    while size > 1:
        half = size // 2
        low, size = jnp.where(sums(low + half - 1) <= level, low + half, low), size - half
    return low
