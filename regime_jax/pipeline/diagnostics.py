"""Checking a model against rollouts that it was not learned from.

One rollout differs from its expectation by noise, which says nothing about the model. Both checks
therefore estimate only the systematic part of the error, as a share of the features' spread.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from regime_jax._core.linalg import safe_divide, safe_sqrt
from regime_jax._core.tracing import record
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.rollouts import Trajectory

LEAST_ROLLOUTS = 8
# Errors above these are suspect, if noise cannot explain them. A sound model's errors in single
# steps are the larger, because over an episode they average out.
SUSPECT_TOTALS = 0.25
SUSPECT_STEPS = 0.5
# Keeps features that never vary from turning rounding into an error.
LEAST_SPREAD = 1e-4

Verdict = tuple[Float[Array, ""], Bool[Array, ""]]


@record
class Forecast:
    """Some rollouts' features, as the model foresaw them before they ran and as they were."""

    predicted: Float[Array, "M d"]
    realised: Float[Array, "M d"]
    episodes: Trajectory | None = None


def model_error(model: MDP, forecast: Forecast) -> Verdict:
    """The larger of the two checks' errors, and whether either finds the model wrong."""
    if len(forecast.predicted) < LEAST_ROLLOUTS:
        return jnp.zeros(()), jnp.zeros((), bool)
    model, forecast = jax.lax.stop_gradient((model, forecast))
    scale = model.feature_scale()
    error, suspect = _totals(forecast.predicted / scale, forecast.realised / scale)
    if forecast.episodes is None or not _on_states_of(model, forecast.episodes):
        return error, suspect
    stepwise, suspect_steps = _steps(model, forecast.episodes, scale)
    return jnp.maximum(error, stepwise), suspect | suspect_steps


def _on_states_of(model: MDP, episodes: Trajectory) -> bool:
    return not model.sampled and getattr(episodes.states, "dtype", None) == jnp.int32


def _totals(predicted: Float[Array, "M d"], realised: Float[Array, "M d"]) -> Verdict:
    """What a line through the predictions explains of the residuals, beyond what chance would."""
    rollouts = len(predicted)
    residuals, centred = realised - predicted, predicted - predicted.mean(0)
    direction = safe_divide(centred, safe_sqrt(jnp.sum(centred**2, 0)))
    line = residuals.mean(0) + direction * jnp.sum(direction * residuals, 0)
    explained = jnp.sum(line**2)
    chance = jnp.sum((residuals - line) ** 2 * (1 / rollouts + direction**2))
    spread = rollouts * (jnp.maximum(realised.var(0), predicted.var(0)).sum() + LEAST_SPREAD)
    error = safe_sqrt((explained - chance) / spread)
    return error, (error > SUSPECT_TOTALS) & (explained > 4 * chance)


def _steps(model: MDP, episodes: Trajectory, scale: Float[Array, "d"]) -> Verdict:
    """How alike the errors in the next state's features are, in episodes that took the same step.

    This catches what the totals cannot: a model in which actions seem not to matter proposes only
    random policies, and predicts those well.
    """

    def one(step: Array) -> Array:
        later = jnp.minimum(step + 1, len(model.feature_table) - 1)
        features = model.feature_table[later].mean(1) / scale[:, None]
        action, state = episodes.actions[:, step], episodes.states[:, step]
        expected = jax.vmap(lambda values: model.backup(step, values)[action, state])(features)
        realised = features[:, episodes.states[:, step + 1]]
        same = (action[:, None] == action) & (state[:, None] == state)
        same = (same & ~jnp.eye(len(same), dtype=bool) & episodes.active[:, step]).astype(
            scale.dtype
        )
        residuals = realised - expected
        products = safe_divide(same, same.sum(1, keepdims=True)) * (residuals.T @ residuals)
        spread = jnp.maximum(realised.var(1), jnp.mean(residuals**2, 1)).sum() + LEAST_SPREAD
        return jnp.stack([products.sum(), 2 * jnp.sum(products**2), same.max(1).sum() * spread])

    shared, variance, spread = jax.lax.map(one, jnp.arange(model.horizon)).sum(0)
    error = safe_sqrt(safe_divide(shared, spread))
    return error, (error > SUSPECT_STEPS) & (shared > 4 * safe_sqrt(variance))
