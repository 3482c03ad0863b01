"""`run`: a learner, a simulated teacher, and the score. Only this file holds the true reward."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.progress import report
from regime_jax._core.tracing import is_plain, kernel, public, record, static
from regime_jax.feedback.actions import NONLINEAR, nonlinearity
from regime_jax.feedback.teachers import Teacher
from regime_jax.interfaces import Policy, Teach, World
from regime_jax.mdp.finite import finite_form
from regime_jax.pipeline.config import Asking, Config, Exploring, Fitting
from regime_jax.pipeline.dynamics import Dynamics
from regime_jax.pipeline.learner import Learner, explore_stage
from regime_jax.pipeline.outcome import Outcome, conclude
from regime_jax.pipeline.reward_map import RewardMap, is_generic, reward_map
from regime_jax.pipeline.rounds import round_keys
from regime_jax.pipeline.state import State
from regime_jax.pipeline.task import Task
from regime_jax.pipeline.trials import Estimate, score
from regime_jax.planning.coverage import Coverage
from regime_jax.planning.exact import evaluate, normalised_gap, value
from regime_jax.reward.embedding import Network
from regime_jax.worlds.rewards import RewardLog, checked_reward


@record
class Result:
    """The outcome of a run.

    Attributes:
        policy: the final policy.
        theta: the learned reward; for "regime-action", the advantage weights ξ. With a network,
            the weights of its features.
        gap: (V* − V^π) / (V* − V^uniform). It is NaN if V* is not known, if the policy clearly
            beats a V* that was supplied, or if the run failed.
        value: V^π, the policy's true expected return: exact where there is a table, and otherwise
            a mean over fresh episodes. It is NaN if the run failed, or had only logs.
        optimal_value: V*, or NaN.
        labels_used: the questions asked, skipped ones included.
        episodes_used: every episode that the learner ran, for exploration and for comparisons.
        rounds: the labelling rounds.
        converged: the reward fit converged.
        separated: some combination of features decides every comparison that it bears on.
        rank: the rank of the comparisons.
        model_error: where the model is an approximation, the share of its promised gain that the
            policy did not deliver. On a table, the systematic error of its predicted features.
            For action comparisons, also the share of the advantages that is not linear in them.
            On logs, the share of the policy's steps that they do not cover.
        model_suspect: that error is large and not noise, so the model is wrong. Under policy
            search, the policy does not clearly beat random actions under the learned reward.
        differences: the comparisons that were asked.
        labels: their labels.
        value_error: the standard error of `value`.
        random_value: V^uniform, found as `value` is.
        steps_used: the steps of `episodes_used`.
        reward_map: the learned reward over the observations, if its features are generic.
        rewarded: `theta` is a reward, and not advantages.
        network: a neural reward, as a function of steps.
        coverage: what logs leave uncovered.
    """

    policy: Policy
    theta: Float[Array, "*H d"]
    gap: Float[Array, ""]
    value: Float[Array, ""]
    optimal_value: Float[Array, ""]
    labels_used: Int[Array, ""]
    episodes_used: Int[Array, ""]
    rounds: Int[Array, ""]
    converged: Bool[Array, ""]
    separated: Bool[Array, ""]
    rank: Int[Array, ""]
    model_error: Float[Array, ""]
    model_suspect: Bool[Array, ""]
    differences: Float[Array, "N *H d"]
    labels: Float[Array, "N"]
    value_error: Float[Array, ""] | None = None
    random_value: Float[Array, ""] | None = None
    steps_used: Int[Array, ""] | None = None
    reward_map: RewardMap | None = None
    rewarded: bool = static(default=True)
    network: Network | None = None
    coverage: Coverage | None = None

    def numbers(self) -> dict[str, Array]:
        """The fields that are single numbers."""
        return {name: x for name, x in vars(self).items() if getattr(x, "ndim", None) == 0}


@public
def run(key: PRNGKeyArray, task: Task, config: Config | None = None) -> Result:
    """Explore, choose comparisons, have the teacher label them, fit a reward, plan, and score.

    A pure function. Unless the task is a Python environment, `jit` it, and `vmap` it over keys,
    tasks or a config's real-valued settings.
    """
    task, config = prepare(task, Config() if config is None else config)
    return _dispatch(checks.key(key), task, config, (config.labels,))[0]


@public
def run_budgets(
    key: PRNGKeyArray, task: Task, config: Config, budgets: Sequence[int]
) -> list[Result]:
    """`run` at each label budget, sharing one exploration and, if it is nested, one design."""
    task, config = prepare(task, config)
    sizes = tuple(config.replace(labels=labels).labels for labels in budgets)
    checks.count("the number of budgets", len(sizes))
    return _dispatch(checks.key(key), task, config, sizes)


def prepare(task: Task, config: Config) -> tuple[Task, Config]:
    """Check both, and settle what the config leaves to the task."""
    task = checked_task(task)
    return task, settled_for(task, config)


def settled_for(task: Task, config: Config) -> Config:
    """The config with what it leaves to the task filled in. It reads only the task's shapes."""
    if not isinstance(config, Config):
        raise ValueError(f"config must be a Config, not {type(config).__name__}")
    if config.per_step is None:
        config = config.replace(per_step=not callable(task.theta) and task.theta.ndim == 2)
    return config.settled(task.mdp)


