"""The learner's side of a run. The reward reaches it only as the labels that `ask` returns."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from regime_jax.config import Config
from regime_jax.design.interface import Design, Knowledge, OptimalFor, Pool
from regime_jax.design.log_linear import select_log_linear_pairs
from regime_jax.design.regime import theta_shape
from regime_jax.exploration.explorer import Exploration, explore
from regime_jax.exploration.models import (
    Statistics,
    absorb,
    default_ridge,
    no_statistics,
    with_room,
)
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import Policy
from regime_jax.mdp.rollouts import Trajectory
from regime_jax.mdp.simulator import Environment, finite_form
from regime_jax.queries import Queries, pair_up, predicted_features, run_policies, unpaired
from regime_jax.reward import posterior, prior
from regime_jax.tracing import numbered_keys, record, static, take

Ask = Callable[[PRNGKeyArray, Queries], Float[Array, "N"]]

# The rollouts on which predicted and realised features are compared.
CHECKED_ROLLOUTS = 256


@record
class Belief:
    """The model, and the statistics from which further episodes improve it (None if they cannot)."""

    model: MDP
    statistics: Statistics | None = None
    ridge: Float[Array, "*r"] | None = None
    repaired: bool = static(True)

    def rebuilt(self, statistics: Statistics) -> "Belief":
        assert self.ridge is not None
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
    """What the labelling rounds leave behind.

    `predicted` and `realised` are the features of some rollouts, as the model foresaw them before
    they ran and as they were.
    """

    model: MDP
    differences: Float[Array, "N *H d"]
    labels: Float[Array, "N"]
    predicted: Float[Array, "M d"]
    realised: Float[Array, "M d"]
    rollouts: int = static()

    def prefix(self, labels: int) -> "Evidence":
        """What a nested design would have left with fewer labels."""
        rollouts = labels * self.rollouts // len(self.labels)
        answers = take((self.differences, self.labels), slice(labels))
        checked = take((self.predicted, self.realised), slice(rollouts))
        return Evidence(self.model, *answers, *checked, rollouts)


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
        found = config.explorer(key, environment, episodes=config.episodes)
    if isinstance(found, Exploration):
        return Belief(found.model, found.statistics, found.optimism.ridge, not found.optimism.paper)
    if isinstance(found, MDP):
        return Belief(found)
    if not isinstance(found, Trajectory) or found.actions.ndim != 2:
        raise ValueError("explorer must return an Exploration, a batch of trajectories or a model")
    blank = with_room(no_statistics(environment), len(found.actions))
    statistics = absorb(blank, environment, found)
    ridge = (
        default_ridge(environment) if config.exploration_ridge is None else config.exploration_ridge
    )
    return Belief(statistics.model(jnp.asarray(ridge), True), statistics, jnp.asarray(ridge))


def gather(
    key: PRNGKeyArray, environment: Environment, belief: Belief, ask: Ask, config: Config
) -> Evidence:
    """Steps 2 and 3: choose, run and ask, for each labelling round."""
    method, (rounds, size) = config.chooser, config.schedule
    shape, scale = theta_shape(belief.model, bool(config.per_step)), belief.model.feature_scale()
    options = {
        name: jnp.asarray(value) for name, value in (*method.options, *config.options.items())
    }
    ridge = None if config.design_ridge is None else jnp.asarray(config.design_ridge)
    for_pool, for_rounds = jax.random.split(key)

    def knowing(belief: Belief, *learned: object) -> Knowledge:
        knowledge = Knowledge(belief.model, *learned, ridge, options, config.pool)  # type: ignore[arg-type]
        return jax.lax.stop_gradient(knowledge)

    blank = (
        prior(shape, scale),
        jnp.zeros((rounds * size, *shape)),
        jnp.full(rounds * size, jnp.nan),
    )
    keys = jax.vmap(lambda key: jax.random.split(key, 3))(numbered_keys(for_rounds, rounds))
    opening, pick, paired = _propose(keys[0, 0], knowing(belief, *blank), size, config)
    count = len(jax.tree.leaves(opening)[0])
    batches = 1 if method.fixed_pool else rounds
    # As in the paper, a single round of policy pairs leaves the explorer's model as it is.
    improves = not (paired and rounds == 1)
    if improves:
        belief = belief.with_room(batches * count)

    def roll(key: PRNGKeyArray, belief: Belief, policies: Policy | OptimalFor) -> tuple:
        model = jax.lax.stop_gradient(belief.model)
        episodes = run_policies(key, environment, model, policies)
        some = slice(0 if config.known_dynamics else max(2, CHECKED_ROLLOUTS // batches))
        realised = episodes.totals()[some]
        predicted = (
            predicted_features(model, take(policies, some)).sum(1) if some.stop else realised
        )
        return (
            belief.after(environment, episodes) if improves else belief,
            episodes,
            (predicted, realised),
        )

    def label(key: PRNGKeyArray, episodes: Trajectory, pick: Callable) -> tuple[Array, Array]:
        indices = jnp.asarray(pick(jax.lax.stop_gradient(episodes.totals(len(shape) == 2))))
        if indices.shape != (size, 2):
            raise ValueError(f"the method gave pairs of shape {indices.shape}, not ({size}, 2)")
        queries = pair_up(episodes, indices, len(shape) == 2)
        return queries.differences, ask(key, queries)

    if batches == 1:
        belief, episodes, checked = roll(for_pool, belief, opening)
    if rounds == 1:
        return Evidence(belief.model, *label(keys[0, 2], episodes, pick), *checked, count)

    def one_round(carry: tuple, inputs: tuple[Array, Array]) -> tuple[tuple, tuple | None]:
        (belief, earlier, differences, labels), (number, keys) = carry, inputs
        latest = posterior(jax.lax.stop_gradient(differences), labels, scale=scale, start=earlier)
        policies, pick, _ = _propose(
            keys[0], knowing(belief, latest, differences, labels), size, config
        )
        belief, pool, seen = (
            (belief, episodes, None) if batches == 1 else roll(keys[1], belief, policies)
        )
        differences, labels = (
            jax.lax.dynamic_update_slice_in_dim(rows, new, number * size, 0)
            for rows, new in zip((differences, labels), label(keys[2], pool, pick), strict=True)
        )
        return (belief, jax.lax.stop_gradient(latest), differences, labels), seen

    (belief, _, *answers), seen = jax.lax.scan(
        one_round, (belief, *blank), (jnp.arange(rounds), keys)
    )
    if seen is not None:
        checked = tuple(rows.reshape(-1, shape[-1]) for rows in seen)
    return Evidence(belief.model, *take(answers, slice(config.labels)), *checked, batches * count)


def _propose(
    key: PRNGKeyArray, knowledge: Knowledge, pairs: int, config: Config
) -> tuple[Policy | OptimalFor, Callable[[Array], Int[Array, "N 2"]], bool]:
    """A round's policies, how to pair their trajectories, and whether they came paired."""
    if config.policy_class == "log-linear":
        assert config.policy_radius is not None
        choice: Design | Pool = select_log_linear_pairs(
            key,
            knowledge.model,
            pairs=pairs,
            radius=config.policy_radius,
            per_step=knowledge.per_step,
            ridge=knowledge.ridge,
            bonus=config.planning_bonus,
        )
    else:
        choice = config.chooser.choose(key, knowledge, pairs)
    if isinstance(choice, Pool):
        return choice.policies, choice.pick, False
    if not isinstance(choice, Design):
        raise ValueError(f"a method must return a Design or a Pool, not {type(choice).__name__}")
    policies, indices = unpaired(choice)
    return policies, lambda _: indices, True
