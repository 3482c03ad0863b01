"""Ridge regression of the next state on the features: what is learned about a linear MDP."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax._core.factor import inverse_root
from regime_jax._core.linalg import safe_divide, safe_sqrt
from regime_jax._core.tracing import record, static
from regime_jax.exploration.optimism import RELATIVE_RIDGE
from regime_jax.mdp.dynamics import Basis, LowRank, Repair, at
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.rollouts import Trajectory


@record
class Regression:
    """Sufficient statistics on finite states, whose size does not grow with the episodes.

    Attributes:
        visits: how often each pair was tried at each step, which gives Σφφᵀ.
        moments: Σ φ e(s')ᵀ.
        arrivals: Σ e(s').
        pooled: the dynamics are stationary, so the repaired model may pool the steps.
    """

    visits: Float[Array, "H A S"]
    moments: Float[Array, "H r S"]
    arrivals: Float[Array, "H S"]
    starts: Float[Array, "S"]
    features: Float[Array, "T d A S"]
    basis_table: Basis | None
    pooled: bool = static()

    @staticmethod
    def empty(
        features: Float[Array, "T d A S"], horizon: int, *, pooled: bool, basis: Basis | None = None
    ) -> "Regression":
        _, rank, actions, states = (features if basis is None else basis).shape
        sizes = [(horizon, actions, states), (horizon, rank, states), (horizon, states), (states,)]
        visits, moments, arrivals, starts = map(jnp.zeros, sizes)
        return Regression(visits, moments, arrivals, starts, features, basis, pooled)

    @property
    def basis(self) -> Basis:
        return self.features if self.basis_table is None else self.basis_table

    def taken(self, trajectories: Trajectory) -> Float[Array, "*batch H r"]:
        """The basis of the pairs that were tried."""
        steps = jnp.arange(len(self.visits)) % len(self.basis)
        return self.basis[steps, :, trajectories.actions, trajectories.states[..., :-1]]

    def add(self, trajectories: Trajectory) -> "Regression":
        """Add a batch `[K, ...]` of episodes."""
        steps = jnp.arange(len(self.visits))
        states, reached = trajectories.states[:, :-1], trajectories.states[:, 1:]
        return dataclasses.replace(
            self,
            visits=self.visits.at[steps, trajectories.actions, states].add(1),
            moments=self.moments.at[steps, :, reached].add(self.taken(trajectories)),
            arrivals=self.arrivals.at[steps, reached].add(1),
            starts=self.starts.at[states[:, 0]].add(1),
        )

    def prior(self, ridge: Float[Array, ""] | None) -> Float[Array, "r r"]:
        """Λ before any episode.

        By default it is shaped like the table's own Σφφᵀ, so that no rescaling or mixing of the
        features changes what is learned. For one-hot features that is a multiple of I.
        """
        if ridge is not None:
            return ridge * jnp.eye(self.basis.shape[1])
        table = jax.lax.collapse(self.basis.swapaxes(0, 1), 1, 3)
        flat = table.reshape(len(table), -1)
        gram = flat @ flat.T
        gram += jnp.diag(jnp.where(jnp.diag(gram) > 0, 1e-5 * jnp.diag(gram), 1))
        leverage = squared_widths(covariance_factor(gram), table).max()
        return RELATIVE_RIDGE * jnp.where(leverage > 0, leverage, 1) * gram

    def model(self, ridge: Float[Array, ""] | None, repaired: bool) -> MDP:
        """The ridge estimate of μ: as printed, or repaired to keep its mass and stay bounded."""
        visits, moments, arrivals = self.visits, self.moments, self.arrivals
        if repaired and self.pooled:
            visits, moments, arrivals = (
                table.sum(0, keepdims=True) for table in (visits, moments, arrivals)
            )
        dynamics, widths = regress(self.basis, visits, moments, self.prior(ridge))
        if repaired:
            dynamics = repair(dynamics, self.basis, arrivals, mass=jnp.ones_like(arrivals))
        initial = safe_divide(self.starts, self.starts.sum())
        horizon = len(self.visits)
        return MDP(dynamics, self.features, initial, horizon, self.basis_table, widths=widths)


def regress(
    basis: Basis, visits: Float[Array, "T A S"], moments: Float[Array, "T r S"], prior: Array
) -> tuple[LowRank, Float[Array, "T A S"]]:
    """μ̂ = Λ⁻¹ Σ φ e(s')ᵀ, and every pair's width."""

    def one(step: Array) -> tuple[Array, Array]:
        table = at(basis, step)
        flat = table.reshape(len(table), -1)
        factor = covariance_factor((flat * visits[step].ravel()) @ flat.T + prior)
        return factor @ (factor.T @ moments[step]), safe_sqrt(squared_widths(factor, table))

    measures, widths = jax.lax.map(one, jnp.arange(len(visits)))
    return LowRank(measures), widths


def covariance_factor(covariance: Float[Array, "r r"]) -> Float[Array, "r r"]:
    """W, for which Λ⁻¹ = WWᵀ."""
    return inverse_root(covariance, jnp.zeros(len(covariance)))


def squared_widths(
    factor: Float[Array, "r r"], table: Float[Array, "r A S"]
) -> Float[Array, "A S"]:
    """φᵀΛ⁻¹φ for every pair."""
    whitened = factor.T @ table.reshape(len(table), -1)
    return jnp.sum(whitened**2, 0).reshape(table.shape[1:])


def repair(
    dynamics: LowRank, basis: Basis, arrivals: Float[Array, "T S"], mass: Float[Array, "T S"]
) -> LowRank:
    """Send what is missing from each state's `mass` to the average next state."""
    destination = safe_divide(arrivals, arrivals.sum(-1, keepdims=True))
    fix = Repair(mass, destination, basis.min((2, 3)), basis.max((2, 3)))
    return LowRank(dynamics.measures, fix)
