"""A labelling round: tell the method what is known, run its choice, and make the questions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Key, PRNGKeyArray

from regime_jax._core import checks
from regime_jax.design.log_linear import select_log_linear_pairs
from regime_jax.design.regime import theta_shape
from regime_jax.exploration.search import Search
from regime_jax.feedback.pairs import in_features_of, play
from regime_jax.interfaces import Knowledge, OptimalFor, Pool, Queries, World
from regime_jax.mdp.rollouts import constant, stage
from regime_jax.pipeline.answers import Answers
from regime_jax.pipeline.config import Asking
from regime_jax.pipeline.diagnostics import CHECKED_ROLLOUTS, Forecast
from regime_jax.pipeline.dynamics import Dynamics
from regime_jax.pipeline.paper import design_ridge, with_constants
from regime_jax.pipeline.searching import search_before_round
from regime_jax.pipeline.state import State, belief, trained
from regime_jax.pipeline.trials import has_trials
from regime_jax.reward import prior
from regime_jax.reward.embedding import inputs_of
from regime_jax.reward.neural import Sides, untrained

# Where plans are costly, the episodes of a pool that must serve all rounds.
WHOLE_POOL = 128
# Above the number of any key that a method draws from its own.
SEARCH_KEY = 2**31 - 1
# A Python environment's pool otherwise takes about this many steps, if 1,024 episodes take more.
POOL_STEPS = 102_400


def round_keys(key: PRNGKeyArray, number: ArrayLike) -> Key[Array, "3"]:
    """A round's keys for choosing, for running episodes, and for a simulated teacher."""
    return jax.random.split(jax.random.fold_in(jax.random.split(key)[1], number), 3)


def blank_state(key: PRNGKeyArray, dynamics: Dynamics, room: int, settings: Any) -> State:
    """A state with room for questions, and the prior."""
    model, none = dynamics.model, jnp.zeros((), jnp.int32)
    shape = theta_shape(model, settings.per_step)
    checks.weight_count(shape)
    answers, network = Answers.empty(room, shape), None
    if settings.reward != "linear":
        network = untrained(key, jax.lax.stop_gradient(model), settings.reward)
        answers = dataclasses.replace(answers, sides=Sides.empty(room, model.horizon, network))
    state = State(dynamics, answers, None, None, none, network)  # type: ignore[arg-type]
    known = prior(answers.rows.shape[1:], jax.lax.stop_gradient(state.scale))
    return dataclasses.replace(
        state, posterior=belief(state) if network and network.ensemble else known
    )


@stage()
def first_state(key: PRNGKeyArray, world: World, dynamics: Dynamics, settings: Asking) -> State:
    """Make room for the rounds, and run the pool of a method that keeps one for them all."""
    (rounds, size), method = settings.schedule, settings.chooser
    state = blank_state(jax.random.fold_in(key, 2), dynamics, rounds * size, settings)
    model = state.model
    knowledge, keys, sizes = _knowledge(world, state, settings, True), round_keys(key, 0), []

    def count_episodes() -> None:
        choice = _choose(keys[0], knowledge, size, settings, dynamics)
        sizes.extend([settings.feedback.episodes(choice, size), _learns(choice, settings)])

    jax.eval_shape(count_episodes)
    batches = 1 if method.fixed_pool else rounds
    if sizes[1]:
        state = dataclasses.replace(state, dynamics=dynamics.reserve(batches * sizes[0]))
    if world.live and not settings.known_dynamics and not has_trials(world, settings):
        room = min(CHECKED_ROLLOUTS, batches * sizes[0])
        state = dataclasses.replace(state, forecast=Forecast.empty(room, model))
    if not method.fixed_pool or not world.live:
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
    keys, method = round_keys(key, state.rounds), settings.chooser
    if not opening:
        state = trained(state, world, settings.reward)
        state = dataclasses.replace(state, posterior=belief(state))
    if not opening and isinstance(state.dynamics.planner, Search):
        known = jax.lax.stop_gradient(state)
        searched = search_before_round(
            jax.random.fold_in(keys[0], SEARCH_KEY), constant(world), known, settings, pairs
        )
        state = dataclasses.replace(state, dynamics=searched)
    knowledge, dynamics = _knowledge(world, state, settings, opening), state.dynamics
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
    queries, steps = in_features_of(dynamics.model, world, queries), jnp.zeros(pairs, jnp.int32)
    if episodes is not None and world.live:
        if not isinstance(choice, Pool):
            steps = episodes.active.reshape(pairs, -1).sum(1)
        dynamics = dynamics.spent(len(episodes.actions), episodes.active.sum())
        if _learns(choice, settings):
            dynamics = dynamics.absorb(world, episodes).keeping(episodes)
    sides = None
    if state.network is not None:
        both = queries.first, queries.second
        inputs = inputs_of(dynamics.model, jnp.stack([side.features for side in both], 1))
        sides = Sides.of(state.network, inputs, jnp.stack([side.active for side in both], 1))
    answers, ids = state.answers.with_questions(queries.differences, steps, sides)
    checks_so_far = state.forecast and state.forecast.added(predicted, realised, episodes)
    state = State(
        dynamics, answers, state.posterior, checks_so_far, state.rounds + 1, state.network
    )
    return state, dataclasses.replace(queries, ids=ids)


def _knowledge(world: World, state: State, settings: Asking, opening: bool) -> Knowledge:
    model, answers, known = jax.lax.stop_gradient((state.model, state.answers, state.posterior))
    settings = jax.lax.stop_gradient(settings)
    pool = settings.pool
    if pool is None and model.costly:
        once = settings.chooser.fixed_pool or settings.chooser.single_round
        pool = WHOLE_POOL if once else model.batch
    elif pool is None and world.live and not world.traced and world.horizon > POOL_STEPS // 1024:
        pool = POOL_STEPS // world.horizon
    options = dict(settings.chooser.options) | settings.options
    return Knowledge(
        model,
        known if opening else answers.anticipated(known),
        answers.rows,
        answers.labels,
        design_ridge(settings, model),
        {name: jnp.asarray(value) for name, value in options.items()},
        pool,
        answers.asked,
        opening,
        jnp.eye(model.dimension) if state.network and state.network.ensemble else None,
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
