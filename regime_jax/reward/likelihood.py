"""The Bradley–Terry likelihood with a ridge, and its first two derivatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax._core.factor import inverse_root
from regime_jax._core.tracing import take

# On CPU, vector @ matrix runs on one core. From this size a reduction, which uses all, is faster.
PARALLEL_ELEMENTS = 2**19


class Objective(NamedTuple):
    """Σ weight · negative log-likelihood + Σ ridge · θ²/2, over a flat θ.

    The methods take the margins, `differences @ theta`, so that solvers can keep them.
    """

    differences: Float[Array, "N D"]
    labels: Float[Array, "N"]
    weights: Float[Array, "N"]
    ridge: Float[Array, "D"]

    def with_ridge(self, ridge: Float[Array, "D"]) -> "Objective":
        return self._replace(ridge=ridge)

    def thinned(self, rows: int) -> "Objective":
        """Evenly spaced rows, at least this many, that carry the weight of them all."""
        stride = max(1, len(self.labels) // rows)
        kept = take((self.differences, self.labels, stride * self.weights), slice(0, None, stride))
        return Objective(*kept, self.ridge)

    def value(self, theta: Float[Array, "D"]) -> Float[Array, ""]:
        margins = self.differences @ theta
        losses = self.labels * jax.nn.softplus(-margins)
        losses += (1 - self.labels) * jax.nn.softplus(margins)
        return self.weights @ losses + self.ridge @ theta**2 / 2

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
            return slopes @ self.differences + self.ridge * theta
        return jnp.sum(slopes[:, None] * self.differences, 0) + self.ridge * theta

    def information(self, margins: Float[Array, "N"]) -> Float[Array, "D D"]:
        """The Hessian without the ridge."""
        return gram(self.differences, self.curvatures(margins))

    def factor(self, margins: Float[Array, "N"]) -> Float[Array, "D D"]:
        """W, where WWᵀ is the inverse of the Hessian."""
        return inverse_root(self.information(margins), self.ridge)


def objective_of(
    differences: Float[Array, "N *shape"], labels: Float[Array, "N"], weights: Float[Array, "N"]
) -> Objective:
    """Flatten the differences, and give skipped labels no weight. The ridge starts at 0."""
    skipped = jnp.isnan(labels)
    flat = jax.lax.collapse(differences, 1)
    ridge = jnp.zeros(flat.shape[1], flat.dtype)
    return Objective(flat, jnp.where(skipped, 0.5, labels), jnp.where(skipped, 0, weights), ridge)


def upset_probability(margins: Float[Array, "N"]) -> Float[Array, "N"]:
    # `abs` would have the wrong derivative at 0, where every identical pair sits.
    return jax.nn.sigmoid(jnp.where(margins > 0, -margins, margins))


def gram(rows: Float[Array, "N D"], weights: Float[Array, "N"]) -> Float[Array, "D D"]:
    return jnp.einsum("nd,ne->de", rows * weights[:, None], rows)
