"""The Bradley–Terry likelihood with a ridge, and its first two derivatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from regime_jax._core.factor import inverse_root
from regime_jax._core.linalg import safe_divide
from regime_jax._core.tracing import take
from regime_jax._core.units import RESIDUE

# On CPU, vector @ matrix runs on one core. From this size a reduction, which uses all, is faster.
PARALLEL_ELEMENTS = 2**19
SAMPLE_ROWS = 1024


class Objective(NamedTuple):
    """Σ weight · negative log-likelihood + a penalty, over a flat θ.

    The penalty is Σ ridge · θ²/2, or, with a `tail` of t, Σ √(1 + t · ridge · θ²) / t, which is the
    same near 0. The methods take the margins, `differences @ theta`, so that solvers can keep them.
    `log_sizes` say roughly how far each row's largest entry exceeds the usual for its feature.
    """

    differences: Float[Array, "N D"]
    labels: Float[Array, "N"]
    weights: Float[Array, "N"]
    ridge: Float[Array, "D"]
    log_sizes: Float[Array, "N"]
    tail: Float[Array, ""] | None = None

    def with_ridge(self, ridge: Float[Array, "D"]) -> "Objective":
        return self._replace(ridge=ridge)

    def thinned(self, rows: int) -> "Objective":
        """Evenly spaced rows, at least this many, that carry the weight of them all."""
        stride = max(1, len(self.labels) // rows)
        columns = (self.differences, self.labels, stride * self.weights, self.log_sizes)
        differences, labels, weights, log_sizes = take(columns, slice(0, None, stride))
        return Objective(differences, labels, weights, self.ridge, log_sizes, self.tail)

    def diagonal(self) -> Float[Array, "D"]:
        """The diagonal of the Hessian at 0 without the ridge, from a sample of the rows."""
        sample = self.thinned(SAMPLE_ROWS)
        return sample.weights @ sample.differences**2 / 4

    def share(self, theta: Float[Array, "D"]) -> Float[Array, "D"] | float:
        """The share of the ridge that pulls on each weight."""
        return 1.0 if self.tail is None else jax.lax.rsqrt(1 + self.tail * self.ridge * theta**2)

    def pull(self, theta: Float[Array, "D"]) -> Float[Array, "D"]:
        """The penalty's gradient."""
        return self.ridge * self.share(theta) * theta

    def stiffness(self, theta: Float[Array, "D"]) -> Float[Array, "D"]:
        """The penalty's second derivatives."""
        return self.ridge * self.share(theta) ** 3

    def value(self, theta: Float[Array, "D"]) -> Float[Array, ""]:
        penalty = self.pull(theta) @ (theta / (1 + self.share(theta)))
        return self.weights @ self.losses(self.differences @ theta) + penalty

    def losses(self, margins: Float[Array, "N"]) -> Float[Array, "N"]:
        losses = self.labels * jax.nn.softplus(-margins)
        return losses + (1 - self.labels) * jax.nn.softplus(margins)

    def slopes(self, margins: Float[Array, "N"]) -> Float[Array, "N"]:
        """Each row's σ(margin) − label, without the cancellation near σ = 1."""
        upset = upset_probability(margins)
        return self.weights * jnp.where(margins > 0, (1 - self.labels) - upset, upset - self.labels)

    def curvatures(self, margins: Float[Array, "N"]) -> Float[Array, "N"]:
        upset = upset_probability(margins)
        return self.weights * upset * (1 - upset)

    def gradient(self, theta: Float[Array, "D"], margins: Float[Array, "N"]) -> Float[Array, "D"]:
        slopes = self.slopes(margins)
        if self.differences.size < PARALLEL_ELEMENTS:
            return slopes @ self.differences + self.pull(theta)
        return jnp.sum(slopes[:, None] * self.differences, 0) + self.pull(theta)

    def factor(
        self, theta: Float[Array, "D"], margins: Float[Array, "N"] | None = None
    ) -> Float[Array, "D D"]:
        """W, where WWᵀ is the inverse of the Hessian."""
        curvatures = self.curvatures(self.differences @ theta if margins is None else margins)
        return inverse_root(gram(self.differences, curvatures), self.stiffness(theta))


def objective_of(
    differences: Float[Array, "N *shape"], labels: Float[Array, "N"], weights: Float[Array, "N"]
) -> Objective:
    """Flatten the differences, and give skipped labels no weight. The ridge starts at 0."""
    skipped = jnp.isnan(labels)
    flat = jax.lax.collapse(differences, 1)
    ridge = jnp.zeros(flat.shape[1], flat.dtype)
    labels, weights = jnp.where(skipped, 0.5, labels), jnp.where(skipped, 0, weights)
    fixed, stride = jax.lax.stop_gradient(flat), max(1, len(flat) // SAMPLE_ROWS)
    usual = usual_sizes(fixed[::stride], weights[::stride] > 0)
    sizes = jnp.abs(fixed) * safe_divide(jnp.ones_like(usual), usual)
    return Objective(flat, labels, weights, ridge, jnp.log(sizes.max(1, initial=1)))


def usual_sizes(rows: Float[Array, "N D"], used: Bool[Array, "N"]) -> Float[Array, "D"]:
    """The geometric mean of each column's entries that are not 0, to condition the solvers."""
    sizes = jnp.abs(rows) * used[:, None]
    counted = sizes > RESIDUE * sizes.max(0, initial=0)
    logs = jnp.log(jnp.where(counted, sizes, 1))
    return jnp.where(counted.any(0), jnp.exp(logs.sum(0) / counted.sum(0, dtype=logs.dtype)), 0)


def upset_probability(margins: Float[Array, "N"]) -> Float[Array, "N"]:
    # `abs` would have the wrong derivative at 0, where every identical pair sits.
    return jax.nn.sigmoid(jnp.where(margins > 0, -margins, margins))


def gram(rows: Float[Array, "N D"], weights: Float[Array, "N"]) -> Float[Array, "D D"]:
    return jnp.einsum("nd,ne->de", rows * weights[:, None], rows)
