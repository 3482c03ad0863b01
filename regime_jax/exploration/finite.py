"""Algorithm 4 on finite states, in time linear in the episodes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from regime_jax._core.linalg import rank_one_update
from regime_jax._core.tracing import record, take
from regime_jax.exploration.counts import Counts
from regime_jax.exploration.optimism import Optimism
from regime_jax.exploration.regression import Regression, covariance_factor, squared_widths
from regime_jax.mdp.dynamics import at, combine
from regime_jax.mdp.finite import MDP, linear_scores
from regime_jax.mdp.rollouts import Noise, Roller, Trajectory, roller

# Subtracting from the squared widths accumulates rounding error, so they are recomputed this often.
REFRESH_EVERY = 512


@record
class Uncertainty:
    """Λ_h⁻¹ = WWᵀ for each step, and the φᵀΛ⁻¹φ that it gives every pair."""

    factor: Float[Array, "H r r"]
    squares: Float[Array, "H A S"]

    @staticmethod
    def initial(regression: Regression, optimism: Optimism) -> "Uncertainty":
        factor = covariance_factor(regression.prior(optimism.ridge))
        squares = jax.vmap(squared_widths, (None, 0))(factor, regression.basis)
        return Uncertainty(
            jnp.broadcast_to(factor, (optimism.horizon, *factor.shape)),
            jnp.broadcast_to(squares, (optimism.horizon, *squares.shape[1:])),
        )


def explore_by_counts(
    mdp: MDP, optimism: Optimism, counts: Counts, noise: Noise
) -> tuple[Counts, Trajectory]:
    """Algorithm 4 on one-hot features, for which Λ is diagonal and holds the visit counts."""
    roll = roller(mdp)

    def episode(counts: Counts, noise: Noise) -> tuple[Counts, Trajectory]:
        model = jax.lax.stop_gradient(counts).model(optimism.ridge, repaired=False)
        widths = model.widths
        assert widths is not None
        scores = optimism.plan(
            mdp.states, lambda step, values: (model.backup(step, values), at(widths, step))
        )
        trajectory = _act(roll, noise, optimism, scores)
        return counts.add(take(trajectory, None)), trajectory

    return jax.lax.scan(episode, counts, noise)


def explore_by_regression(
    mdp: MDP,
    optimism: Optimism,
    regression: Regression,
    uncertainty: Uncertainty,
    noise: Noise,
    numbers: Int[Array, "K"],
) -> tuple[Uncertainty, Trajectory]:
    """Algorithm 4, with Λ⁻¹, Σφe(s')ᵀ and the bonuses all updated by rank one."""
    roll, basis, steps = roller(mdp), regression.basis, jnp.arange(mdp.horizon)
    State = tuple[Array, Array, Array]

    def refreshed(factor: Array, _: Array) -> Array:
        return jax.lax.map(lambda step: squared_widths(factor[step], at(basis, step)), steps)

    def episode(state: State, inputs: tuple[Noise, Array]) -> tuple[State, Trajectory]:
        (moments, factor, squares), (noise, number) = state, inputs

        def estimate(step: Array, values: Array) -> tuple[Array, Array]:
            weights = factor[step] @ ((moments[step] @ values) @ factor[step])
            return combine(weights, at(basis, step)), jnp.sqrt(jnp.maximum(squares[step], 0))

        trajectory = _act(roll, noise, optimism, optimism.plan(mdp.states, estimate))
        taken = regression.taken(trajectory)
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

    start = (regression.moments, uncertainty.factor, uncertainty.squares)
    (_, factor, squares), trajectories = jax.lax.scan(episode, start, (noise, numbers))
    return Uncertainty(factor, squares), trajectories


def _act(roll: Roller, noise: Noise, optimism: Optimism, scores: Array) -> Trajectory:
    return roll(noise, lambda step, state: optimism.probabilities(scores[step, :, state]))