def checked_task(task: Task) -> Task:
    if not isinstance(task, Task) or not isinstance(task.mdp, World):
        raise ValueError(f"task must be a Task(mdp, theta), not {type(task).__name__}")
    world, theta = task.mdp, checked_reward(task.theta, task.mdp.horizon, task.mdp.dimension)
    if isinstance(theta, RewardLog):
        # A log for this run alone, so that many runs of one task do not fill the memory.
        world, theta = RewardLog.beside(world)  # type: ignore[arg-type]
    best = task.optimal_value
    if best is not None:
        checks.shape(
            "optimal_value", best := checks.finite("optimal_value", best), {"a number": ()}
        )
    real = task.environment and checked_task(task.environment)
    return dataclasses.replace(task, mdp=world, theta=theta, optimal_value=best, environment=real)


def is_compiled(task: Task, config: Config) -> bool:
    """Whether JAX can trace a run, if it can trace its teacher."""
    return task.mdp.traced and config.stage(Asking).traced


def _dispatch(
    key: PRNGKeyArray, task: Task, config: Config, budgets: tuple[int, ...]
) -> list[Result]:
    """Compile the run, unless its environment or the user's teacher needs real values."""
    plain = is_plain(key, task, config)
    whole = is_compiled(task, config) and (isinstance(config.teacher, Teacher) or not plain)
    # Two programs, since the compiler's peak memory follows the size of the largest.
    label, finish = _COMPILED if whole else (_labelled_states, finish_stage)
    states = label(key, task, config, budgets, whole)
    return [finish(key, task, state, config.stage(Fitting)) for state in states]


def _labelled_states(
    key: PRNGKeyArray, task: Task, config: Config, budgets: tuple[int, ...], traced: bool
) -> list[State]:
    dynamics = explore_stage(key, task.mdp, config.stage(Exploring))

    def labelled(labels: int) -> State:
        asking = config.replace(labels=labels).stage(Asking)
        return label_stage(key, task, dynamics, asking, config.teacher, traced)

    if config.stage(Asking).nested:
        return list(map(labelled(max(budgets)).prefix, budgets))
    return list(map(labelled, budgets))


def label_stage(
    key: PRNGKeyArray, task: Task, dynamics: Dynamics, asking: Asking, teacher: Teach, traced: bool
) -> State:
    """Drive a learner through its rounds, with the teacher's answers."""
    learner = Learner(task.mdp, Config.of(asking))
    state, (rounds, size) = learner.start(key, dynamics), asking.schedule
    key = jax.random.fold_in(key, 1)

    def one_round(state: State, pairs: int) -> State:
        for_teacher = round_keys(key, state.rounds)[2]
        state, queries = learner.ask_round(key, state, pairs, opening=rounds == 1)
        labels = asking.feedback.simulate(teacher, for_teacher, queries, task.mdp, task.theta)
        return learner.tell(state, queries, labels)

    if traced and rounds > 1:
        state = jax.lax.scan(lambda state, _: (one_round(state, size), None), state, length=rounds)[
            0
        ]
    else:
        for done in range(0, asking.labels, size):
            report(task.mdp, "Asking the simulated teacher", done, asking.labels, "labels")
            # A round's questions are whole where that keeps them those of a compiled run.
            state = one_round(state, size if task.mdp.traced else min(size, asking.labels - done))
    return dataclasses.replace(state, answers=state.answers.resized(asking.labels))


