"""Checking a model against rollouts that it was not learned from.

One rollout differs from its expectation by noise, which says nothing about the model. Both checks
therefore estimate only the systematic part of the error, as a share of the features' spread.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from regime_jax._core.linalg import safe_divide, safe_sqrt
from regime_jax._core.tracing import leading, record, take
from regime_jax.feedback.pairs import Policies, predicted_features
from regime_jax.interfaces import Trajectory
from regime_jax.mdp.finite import MDP

CHECKED_ROLLOUTS = 256
LEAST_ROLLOUTS = 8
# Errors above these are suspect, if noise cannot explain them. A sound model's errors in single
# steps are the larger, because over an episode they average out.
SUSPECT_TOTALS = 0.25
SUSPECT_STEPS = 0.5
# Keeps features that never vary from turning rounding into an error.
LEAST_SPREAD, ROUNDING = 1e-4, 1e-5

Verdict = tuple[Float[Array, ""], Bool[Array, ""]]


@record
class Forecast:
    """The latest rollouts' features, as the model foresaw them before they ran and as they were.

    `count` rollouts have been added in all. Rows that are still empty are inactive.
    """

    predicted: Float[Array, "room d"]
    realised: Float[Array, "room d"]
    episodes: Trajectory
    count: Int[Array, ""]

    @staticmethod
    def empty(room: int, model: Any) -> "Forecast":
        features, steps = jnp.zeros((room, model.dimension)), (room, model.horizon)
        states = jnp.zeros((room, model.horizon + 1), jnp.int32)
        episodes = Trajectory(states, states[:, 1:], jnp.zeros((room, 0)), jnp.zeros(steps, bool))
        return Forecast(features, features, episodes, jnp.zeros((), jnp.int32))

    @property
    def room(self) -> int:
        return len(self.predicted)

    def added(self, predicted: Array, realised: Array, episodes: Trajectory | None) -> "Forecast":
        """Add the rows for the first few of the episodes, in the place of the oldest."""
        if episodes is None or not len(predicted):
            return self
        size = min(len(predicted), self.room)
        steps = dataclasses.replace(episodes, features=episodes.totals()[:, :0], remainder=None)
        rows = jax.tree.map(
            lambda old, new: old.at[(self.count + jnp.arange(size)) % self.room].set(new[:size]),
            (self.predicted, self.realised, self.episodes),
            jax.lax.stop_gradient((predicted, realised, steps)),
        )
        return Forecast(rows[0], rows[1], rows[2], self.count + size)

    def with_policies(self, model: Any, policies: Policies, episodes: Trajectory) -> "Forecast":
        """Add the episodes that begin with one of each of these policies."""
        count = min(self.room, leading(policies))
        predicted = predicted_features(model, policies, count=count).sum(1)
        return self.added(predicted, episodes.less(model.offset).sum(1)[:count], episodes)

    def prefix(self, questions: int, each: Array) -> "Forecast":
        """The rows of the first questions, which have `each` (one or two) rollouts."""
        rows = take((self.predicted, self.realised, self.episodes), slice(2 * questions))
        return Forecast(*rows, jnp.minimum(self.count, questions * each))


def model_error(model: Any, forecast: Forecast | None) -> Verdict:
    """The larger of the two checks' errors, and whether either finds the model wrong."""
    if forecast is None:
        return jnp.zeros(()), jnp.zeros((), bool)
    model, forecast = jax.lax.stop_gradient((model, forecast))
    scale, used = model.feature_scale(), (jnp.arange(forecast.room) < forecast.count)[:, None]
    error, suspect = _totals(forecast.predicted / scale, forecast.realised / scale, used)
    stepwise, suspect_steps = _steps(model, forecast.episodes, scale, used[:, 0])
    enough = used.sum() >= LEAST_ROLLOUTS
    return jnp.where(enough, jnp.maximum(error, stepwise), 0), enough & (suspect | suspect_steps)


def _totals(
    predicted: Float[Array, "M d"], realised: Float[Array, "M d"], used: Bool[Array, "M 1"]
) -> Verdict:
    """What a line through the predictions explains of the residuals, beyond what chance would."""
    rollouts = used.sum()
    residuals = used * (realised - predicted)
    centred = used * (predicted - predicted.mean(0, where=used))
    # Predictions that differ only by rounding give no direction.
    varies = jnp.abs(centred).max(0) > ROUNDING * jnp.abs(predicted).max(0)
    direction = safe_divide(centred * varies, safe_sqrt(jnp.sum(centred**2, 0)))
    line = used * residuals.mean(0, where=used) + direction * jnp.sum(direction * residuals, 0)
    explained = jnp.sum(line**2)
    chance = jnp.sum((residuals - line) ** 2 * (1 / rollouts + direction**2))
    variances = jnp.maximum(realised.var(0, where=used), predicted.var(0, where=used))
    spread = rollouts * (variances.sum() + LEAST_SPREAD)
    error = safe_sqrt((explained - chance) / spread)
    return error, (error > SUSPECT_TOTALS) & (explained > 4 * chance)


def _steps(
    model: MDP, episodes: Trajectory, scale: Float[Array, "d"], used: Bool[Array, "M"]
) -> Verdict:
    """How alike the errors in the next state's features are, in episodes that took the same step.

    This catches what the totals cannot: a model in which actions seem not to matter proposes only
    random policies, and predicts those well.
    """

    def one(step: Array) -> Array:
        later = jnp.minimum(step + 1, len(model.feature_table) - 1)
        features = model.feature_table[later].mean(1).T / scale
        pair = episodes.actions[:, step], episodes.states[:, step]
        realised = features[episodes.states[:, step + 1]]
        residuals = realised - model.backup(step, features)[pair]
        counted = (used & episodes.active[:, step])[:, None]
        own = counted * jnp.c_[jnp.ones(len(used)), residuals]
        # The count and the residuals of the other episodes that took each one's step.
        sums = jnp.zeros((model.actions, model.states, own.shape[1])).at[pair].add(own)
        others = counted * (sums[pair] - own)
        products = safe_divide(jnp.sum(residuals * others[:, 1:], 1), others[:, 0])
        moments = (
            realised.var(0, where=used[:, None]),
            jnp.mean(residuals**2, 0, where=used[:, None]),
        )
        spread = jnp.sum(others[:, 0] > 0) * (jnp.maximum(*moments).sum() + LEAST_SPREAD)
        return jnp.stack([products.sum(), 2 * jnp.sum(products**2), spread])

    shared, variance, spread = jax.lax.map(one, jnp.arange(model.horizon)).sum(0)
    error = safe_sqrt(safe_divide(shared, spread))
    return error, (error > SUSPECT_STEPS) & (shared > 4 * safe_sqrt(variance))
