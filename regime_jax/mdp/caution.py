"""The chance of an outcome that logs never showed, and a linear policy that allows for it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax._core.linalg import quadratic_form, safe_divide
from regime_jax._core.tracing import record
from regime_jax.mdp.policies import LinearPolicy


def unseen_share(visits: Array, pessimism: Any) -> Array:
    """The share of a pair's outcomes that are taken to be unseen. It is 1 with no visit."""
    return jnp.where(visits > 0, pessimism / (jnp.where(visits > 0, visits, 1) + pessimism), 1)


def visits_worth(before: Array, after: Array) -> Array:
    """The visits that take φᵀΛ⁻¹φ from one value to another. Zero features need none."""
    visits = safe_divide(before - after, before * after)
    # A smaller fall is rounding error.
    return jnp.where(after > 0, jnp.where(after < 0.999 * before, visits, 0), 1e9)


@record
class Confidence:
    """A regression's Λ⁻¹ = WWᵀ, before the logs and at each step after them."""

    before: Float[Array, "r r"]
    after: Float[Array, "H r r"]
    pessimism: Float[Array, ""]

    def unseen(self, step: Any, basis: Float[Array, "n r"]) -> Float[Array, "n"]:
        squares = (quadratic_form(factor, basis) for factor in (self.before, self.after[step]))
        return unseen_share(visits_worth(*squares), self.pessimism)


@record
class CautiousPolicy(LinearPolicy):
    """A `LinearPolicy` that expects the worst state after the unseen share of any action.

    Attributes:
        onward: with `level`, gives the next state's expected value above the worst one's.
    """

    confidence: Confidence = None  # type: ignore[assignment]
    onward: Float[Array, "H r"] = None  # type: ignore[assignment]
    level: Float[Array, "H"] = None  # type: ignore[assignment]

    def scores(self, step: Array, basis: Float[Array, "n r"]) -> Float[Array, "n"]:
        at_stake = basis @ self.onward[step] + self.level[step]
        return super().scores(step, basis) - self.confidence.unseen(step, basis) * at_stake

    def table(self, mdp: Any) -> Float[Array, "H A S"]:
        def one(step: Array) -> Array:
            basis = mdp.basis[step % len(mdp.basis)]
            scores = self.scores(step, basis.reshape(len(basis), -1).T)
            return self.choose(scores.reshape(basis.shape[1:]), mdp.allowed)

        return jax.lax.map(one, jnp.arange(self.horizon))
