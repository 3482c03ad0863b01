"""A learner's state, and the belief that follows from it."""

import dataclasses
from typing import Any

import jax
from jaxtyping import Array, Float, Int

from regime_jax._core.tracing import record
from regime_jax.interfaces import Model, Trajectory
from regime_jax.mdp.finite import MDP
from regime_jax.pipeline.answers import Answers
from regime_jax.pipeline.diagnostics import Forecast
from regime_jax.pipeline.dynamics import Dynamics
from regime_jax.reward import Posterior, posterior
from regime_jax.reward.embedding import Embedded, Network, embedded
from regime_jax.reward.neural import ensemble_belief, retrained


@record
class State:
    """All that a learner knows. `rj.save` writes it, and no call changes its shapes under `jit`.

    Attributes:
        posterior: the belief that the last questions were chosen under.
        forecast: the model's predictions beside real episodes, where no trial will check it.
        network: a neural reward, as it was trained for the last questions.
    """

    dynamics: Dynamics
    answers: Answers
    posterior: Posterior
    forecast: Forecast | None
    rounds: Int[Array, ""]
    network: Network | None = None

    @property
    def model(self) -> Model:
        """The model, in the features that the reward is linear in."""
        return embedded(self.network, self.dynamics.model)

    @property
    def scale(self) -> Float[Array, "d"]:
        """Those features' units."""
        if self.network is None:
            return self.dynamics.model.feature_scale()
        return Embedded(None, self.network).feature_scale()

    def keeping(self, episodes: Trajectory | None) -> "State":
        """The state with other episodes for pools to choose among."""
        return dataclasses.replace(self, dynamics=dataclasses.replace(self.dynamics, kept=episodes))

    def prefix(self, labels: int) -> "State":
        """What a nested design would have left with fewer labels."""
        asked, dynamics = self.answers.room, self.dynamics
        each = (dynamics.episodes - dynamics.explored) // asked
        spent = dynamics.spent(-each * (asked - labels), -self.answers.steps[labels:].sum())
        forecast = self.forecast and self.forecast.prefix(labels, each)
        answers = self.answers.resized(labels)
        return dataclasses.replace(self, dynamics=spent, answers=answers, forecast=forecast)


def belief(state: State) -> Posterior:
    """The posterior, given the answers so far."""
    if state.network is not None and state.network.ensemble:
        return ensemble_belief(state.network.dimension)
    state = jax.lax.stop_gradient(state)
    answers, earlier = state.answers, state.posterior if state.network is None else None
    data = answers.rows, answers.labels
    return posterior(*data, weights=answers.counts, scale=state.scale, start=earlier)


def trained(state: State, world: Any, reward: Any) -> State:
    """The state with its network, if it has one, trained on the answers so far."""
    if state.network is None or state.answers.sides is None:
        return state
    answers, model = state.answers, state.dynamics.model
    # A table has few different steps, besides those of ended episodes.
    distinct = world.feature_table[:, 0].size + 1 if isinstance(world, MDP) else None
    data = state.answers.sides, answers.labels, answers.counts
    network, sides = retrained(state.network.using(reward), *data, model, reward, distinct)
    return dataclasses.replace(
        state, network=network, answers=dataclasses.replace(answers, sides=sides)
    )
