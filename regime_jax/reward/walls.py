"""Rows so large that their likelihood is a wall, which tells only the sign of their margin.

The Laplace approximation does not see a wall that the mode is clear of. A mode that is pressed
against one has a weight near 0, and a curvature that claims to be sure of it. So the nearest walls
are taken out of the approximation, and cut it off instead.
"""

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array, Bool, Float, Int

from regime_jax._core.batching import when
from regime_jax._core.factor import solve
from regime_jax._core.linalg import safe_divide, safe_norm
from regime_jax.reward.likelihood import Objective

# A wall has an entry of more than this many units, and a margin whose standard deviation is above
# the second number.
EXTREME, UNCERTAIN = 16, 3
# This many walls are handled. Rows with a larger cosine than the second number are one wall.
WALLS, PARALLEL = 4, 0.99
# The variance of the normal noise that is nearest to a label's logistic noise.
NOISE = 8 / jnp.pi


def within_walls(
    objective: Objective,
    theta: Float[Array, "D"],
    factor: Float[Array, "D D"],
    rough: Float[Array, "D D"],
    features: Bool[Array, "D"],
    clearance: float | None = None,
) -> tuple[Float[Array, "D"], Float[Array, "D D"]]:
    """The mean and the factor once the walls cut off the Laplace approximation at the mode `theta`.

    The mean needs only a `rough` factor. Only these `features`, which have unit size, make a row
    extreme. With a `clearance`, the mean is kept that many standard deviations from each
    wall, so that samples do not cross it.
    """
    decisive = ((objective.labels == 0) | (objective.labels == 1)) & (objective.weights > 0)
    extreme = decisive & (jnp.any((jnp.abs(objective.differences) > EXTREME) & features, 1))

    def corrected() -> tuple[Array, Array]:
        rows = objective.differences * (2 * objective.labels - 1)[:, None]
        places, found, covered = _nearest(*jax.lax.stop_gradient((rows, theta, rough)), extreme)
        rest = objective._replace(weights=jnp.where(covered, 0, objective.weights))
        margins = objective.differences @ theta
        wider = rest.factor(theta, margins)
        mean = theta - solve(wider, rest.gradient(theta, margins))
        mean, wider = jax.lax.scan(cut, (mean, wider), rows[places] * found[:, None])[0]
        # Among many walls, the few that were handled may push the mean through another.
        rises = objective.losses(objective.differences @ mean) - objective.losses(margins)
        sound = found.any() & (objective.weights @ rises < WALLS)
        return jnp.where(sound, mean, theta), jnp.where(sound, wider, factor)

    def cut(
        normal: tuple[Array, Array], row: Float[Array, "D"]
    ) -> tuple[tuple[Array, Array], None]:
        """Match the moments of the normal times a probit likelihood."""
        (mean, factor), whitened = normal, row @ normal[1]
        deviation = safe_norm(whitened)
        spread = jnp.hypot(deviation, NOISE**0.5)
        lead = row @ mean / spread
        ratio = jnp.exp(norm.logpdf(lead) - norm.logcdf(lead))
        mean += factor @ whitened * ratio / spread
        kept = jnp.sqrt(jnp.clip(1 - ratio * (ratio + lead) * (deviation / spread) ** 2, 1e-6, 1))
        if clearance is not None:
            kept = jnp.minimum(kept, safe_divide(jnp.abs(row @ mean), clearance * deviation))
        across = safe_divide(whitened, deviation)
        return (mean, factor - (1 - kept) * jnp.outer(factor @ across, across)), None

    if not len(extreme):
        return theta, factor
    return when(extreme.any(), corrected, (theta, factor))


def _nearest(
    rows: Float[Array, "N D"], theta: Array, factor: Array, extreme: Bool[Array, "N"]
) -> tuple[Int[Array, "WALLS"], Bool[Array, "WALLS"], Bool[Array, "N"]]:
    """The places of the nearest walls, whether each exists, and the rows that they stand for."""
    deviations = safe_norm(rows @ factor)
    leads, directions = (
        safe_divide(rows @ theta, deviations),
        safe_divide(rows, safe_norm(rows)[:, None]),
    )
    walls = extreme & (deviations > UNCERTAIN)

    def take_one(left: Bool[Array, "N"], _: None) -> tuple[Array, tuple[Array, Array]]:
        place = jnp.argmin(jnp.where(left, leads, jnp.inf))
        return left & (directions @ directions[place] < PARALLEL), (place, left[place])

    left, (places, found) = jax.lax.scan(take_one, walls, length=WALLS)
    return places, found, walls & ~left
