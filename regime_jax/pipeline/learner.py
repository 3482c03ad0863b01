"""`Learner`: the one labelling loop. The reward reaches it only as the labels that it is told."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import concatenated, record, take
from regime_jax.design.log_linear import select_log_linear_pairs
from regime_jax.design.regime import MAX_PAIRS, MAX_WEIGHTS, theta_shape
from regime_jax.exploration.explorer import MAX_EPISODES
from regime_jax.feedback.pairs import play
from regime_jax.interfaces import (
    Knowledge,
    Model,
    OptimalFor,
    Policy,
    Pool,
    Queries,
    Trajectory,
    World,
)
from regime_jax.mdp.rollouts import checked_world, stage
from regime_jax.pipeline.answers import Answers
from regime_jax.pipeline.config import Asking, Config, Exploring, Fitting
from regime_jax.pipeline.diagnostics import CHECKED_ROLLOUTS, Forecast, model_error
from regime_jax.pipeline.dynamics import KEPT, Dynamics, explore_further, learn_dynamics
from regime_jax.pipeline.paper import design_ridge, with_constants
from regime_jax.pipeline.trials import Trial, tried
from regime_jax.planning.log_linear import plan_log_linear
from regime_jax.reward import Fit, Posterior, arguments, posterior, prior

# Where plans are costly, the episodes of a round's pool, and of a pool that must serve all rounds.
ROUND_POOL, WHOLE_POOL = 16, 128
# A Python environment's pool otherwise takes about this many steps, if 1,024 episodes take more.
POOL_STEPS = 102_400
# Of the kept episodes, this many stay those of exploration, for their variety.
KEPT_EXPLORED = 48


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


@record
class Outcome:
    """What the answers so far lead to.

    Attributes:
        theta: the learned reward; for action comparisons, the advantage weights.
        dynamics: what is known of the world, after any trials.
        trial: the policy's promised and real return, where the model is an approximation.
        model_error: with a trial, the share of the promised gain that was not delivered. Without,
            the systematic error of the model's predicted features, as a share of their spread.
        model_suspect: that error is large, and is not noise.
    """

    policy: Policy
    theta: Float[Array, "*H d"]
    fit: Fit
    dynamics: Dynamics
    trial: Trial | None
    model_error: Float[Array, ""]
    model_suspect: Bool[Array, ""]


class Learner:
    """Explores a world, asks which of two episodes is better, and learns a policy from answers.

    Its methods are pure functions of a `State`. On a world that can be traced they work under
    `jit`, `vmap` and `lax.scan`.
    """

    def __init__(self, mdp: World, config: Config | None = None) -> None:
        if not isinstance(config, Config | None):
            raise ValueError(f"config must be a Config, not {type(config).__name__}")
        self.world = checked_world(mdp)
        self.config = (config or Config()).settled(self.world)
        self.asking = self.config.stage(Asking)

    @classmethod
    def asking_only(cls, world: World, asking: Asking) -> "Learner":
        """A learner from the settings that `start`, `ask` and `tell` read, and no others."""
        learner = cls.__new__(cls)
        learner.world, learner.asking = world, asking
        return learner

    def init(self, key: PRNGKeyArray) -> State:
        """Explore without rewards, and make room for `config.labels` questions."""
        return self.start(
            key, explore_stage(checks.key(key), self.world, self.config.stage(Exploring))
        )

    def start(self, key: PRNGKeyArray, dynamics: Dynamics) -> State:
        """`init` after an exploration, which several learners can then share."""
        return _start(jax.random.fold_in(key, 1), self.world, dynamics, self.asking)

    def ask(
        self, key: PRNGKeyArray, state: State, pairs: int | None = None
    ) -> tuple[State, Queries]:
        """Choose a round of questions, given the answers so far and the questions still open.

        Each round draws from its own part of `key`, so one key serves them all. `pairs` is by
        default the method's. Under `jit` the total must stay within `config.labels`.
        """
        asked = _checked(state).answers.asked
        pairs = self.asking.schedule[1] if pairs is None else pairs
        pairs = checks.count("pairs", pairs, most=MAX_PAIRS)
        concrete = not checks.is_traced(asked)
        if concrete and int(asked) + pairs > state.answers.room:
            room = 1 << (int(asked) + pairs - 1).bit_length()
            state = dataclasses.replace(state, answers=state.answers.resized(room))
        opening = concrete and self.asking.schedule[0] == 1 and int(asked) == 0
        return self.ask_round(checks.key(key), state, pairs, opening)

    def ask_round(
        self, key: PRNGKeyArray, state: State, pairs: int, opening: bool
    ) -> tuple[State, Queries]:
        """`ask` with no checks. An `opening` round follows no question, and so compiles no fit."""
        return _ask(key, self.world, state, self.asking, pairs, opening)

    def tell(self, state: State, queries: Queries, labels: Float[ArrayLike, "N"]) -> State:
        """Record answers to any questions that were asked, in any order.

        A label is 1 if the second side is better, 0 if the first, 0.5 for a tie and NaN for no
        answer. It replaces the question's earlier one. Rows that repeat a question all count, as
        several labellers' answers do.
        """
        if not isinstance(queries, Queries) or queries.ids is None:
            raise ValueError("queries must be a result of ask, or some rows of one")
        differences, answers = (
            checks.floats("differences", queries.differences),
            _checked(state).answers,
        )
        labels = arguments.labels(labels, np.shape(queries.ids))
        ids = jnp.ravel(queries.ids)
        rows = ids, differences.reshape(len(ids), *answers.differences.shape[1:])
        if not checks.is_traced((answers, rows)) and not answers.knows(*rows):
            raise ValueError(
                "these queries were not asked in this state: pass the state that ask returned with "
                "them, or a later one"
            )
        return dataclasses.replace(state, answers=answers.with_labels(*rows, labels.ravel()))

    def result(self, key: PRNGKeyArray, state: State) -> Outcome:
        """Fit the answers and plan. Where the model is an approximation, try the plan for real."""
        return conclude(checks.key(key), self.world, _checked(state), self.config.stage(Fitting))

    def explore(self, key: PRNGKeyArray, state: State, episodes: int) -> State:
        """Explore for more episodes, between rounds."""
        count = checks.count("episodes", episodes, most=MAX_EPISODES)
        dynamics = explore_further(checks.key(key), self.world, _checked(state).dynamics, count)
        return dataclasses.replace(state, dynamics=dynamics)

    def posterior(self, state: State) -> Posterior:
        """The belief about the reward, given the answers so far."""
        return belief(_checked(state))


def _checked(state: State) -> State:
    if not isinstance(state, State):
        raise ValueError(f"state must be a result of init, ask or tell, not {type(state).__name__}")
    return state


def explore_stage(key: PRNGKeyArray, world: World, settings: Exploring) -> Dynamics:
    return learn_dynamics(jax.random.fold_in(key, 0), world, settings)


def round_keys(key: PRNGKeyArray, number: ArrayLike) -> Key[Array, "3"]:
    """A round's keys for choosing, for running episodes, and for a simulated teacher."""
    return jax.random.split(jax.random.fold_in(jax.random.split(key)[1], number), 3)


