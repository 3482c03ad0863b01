"""A feature's unit, which a few extreme rows do not move.

The unit is the size of the feature's largest differences once the 2√N very largest are set aside.
A quantile that high keeps a bump or a rare indicator at its full height, where a median would
measure the near-zeros around it. Copies of a feature share one unit between them.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from regime_jax._core.centring import medians, rounding
from regime_jax._core.linalg import safe_divide, safe_sqrt
from regime_jax._core.tracing import kernel

# No more than this share of the rows that differ is set aside. Too small a unit only widens
# the prior, where too large a one would erase the weight.
MAX_SET_ASIDE = 0.75
# The quantile is smoothed over sizes within about an eighth of it, so that it has a gradient.
SHARPNESS = 8
BISECTIONS, NEWTON_STEPS = 9, 2
# A value is extreme if it lies this many such quantiles from the median.
FENCE = 12
# Features with a larger cosine are copies.
COPY = 0.9999
# A difference below this share of the largest is what rounding left of 0.
RESIDUE = 1e-13
# Averages of one value differ from it by up to this share, which is far below the feature's range.
AVERAGING_ERROR, NEGLIGIBLE = 1e-5, 1e-3


@kernel()
def difference_units(
    differences: Float[Array, "N *H d"], weights: Float[Array, "N"]
) -> Float[Array, "d"]:
    """Each feature's unit, pooled over the steps. It is 0 for a feature that never differs."""
    sizes, copies = _sizes_and_copies(differences, weights)
    return sizes * jnp.sqrt(copies)


@kernel()
def value_units(
    values: Float[Array, "N *H d"], used: Bool[Array, "N"] | None = None
) -> Float[Array, "d"]:
    """Each feature's range over the used rows but extreme ones. A constant's is its size, or 1."""
    used = jnp.ones(len(values), bool) if used is None else used
    low, high = medians(values, used)
    # The further of the two medians keeps the unit of an indicator that is on half the time at 1.
    deviations = jnp.where(values >= high, values - low, values - high)
    widest = jnp.abs(deviations).T.max(-1, where=used, initial=0).T
    noise = jnp.minimum(AVERAGING_ERROR * jnp.abs(low), NEGLIGIBLE * widest)
    deviations = jnp.where(jnp.abs(deviations) > jnp.maximum(noise, rounding(low)), deviations, 0)
    sizes, copies = _sizes_and_copies(deviations, used.astype(values.dtype))
    # The quantile of a few hundred skewed values is noisy, and their range is not.
    ordinary = (FENCE * sizes.reshape(-1, *[1] * (values.ndim - 1)) >= jnp.abs(deviations).T) & used
    from_low = jax.lax.collapse(jnp.where(ordinary & (deviations.T != 0), (values - low).T, 0), 1)
    units = (from_low.max(1, initial=0) - from_low.min(1, initial=0)) * jnp.sqrt(copies)
    size = jnp.abs(low).reshape(-1, len(units)).max(0)
    return jnp.where(units > 0, units, jnp.where(size > 0, size, 1))


def episode_factor(horizon: int) -> float:
    """How much smaller a step's reward is a priori, since sums over long episodes differ more."""
    return max(1, math.sqrt(horizon) / 2)


def _sizes_and_copies(
    differences: Float[Array, "N *H d"], weights: Float[Array, "N"]
) -> tuple[Float[Array, "d"], Float[Array, "d"]]:
    """Each feature's size, and how many features are multiples of it, itself included."""
    steps = math.prod(differences.shape[1:-1])
    rows = differences.reshape(len(weights) * steps, differences.shape[-1])
    weights = jnp.repeat(weights, steps) / steps
    sizes = _upper_quantile(rows, weights)
    capped = jax.lax.stop_gradient(jnp.clip(safe_divide(rows, sizes), -1, 1))
    products = (capped * jax.lax.stop_gradient(weights)[:, None]).T @ capped
    norms = safe_sqrt(jnp.diagonal(products))
    return sizes, jnp.sum(jnp.abs(products) > COPY * norms * norms[:, None], 1, dtype=sizes.dtype)


def _upper_quantile(rows: Float[Array, "N d"], weights: Float[Array, "N"]) -> Float[Array, "d"]:
    """The geometric mean of the sizes around the level that the set-aside rows exceed."""
    sizes = jnp.where(weights[:, None] > 0, jnp.abs(rows), 0)
    # Relative to the largest, the logarithms keep their digits whatever the feature's units.
    largest = jax.lax.stop_gradient(sizes.max(0, initial=0))
    ratios = safe_divide(sizes, largest)
    shares = jnp.where(ratios > RESIDUE, weights[:, None], 0)
    logs = SHARPNESS * jnp.log(jnp.where(ratios > RESIDUE, ratios, 1))
    wanted = jnp.minimum(2 * safe_sqrt(weights.sum()), MAX_SET_ASIDE * shares.sum(0))

    def excess(level: Array) -> tuple[Array, Array]:
        """How many rows too many lie above a level, and each row's density there."""
        # This step's tails are heavy, so a level in a wide gap between rows is still determined.
        nearness = jax.lax.rsqrt(1 + (logs - level) ** 2)
        above = jnp.sum(shares * (1 + (logs - level) * nearness), 0) / 2
        return above - wanted, shares * nearness**3 / 2

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        rises = jax.lax.stop_gradient(excess(middle)[0]) > 0
        return jnp.where(rises, middle, bounds[0]), jnp.where(rises, bounds[1], middle)

    least = jax.lax.stop_gradient(logs.min(0, initial=0))
    low, high = jax.lax.fori_loop(0, BISECTIONS, halve, (least - 2, jnp.full_like(least, 32)))

    def refine(level: Array, _: None) -> tuple[Array, Array]:
        count, density = excess(level)
        total = density.sum(0)
        return level + safe_divide(count, total), safe_divide(jnp.sum(density * logs, 0), total)

    means = jax.lax.scan(refine, (low + high) / 2, length=NEWTON_STEPS + 1)[1]
    return largest * jnp.exp(means[-1] / SHARPNESS)
