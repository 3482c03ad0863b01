"""A labelling round: tell the method what is known, run its choice, and make the questions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Key, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import concatenated, take
from regime_jax.design.log_linear import select_log_linear_pairs
from regime_jax.design.regime import theta_shape
from regime_jax.feedback.pairs import play
from regime_jax.interfaces import Knowledge, OptimalFor, Pool, Queries, World
from regime_jax.mdp.rollouts import stage
from regime_jax.pipeline.answers import Answers
from regime_jax.pipeline.config import Asking
from regime_jax.pipeline.diagnostics import CHECKED_ROLLOUTS, Forecast
from regime_jax.pipeline.dynamics import KEPT, Dynamics
from regime_jax.pipeline.paper import design_ridge, with_constants
from regime_jax.pipeline.state import State, belief
from regime_jax.pipeline.trials import has_trials
from regime_jax.reward import prior

# Where plans are costly, the episodes of a round's pool, and of a pool that must serve all rounds.
ROUND_POOL, WHOLE_POOL = 16, 128
# A Python environment's pool otherwise takes about this many steps, if 1,024 episodes take more.
POOL_STEPS = 102_400
# Of the kept episodes, this many stay those of exploration, for their variety.
KEPT_EXPLORED = 48


def round_keys(key: PRNGKeyArray, number: ArrayLike) -> Key[Array, "3"]:
    """A round's keys for choosing, for running episodes, and for a simulated teacher."""
    return jax.random.split(jax.random.fold_in(jax.random.split(key)[1], number), 3)


@stage()
def first_state(key: PRNGKeyArray, world: World, dynamics: Dynamics, settings: Asking) -> State:
    """Make room for the rounds, and run the pool of a method that keeps one for them all."""
    (rounds, size), method, model = settings.schedule, settings.chooser, dynamics.model
    shape = theta_shape(model, settings.per_step)
    checks.weight_count(shape)
    known = prior(shape, jax.lax.stop_gradient(model.feature_scale()))
    none = jnp.zeros((), jnp.int32)
    state = State(dynamics, Answers.empty(rounds * size, shape), known, None, none)
    knowledge, keys, sizes = _knowledge(world, state, settings, True), round_keys(key, 0), []

    def count_episodes() -> None:
        choice = _choose(keys[0], knowledge, size, settings, dynamics)
        sizes.extend([settings.feedback.episodes(choice, size), _learns(choice, settings)])

    jax.eval_shape(count_episodes)
    batches = 1 if method.fixed_pool else rounds
    if sizes[1]:
        state = dataclasses.replace(state, dynamics=dynamics.reserve(batches * sizes[0]))
    if not settings.known_dynamics and not has_trials(world, settings):
        room = min(CHECKED_ROLLOUTS, batches * sizes[0])
        state = dataclasses.replace(state, forecast=Forecast.empty(room, model))
    if not method.fixed_pool:
        return state
    pool = _choose(keys[0], knowledge, size, settings, dynamics)
    episodes = play(jax.random.split(key)[0], world, knowledge.model, pool, size, False)[1]
    learned = state.dynamics.spent(sizes[0], episodes.active.sum()).absorb(world, episodes)
    forecast = state.forecast and state.forecast.with_policies(model, pool.policies, episodes)
    return dataclasses.replace(
        state, dynamics=dataclasses.replace(learned, kept=episodes), forecast=forecast
    )


@stage("pairs", "opening")
def next_round(
    key: PRNGKeyArray, world: World, state: State, settings: Asking, pairs: int, opening: bool
) -> tuple[State, Queries]:
    """Choose and run a round of questions. An `opening` one follows no other."""
    keys, method, dynamics = round_keys(key, state.rounds), settings.chooser, state.dynamics
    if not opening:
        state = dataclasses.replace(state, posterior=belief(state))
    knowledge = _knowledge(world, state, settings, opening)
    choice = _choose(keys[0], knowledge, pairs, settings, dynamics)
    if method.fixed_pool:
        choice = choice._replace(policies=OptimalFor(jnp.zeros((0, *knowledge.shape))))
    rounds, for_episodes = settings.schedule[0], keys[1]
    if rounds == 1:
        # A run's only batch of episodes has a key of its own, as a fixed pool has.
        for_episodes = jax.lax.select(state.rounds == 0, jax.random.split(key)[0], for_episodes)
    checked = 0 if state.forecast is None else max(2, state.forecast.room // rounds)
    queries, episodes, predicted, realised = settings.feedback.questions(
        for_episodes, world, knowledge, choice, pairs, dynamics.kept, checked
    )
    steps = jnp.zeros(pairs, jnp.int32)
    if episodes is not None:
        if not isinstance(choice, Pool):
            steps = episodes.active.reshape(pairs, -1).sum(1)
        dynamics = dynamics.spent(len(episodes.actions), episodes.active.sum())
        if _learns(choice, settings):
            dynamics = _keeping(world, dynamics.absorb(world, episodes), episodes)
    answers, ids = state.answers.with_questions(queries.differences, steps)
    checks_so_far = state.forecast and state.forecast.added(predicted, realised, episodes)
    state = State(dynamics, answers, state.posterior, checks_so_far, state.rounds + 1)
    return state, dataclasses.replace(queries, ids=ids)


def _knowledge(world: World, state: State, settings: Asking, opening: bool) -> Knowledge:
    model, answers, known = jax.lax.stop_gradient((state.model, state.answers, state.posterior))
    settings = jax.lax.stop_gradient(settings)
    pool = settings.pool
    if pool is None and model.costly:
        once = settings.chooser.fixed_pool or settings.chooser.single_round
        pool = WHOLE_POOL if once else ROUND_POOL
    elif pool is None and not world.traced and world.horizon > POOL_STEPS // 1024:
        pool = POOL_STEPS // world.horizon
    options = dict(settings.chooser.options) | settings.options
    return Knowledge(
        model,
        known if opening else answers.anticipated(known),
        answers.differences,
        answers.labels,
        design_ridge(settings, model),
        {name: jnp.asarray(value) for name, value in options.items()},
        pool,
        answers.asked,
        opening,
    )


def _choose(
    key: PRNGKeyArray, knowledge: Knowledge, pairs: int, settings: Asking, dynamics: Dynamics
) -> Any:
    settings = with_constants(settings, dynamics)
    if settings.policy_class == "log-linear":
        return select_log_linear_pairs(
            key,
            knowledge.model,
            pairs=pairs,
            radius=settings.policy_radius,
            per_step=knowledge.per_step,
            ridge=knowledge.ridge,
            bonus=settings.planning_bonus,
        )
    choice = settings.chooser.choose(key, knowledge, pairs)
    if settings.chooser.fixed_pool and not isinstance(choice, Pool):
        raise ValueError(f"a fixed_pool method must return a Pool, not {type(choice).__name__}")
    return choice


def _learns(choice: Any, settings: Asking) -> bool:
    """As in the paper, a single round of policy pairs leaves the explorer's model as it is."""
    return settings.schedule[0] > 1 or isinstance(choice, Pool)


def _keeping(world: World, dynamics: Dynamics, episodes: Any) -> Dynamics:
    """Put the newest episodes in the place of the oldest that are kept."""
    if dynamics.kept is None or not dynamics.model.costly:
        return dynamics
    episodes = dataclasses.replace(episodes, features=episodes.features[..., : world.dimension])
    recent = take(concatenated(dynamics.kept, episodes), slice(KEPT_EXPLORED - KEPT, None))
    explored = take(dynamics.kept, slice(KEPT_EXPLORED))
    return dataclasses.replace(dynamics, kept=concatenated(explored, recent))