def finish_stage(key: PRNGKeyArray, task: Task, state: State, fitting: Fitting) -> Result:
    """Fit, plan, and score the policy under the true reward."""
    outcome = conclude(jax.random.fold_in(key, 3), task.mdp, state, fitting)
    world, theta = task.mdp, task.theta
    real = (
        task
        if task.environment is None
        else dataclasses.replace(task.environment, optimal_value=task.optimal_value)
    )
    scores = _scored(jax.random.fold_in(key, 2), real, outcome.policy)
    result = _result(outcome, state, *scores, scored=real.mdp.live)
    if not fitting.feedback.rewarded:
        missed = nonlinearity(*jax.lax.stop_gradient((finite_form(world), theta)))
        result = dataclasses.replace(
            result,
            model_error=jnp.maximum(result.model_error, missed),
            model_suspect=result.model_suspect | (missed > NONLINEAR),
        )
    learned = outcome.dynamics.model, outcome.theta, outcome.network
    picture = reward_map(*learned) if is_generic(world) else None
    return dataclasses.replace(result, reward_map=picture, rewarded=fitting.feedback.rewarded)


_COMPILED = kernel("budgets", "traced")(_labelled_states), kernel()(finish_stage)


def _scored(key: PRNGKeyArray, task: Task, policy: Policy) -> tuple[Any, Any, Estimate, Estimate]:
    """V* and the gap, which may be NaN, and the returns of random actions and of the policy."""
    if not task.mdp.live:
        return np.nan, np.nan, *[Estimate(jnp.full((), np.nan), jnp.full((), np.nan))] * 2  # type: ignore[return-value]
    truth = None if callable(task.theta) else task.mdp.exact
    best: Any
    gap: Any
    if truth is not None and hasattr(policy, "table"):
        values, regrets = evaluate(truth, task.theta, policy)
        best, gap = values[0], normalised_gap(*regrets[1:])
        achieved, uniform = (Estimate(mean, jnp.zeros((), float)) for mean in values[1:])
    else:
        uniform, achieved = score(key, task.mdp, task.theta, policy)
        best = np.nan if truth is None else value(truth, task.theta, truth.plan(task.theta))
        gap = np.nan if truth is None else normalised_gap(best - achieved.mean, best - uniform.mean)
    if task.optimal_value is not None:
        best = jnp.asarray(task.optimal_value)
        # A supplied optimum that real episodes clearly beat is not the optimum.
        least = achieved.mean - 4 * achieved.error - (best - uniform.mean) / 10
        gap = normalised_gap(best - achieved.mean, best - uniform.mean)
        gap = jnp.where(jnp.maximum(uniform.mean, least) > best, jnp.nan, gap)
    return best, gap, uniform, achieved


@kernel("scored")
def _result(
    outcome: Outcome,
    state: State,
    best: Any,
    gap: Any,
    uniform: Estimate,
    achieved: Estimate,
    scored: bool,
) -> Result:
    model: Any = outcome.dynamics.model
    tables = [getattr(model, name, None) for name in ("probabilities", "dynamics", "observations")]
    sound_model = _finite((tables, uniform.mean if scored else 0))
    # NaN weights still pick actions, so the values alone would hide a failure.
    sound = _finite((outcome.theta, outcome.policy, uniform, achieved))
    return Result(
        policy=outcome.policy,
        theta=outcome.theta,
        gap=jnp.where(sound, gap, jnp.nan).astype(float),
        value=jnp.where(sound, achieved.mean, jnp.nan),
        optimal_value=jnp.asarray(best, float),
        labels_used=state.answers.asked,
        episodes_used=outcome.dynamics.episodes,
        rounds=state.rounds,
        converged=outcome.fit.converged.all(),
        separated=jnp.asarray(outcome.fit.separable).any(),
        rank=outcome.fit.rank.sum(),
        model_error=outcome.model_error,
        model_suspect=outcome.model_suspect | ~sound_model,
        differences=state.answers.differences,
        labels=state.answers.labels,
        value_error=achieved.error,
        random_value=uniform.mean,
        steps_used=outcome.dynamics.steps,
        network=outcome.network,
        coverage=outcome.coverage,
    )


def _finite(tree: object) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
