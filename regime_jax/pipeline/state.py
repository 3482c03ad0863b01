"""A learner's state, and the belief that follows from it."""

import dataclasses

import jax
from jaxtyping import Array, Int

from regime_jax._core.tracing import record
from regime_jax.interfaces import Model, Trajectory
from regime_jax.pipeline.answers import Answers
from regime_jax.pipeline.diagnostics import Forecast
from regime_jax.pipeline.dynamics import Dynamics
from regime_jax.reward import Posterior, posterior


@record
class State:
    """All that a learner knows. `rj.save` writes it, and no call changes its shapes under `jit`.

    Attributes:
        posterior: the belief that the last questions were chosen under.
        forecast: the model's predictions beside real episodes, where no trial will check it.
    """

    dynamics: Dynamics
    answers: Answers
    posterior: Posterior
    forecast: Forecast | None
    rounds: Int[Array, ""]

    @property
    def model(self) -> Model:
        return self.dynamics.model

    def keeping(self, episodes: Trajectory | None) -> "State":
        """The state with other episodes for pools to choose among."""
        return dataclasses.replace(self, dynamics=dataclasses.replace(self.dynamics, kept=episodes))

    def prefix(self, labels: int) -> "State":
        """What a nested design would have left with fewer labels."""
        asked, dynamics = self.answers.room, self.dynamics
        each = (dynamics.episodes - dynamics.explored) // asked
        spent = dynamics.spent(-each * (asked - labels), -self.answers.steps[labels:].sum())
        forecast = self.forecast and self.forecast.prefix(labels, each)
        return State(spent, self.answers.resized(labels), self.posterior, forecast, self.rounds)


def belief(state: State) -> Posterior:
    answers, earlier, model = jax.lax.stop_gradient((state.answers, state.posterior, state.model))
    data = answers.differences, answers.labels
    return posterior(*data, weights=answers.counts, scale=model.feature_scale(), start=earlier)
