"""The learner's side of a run. The reward reaches it only as the labels that `ask` returns."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from regime_jax._core.tracing import numbered_keys, record, static, take
from regime_jax.exploration.explorer import Exploration, explore
from regime_jax.exploration.models import (
    Statistics,
    absorb,
    no_statistics,
    with_room,
)
from regime_jax.feedback.pairs import Queries, predicted_features
from regime_jax.interfaces import Choice, OptimalFor, Pool
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import Policy
from regime_jax.mdp.rollouts import Trajectory
from regime_jax.mdp.simulator import Environment, Simulator, finite_form
from regime_jax.pipeline.config import Config
from regime_jax.pipeline.diagnostics import Forecast
from regime_jax.pipeline.rounds import (
    episode_count,
    first_knowledge,
    informed,
    joined,
    pair,
    play,
    policy_count,
    propose,
)

Ask = Callable[[PRNGKeyArray, Queries], Float[Array, "N"]]

# The rollouts on which predicted and realised features are compared.
CHECKED_ROLLOUTS = 256


@record
class Belief:
    """The model, and the statistics by which more episodes improve it (None if they cannot)."""

    model: MDP
    statistics: Statistics | None = None
    ridge: Float[Array, ""] | None = None
    repaired: bool = static(default=True)

    def rebuilt(self, statistics: Statistics) -> "Belief":
        return Belief(
            statistics.model(self.ridge, self.repaired), statistics, self.ridge, self.repaired
        )

    def with_room(self, episodes: int) -> "Belief":
        return (
            self if self.statistics is None else self.rebuilt(with_room(self.statistics, episodes))
        )

    def after(self, environment: Environment, episodes: Trajectory) -> "Belief":
        if self.statistics is None:
            return self
        return self.rebuilt(absorb(self.statistics, environment, episodes))


@record
class Evidence:
    """What the labelling rounds leave behind."""

    model: MDP
    differences: Float[Array, "N *H d"]
    labels: Float[Array, "N"]
    forecast: Forecast
    rollouts: int = static()

    def prefix(self, labels: int) -> "Evidence":
        """What a nested design would have left with fewer labels."""
        rollouts = labels * self.rollouts // len(self.labels)
        answers = self.differences[:labels], self.labels[:labels]
        return Evidence(self.model, *answers, take(self.forecast, slice(rollouts)), rollouts)


def learn_dynamics(key: PRNGKeyArray, environment: Environment, config: Config) -> Belief:
    """Step 1: a model, from a reward-free explorer unless the dynamics are declared known."""
    if config.known_dynamics:
        return Belief(finite_form(environment))
    if config.explorer is None:
        found: object = explore(
            key,
            environment,
            episodes=config.episodes,
            bonus=config.bonus,
            ridge=config.exploration_ridge,
            rule=config.rule,
        )
    else:
        if isinstance(environment, Simulator):
            environment = dataclasses.replace(environment, exact=None)
        found = config.explorer(key, environment, episodes=config.episodes)
    ran = found.trajectories if isinstance(found, Exploration) else found
    if isinstance(ran, Trajectory) and ran.actions.shape != (config.episodes, environment.horizon):
        raise ValueError(
            f"explorer must run the {config.episodes} episodes that the run counts, "
            f"but its actions have shape {ran.actions.shape}"
        )
    if isinstance(found, Exploration):
        return Belief(found.model, found.statistics, found.optimism.ridge, not found.optimism.paper)
    if isinstance(found, MDP):
        return Belief(found)
    if not isinstance(found, Trajectory):
        raise ValueError("explorer must return an Exploration, a batch of trajectories or a model")
    blank = with_room(no_statistics(environment), len(found.actions))
    statistics = absorb(blank, environment, found)
    ridge = None if config.exploration_ridge is None else jnp.asarray(config.exploration_ridge)
    return Belief(statistics.model(ridge, True), statistics, ridge)


def gather(
    key: PRNGKeyArray, environment: Environment, belief: Belief, ask: Ask, config: Config
) -> Evidence:
    """Steps 2 and 3: choose, run and ask, for each labelling round."""
    rounds, size = config.schedule
    for_opening, for_rounds = jax.random.split(key)
    keys = jax.vmap(lambda key: jax.random.split(key, 3))(numbered_keys(for_rounds, rounds))
    known = first_knowledge(belief.model, config)
    opening = propose(keys[0, 0], known, size, config)
    batches = 1 if config.chooser.fixed_pool else rounds
    episodes = batches * episode_count(opening, size)
    # As in the paper, a single round of policy pairs leaves the explorer's model as it is.
    if rounds == 1 and not isinstance(opening, Pool):
        belief = Belief(belief.model)
    belief = belief.with_room(episodes)
    checked = 0 if config.known_dynamics else max(2, CHECKED_ROLLOUTS // batches)

    def run(
        key: PRNGKeyArray, belief: Belief, choice: Choice
    ) -> tuple[Belief, Trajectory, Forecast]:
        model = jax.lax.stop_gradient(belief.model)
        policies, batch = play(key, environment, model, choice, size, known.per_step)
        forecast = _forecast(model, policies, batch, checked)
        return belief.after(environment, batch), batch, forecast

    def label(key: PRNGKeyArray, choice: Choice, batch: Trajectory) -> tuple[Array, Array]:
        queries = pair(choice, batch, size, known.per_step)
        return queries.differences, ask(key, queries)

    def one_round(carry: tuple, inputs: tuple[Array, Array]) -> tuple[tuple, Forecast | None]:
        (belief, earlier, answers), (number, keys) = carry, inputs
        latest = informed(known, belief.model, earlier, *answers)
        choice = propose(keys[0], latest, size, config)
        belief, batch, seen = (belief, pool, None) if batches == 1 else run(keys[1], belief, choice)
        answers = tuple(
            jax.lax.dynamic_update_slice_in_dim(rows, new, number * size, 0)
            for rows, new in zip(answers, label(keys[2], choice, batch), strict=True)
        )
        return (belief, latest.posterior, answers), seen

    if batches == 1:
        belief, pool, forecast = run(for_opening, belief, opening)
    if rounds == 1:
        return Evidence(belief.model, *label(keys[0, 2], opening, pool), forecast, episodes)
    start = (belief, known.posterior, (known.differences, known.labels))
    (belief, _, answers), seen = jax.lax.scan(one_round, start, (jnp.arange(rounds), keys))
    if seen is not None:
        forecast = joined(seen)
    return Evidence(
        belief.model, answers[0][: config.labels], answers[1][: config.labels], forecast, episodes
    )


def _forecast(
    model: MDP, policies: Policy | OptimalFor, episodes: Trajectory, count: int
) -> Forecast:
    """The features of the first few policies: as the model expects them, and as they were."""
    some = slice(min(count, policy_count(policies)))
    realised = episodes.totals()[some]
    predicted = predicted_features(model, take(policies, some)).sum(1) if count else realised
    return Forecast(predicted, realised, take(episodes, some))