def has_trials(world: World, settings: Any) -> bool:
    """A table that can be traced is checked on the questions' episodes, which cost nothing more."""
    return (world.continuous or not world.traced) and not settings.known_dynamics


@stage()
def _start(key: PRNGKeyArray, world: World, dynamics: Dynamics, settings: Asking) -> State:
    (rounds, size), method, model = settings.schedule, settings.chooser, dynamics.model
    shape = theta_shape(model, settings.per_step)
    checks.count("the number of weights", math.prod(shape), most=MAX_WEIGHTS)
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
def _ask(
    key: PRNGKeyArray, world: World, state: State, settings: Asking, pairs: int, opening: bool
) -> tuple[State, Queries]:
    keys, method, dynamics = round_keys(key, state.rounds), settings.chooser, state.dynamics
    if not opening:
        state = dataclasses.replace(state, posterior=belief(state))
    knowledge = _knowledge(world, state, settings, opening)
    choice = _choose(keys[0], knowledge, pairs, settings, dynamics)
    if method.fixed_pool:
        choice = choice._replace(policies=OptimalFor(jnp.zeros((0, *knowledge.shape))))
    rounds, for_episodes = settings.schedule[0], keys[1]
    if rounds == 1:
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


def belief(state: State) -> Posterior:
    answers, earlier, model = jax.lax.stop_gradient((state.answers, state.posterior, state.model))
    data = answers.differences, answers.labels
    return posterior(*data, weights=answers.counts, scale=model.feature_scale(), start=earlier)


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


@stage()
def conclude(key: PRNGKeyArray, world: World, state: State, settings: Fitting) -> Outcome:
    answers, dynamics, feedback = state.answers, state.dynamics, settings.feedback
    settings = with_constants(settings, dynamics)
    data = answers.differences, answers.labels, answers.counts
    fit = feedback.fit(*data, dynamics.model, ridge=settings.ridge, radius=settings.radius)
    fit = dataclasses.replace(
        fit,
        theta=jnp.where(answers.sound, fit.theta, jnp.nan),
        converged=fit.converged & answers.sound,
    )

    def plan(model: Model) -> Policy:
        if settings.policy_class == "all":
            return feedback.policy(model, fit.theta, jnp.asarray(settings.temperature))
        radius, bonus = settings.policy_radius, settings.planning_bonus
        return plan_log_linear(model, fit.theta, radius=radius, bonus=bonus)

    trial = None
    if has_trials(world, settings):
        constant = jax.lax.stop_gradient
        theta, fixed = constant(fit.theta), constant(world) if world.traced else world
        last = tried(key, fixed, constant(dynamics), theta, lambda model: constant(plan(model)))
        dynamics, policy, trial = last.dynamics, last.policy, last.trial
        error, suspect = trial.shortfall, trial.falls_short()
    else:
        policy, (error, suspect) = plan(dynamics.model), model_error(dynamics.model, state.forecast)
    return Outcome(policy, fit.theta, fit, dynamics, trial, error, suspect)
