"""The planner for finite linear MDPs: Algorithm 4's ridge regression, in time linear in K."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from regime_jax._core.factor import inverse_root
from regime_jax._core.linalg import rank_one_update, safe_divide, safe_sqrt
from regime_jax._core.tracing import kernel, record, static
from regime_jax.exploration.batches import Batch, explore_in_batches
from regime_jax.exploration.optimism import RELATIVE_RIDGE, Optimism, Optimist, episode_noise
from regime_jax.interfaces import Trajectory
from regime_jax.mdp.caution import unseen_share, visits_worth
from regime_jax.mdp.dynamics import Basis, LowRank, Repair, at, combine, linear_scores
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.rollouts import Path, episodes_along

# Subtracting from the squared widths accumulates rounding error, so they are recomputed this often.
REFRESH_EVERY = 512


@record
class Uncertainty:
    """Λ_h⁻¹ = WWᵀ for each step, and the φᵀΛ⁻¹φ that it gives every pair."""

    factor: Float[Array, "H r r"]
    squares: Float[Array, "H A S"]


@record
class Regression:
    """Sufficient statistics on finite states, whose size does not grow with the episodes.

    Attributes:
        visits: how often each pair was tried at each step, which gives Σφφᵀ.
        moments: Σ φ e(s')ᵀ.
        arrivals: Σ e(s').
        pooled: the dynamics are stationary, so the repaired model may pool the steps.
        state: what the printed algorithm continues from.
        batch: what exploring in batches continues from.
    """

    visits: Float[Array, "H A S"]
    moments: Float[Array, "H r S"]
    arrivals: Float[Array, "H S"]
    starts: Float[Array, "S"]
    features: Float[Array, "T d A S"]
    basis_table: Basis | None
    pooled: bool = static()
    optimism: Optimism = None  # type: ignore[assignment]
    state: Uncertainty | None = None
    offset: Float[Array, "T d"] | None = None
    batch: Batch | None = None

    @staticmethod
    def empty(
        features: Float[Array, "T d A S"],
        optimism: Optimism,
        *,
        pooled: bool,
        basis: Basis | None = None,
    ) -> "Regression":
        horizon = optimism.horizon
        _, rank, actions, states = (features if basis is None else basis).shape
        sizes = [(horizon, actions, states), (horizon, rank, states), (horizon, states), (states,)]
        visits, moments, arrivals, starts = map(jnp.zeros, sizes)
        return Regression(visits, moments, arrivals, starts, features, basis, pooled, optimism)

    @property
    def basis(self) -> Basis:
        return self.features if self.basis_table is None else self.basis_table

    def taken(self, trajectories: Path | Trajectory) -> Float[Array, "*batch H r"]:
        """The basis of the pairs that were tried."""
        steps = jnp.arange(len(self.visits)) % len(self.basis)
        return self.basis[steps, :, trajectories.actions, trajectories.states[..., :-1]]

    def explore(
        self, key: PRNGKeyArray, world: MDP, numbers: range
    ) -> tuple["Regression", Trajectory]:
        if self.optimism.paper:
            return self._explore_as_printed(key, world, numbers)
        prior = jax.lax.stop_gradient(self).prior()

        def plan(known: Regression) -> Optimist:
            dynamics, widths = known._regressed(prior)
            return known.optimism.plan(
                world.states,
                lambda step, values: (dynamics.backup(step, values, known.basis), at(widths, step)),
            )

        explored, path = explore_in_batches(key, world, numbers, self, plan)
        # The choices carry no gradient. What is learned from the episodes does.
        episodes = episodes_along(world, path)
        learned = self.absorb(world, episodes)
        return dataclasses.replace(learned, state=None, batch=explored.batch), episodes

    def _explore_as_printed(
        self, key: PRNGKeyArray, world: MDP, numbers: range
    ) -> tuple["Regression", Trajectory]:
        """Plan for every episode. Λ⁻¹, Σφe(s')ᵀ and the bonuses are all updated by rank one."""
        mdp, known = jax.lax.stop_gradient((world, self))
        roll, basis, steps = mdp.roller(), known.basis, jnp.arange(mdp.horizon)
        State = tuple[Array, Array, Array]

        def refreshed(factor: Array, _: Array) -> Array:
            return jax.lax.map(lambda step: squared_widths(factor[step], at(basis, step)), steps)

        def episode(state: State, inputs: tuple[Any, Array]) -> tuple[State, Trajectory]:
            (moments, factor, squares), (noise, number) = state, inputs

            def estimate(step: Array, values: Array) -> tuple[Array, Array]:
                weights = factor[step] @ ((moments[step] @ values) @ factor[step])
                return combine(weights, at(basis, step)), jnp.sqrt(jnp.maximum(squares[step], 0))

            trajectory = roll(noise, known.optimism.plan(mdp.states, estimate))
            taken = known.taken(trajectory)
            factor, gain = rank_one_update(factor, taken)
            squares = jax.lax.cond(
                (number + 1) % REFRESH_EVERY == 0,
                refreshed,
                lambda _, gain: squares - linear_scores(gain, basis) ** 2,
                factor,
                gain,
            )
            moments = moments.at[steps, :, trajectory.states[1:]].add(taken)
            return (moments, factor, squares), trajectory

        start = known.state or known._first_uncertainty()
        inputs = episode_noise(key, mdp, numbers), jnp.arange(numbers.start, numbers.stop)
        last, episodes = jax.lax.scan(episode, (known.moments, start.factor, start.squares), inputs)
        learned = self.absorb(world, episodes)
        return dataclasses.replace(learned, state=Uncertainty(*last[1:])), episodes

    def _first_uncertainty(self) -> Uncertainty:
        factor = covariance_factor(self.prior())
        squares = jax.vmap(squared_widths, (None, 0))(factor, self.basis)
        return Uncertainty(
            jnp.broadcast_to(factor, (len(self.visits), *factor.shape)),
            jnp.broadcast_to(squares, self.visits.shape),
        )

    def reserve(self, episodes: int) -> "Regression":
        return self

    def absorb(self, world: Any, episodes: Trajectory) -> "Regression":
        return self.counted(episodes, jnp.ones(len(episodes.actions), bool))

    def counted(self, paths: Path | Trajectory, ran: Bool[Array, "K"]) -> "Regression":
        """Add the transitions of the episodes that `ran`."""
        steps, weights = jnp.arange(len(self.visits)), ran[:, None].astype(self.visits.dtype)
        states, reached = paths.states[:, :-1], paths.states[:, 1:]
        return dataclasses.replace(
            self,
            visits=self.visits.at[steps, paths.actions, states].add(weights),
            moments=self.moments.at[steps, :, reached].add(weights[..., None] * self.taken(paths)),
            arrivals=self.arrivals.at[steps, reached].add(weights),
            starts=self.starts.at[states[:, 0]].add(weights[:, 0]),
        )

    def prior(self) -> Float[Array, "r r"]:
        """Λ before any episode.

        By default it is shaped like the table's own Σφφᵀ, so that no rescaling or mixing of the
        features changes what is learned. For one-hot features that is a multiple of I.
        """
        if self.optimism.ridge is not None:
            return self.optimism.ridge * jnp.eye(self.basis.shape[1])
        table = jax.lax.collapse(self.basis.swapaxes(0, 1), 1, 3)
        flat = table.reshape(len(table), -1)
        gram = flat @ flat.T
        gram += jnp.diag(jnp.where(jnp.diag(gram) > 0, 1e-5 * jnp.diag(gram), 1))
        leverage = squared_widths(covariance_factor(gram), table).max()
        return RELATIVE_RIDGE * jnp.where(leverage > 0, leverage, 1) * gram

    @kernel()
    def model(self) -> MDP:
        """The ridge estimate of μ: as printed, or repaired to keep its mass and stay bounded."""
        dynamics, widths = self._regressed(self.prior())
        if not self.optimism.paper:
            arrivals = self._over_steps(self.arrivals)
            dynamics = repair(dynamics, self.basis, arrivals, mass=jnp.ones_like(arrivals))
        initial = safe_divide(self.starts, self.starts.sum())
        horizon = len(self.visits)
        tables = dynamics, self.features, initial, horizon, self.basis_table
        return MDP(*tables, widths=widths, offset=self.offset)

    def pessimistic(self, pessimism: Any) -> MDP:
        """The model for logs. A pair counts for the visits that its width is worth."""
        model: Any = self.model()
        before = jax.vmap(squared_widths, (None, 0))(covariance_factor(self.prior()), self.basis)
        unseen = unseen_share(visits_worth(before, model.widths**2), pessimism)
        return dataclasses.replace(model, unseen=unseen)

    def _regressed(self, prior: Float[Array, "r r"]) -> tuple[LowRank, Float[Array, "T A S"]]:
        visits, moments = self._over_steps(self.visits), self._over_steps(self.moments)
        return regress(self.basis, visits, moments, prior)

    def _over_steps(self, table: Float[Array, "H *rest"]) -> Float[Array, "T *rest"]:
        """Pool a table's steps, where that is allowed."""
        return table.sum(0, keepdims=True) if self.pooled and not self.optimism.paper else table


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
