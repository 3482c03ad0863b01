"""`run`: the learner, a simulated teacher, and the score. Only this file holds the true reward."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, record
from regime_jax.feedback import actions
from regime_jax.feedback.pairs import runnable_plan
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import Policy, uniform_policy
from regime_jax.mdp.rollouts import rollout
from regime_jax.mdp.simulator import Environment, Simulator, finite_form
from regime_jax.pipeline.config import ACTION_METHOD, Config
from regime_jax.pipeline.diagnostics import Forecast, model_error
from regime_jax.pipeline.learner import Belief, Evidence, gather, learn_dynamics
from regime_jax.pipeline.paper import with_constants
from regime_jax.pipeline.task import Task
from regime_jax.planning.exact import normalised_gap, reference_values, value
from regime_jax.planning.log_linear import plan_log_linear
from regime_jax.reward import Fit, fit_reward

# The episodes over which a simulator with no exact model is scored.
SCORING_EPISODES = 4096


@record
class Result:
    """The outcome of a run.

    Attributes:
        policy: the final policy.
        theta: the learned reward; for "regime-action", the advantage weights ξ.
        gap: (V* − V^π) / (V* − V^uniform). For a simulator with no exact model, the values are
            averages over rollouts, and V* is that of planning the true reward on the learned model.
            It is NaN if the run failed, or if that plan does no better than random actions.
        value: V^π, the policy's true expected return.
        optimal_value: V*.
        labels_used: the questions asked, skipped ones included.
        episodes_used: every episode that the learner ran, for exploration and for comparisons.
        rounds: the labelling rounds.
        converged: the reward fit converged.
        separated: some feature decides every comparison that it appears in.
        rank: the rank of the comparisons.
        model_error: the systematic error of the model's predicted features against the realised
            ones, as a share of their spread. 0 where nothing was predicted.
        model_suspect: that error is large and not noise, so the model is wrong.
        differences: the comparisons that were asked.
        labels: their labels.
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


def run(key: PRNGKeyArray, task: Task, config: Config | None = None) -> Result:
    """Explore, choose comparisons, have the teacher label them, fit a reward, plan, and score.

    A pure function: `jit` it, and `vmap` it over keys, tasks or a config's real-valued settings.
    """
    task, config = prepare(task, Config() if config is None else config)
    return _run_budgets(checks.key(key), task, config, (config.labels,))[0]


def run_budgets(
    key: PRNGKeyArray, task: Task, config: Config, budgets: Sequence[int]
) -> list[Result]:
    """`run` at each label budget, sharing one exploration and, if it is nested, one design."""
    sizes = tuple(config.replace(labels=labels).labels for labels in budgets)
    checks.count("the number of budgets", len(sizes))
    return _run_budgets(checks.key(key), *prepare(task, config), sizes)


def prepare(task: Task, config: Config) -> tuple[Task, Config]:
    """Check both, and settle the shape of the reward to be learned."""
    if not isinstance(task, Task) or not isinstance(task.mdp, Environment):
        raise ValueError(f"task must be a Task(mdp, theta), not {type(task).__name__}")
    if not isinstance(config, Config):
        raise ValueError(f"config must be a Config, not {type(config).__name__}")
    theta = checks.theta(task.theta, task.mdp.horizon, task.mdp.dimension)
    if isinstance(task.mdp, Simulator):
        if config.method == ACTION_METHOD:
            raise ValueError(f"{ACTION_METHOD} needs a finite MDP, not a simulator")
        if config.known_dynamics and (task.mdp.exact is None or not task.mdp.exact.linear):
            raise ValueError("on a simulator, known_dynamics needs an exact model that is linear")
    per_step = theta.ndim == 2 if config.per_step is None else config.per_step
    return dataclasses.replace(task, theta=theta), config.checked().replace(per_step=per_step)


@kernel("budgets")
def _run_budgets(
    key: PRNGKeyArray, task: Task, config: Config, budgets: tuple[int, ...]
) -> list[Result]:
    belief = explore_stage(key, task.mdp, config)
    configs = [config.replace(labels=labels) for labels in budgets]
    if config.nested:
        most = label_stage(key, task, belief, config.replace(labels=max(budgets)))
        gathered = [most.prefix(labels) for labels in budgets]
    else:
        gathered = [label_stage(key, task, belief, each) for each in configs]
    return [finish_stage(key, task, *pair) for pair in zip(gathered, configs, strict=True)]


@kernel()
def explore_stage(key: PRNGKeyArray, environment: Environment, config: Config) -> Belief:
    return learn_dynamics(jax.random.fold_in(key, 0), environment, config)


@kernel()
def label_stage(key: PRNGKeyArray, task: Task, belief: Belief, config: Config) -> Evidence:
    key, config = jax.random.fold_in(key, 1), with_constants(config, belief.model)
    if config.method != ACTION_METHOD:
        ask = functools.partial(config.teacher, theta=task.theta)
        return gather(key, task.mdp, belief, ask, config)
    keys, model = jax.random.split(key, 3), belief.model
    design = actions.select_action_pairs(
        keys[0], model, pairs=config.labels, ridge=config.design_ridge
    )
    assert isinstance(task.mdp, MDP)
    queries = actions.collect_actions(keys[1], task.mdp, design)
    labels = actions.advantage_teacher(
        keys[2], queries, task.mdp, task.theta, teacher=config.teacher
    )
    checked = slice(0 if config.known_dynamics else None)
    forecast = Forecast(design.differences[checked], queries.differences[checked])
    return Evidence(model, queries.differences, labels, forecast, config.labels)


@kernel()
def finish_stage(key: PRNGKeyArray, task: Task, evidence: Evidence, config: Config) -> Result:
    model = evidence.model
    fit, policy = _fit_and_plan(task.mdp, evidence, with_constants(config, model))
    best, uniform, achieved = _score(jax.random.fold_in(key, 2), task, model, policy)
    error, suspect = model_error(model, evidence.forecast)
    # NaN weights still pick actions, so the values alone would hide a failure.
    sound = jnp.isfinite(best) & _finite((fit.theta, policy))
    gap = jnp.where(sound, normalised_gap(best, uniform, achieved), jnp.nan)
    return Result(
        policy=policy,
        theta=fit.theta,
        gap=gap,
        value=achieved,
        optimal_value=best,
        labels_used=jnp.asarray(config.labels),
        episodes_used=jnp.asarray(
            evidence.rollouts + (0 if config.known_dynamics else config.episodes)
        ),
        rounds=jnp.asarray(config.schedule[0]),
        converged=fit.converged.all(),
        separated=fit.separated.any(),
        rank=fit.rank.sum(),
        model_error=error,
        model_suspect=suspect | ~(jnp.isfinite(best) & _finite(model.dynamics)),
        differences=evidence.differences,
        labels=evidence.labels,
    )


def _finite(tree: object) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _fit_and_plan(
    environment: Environment, evidence: Evidence, config: Config
) -> tuple[Fit, Policy]:
    model, temperature = evidence.model, jnp.asarray(config.temperature)
    data = evidence.differences, evidence.labels
    if config.method == ACTION_METHOD:
        fit = actions.fit_advantages(*data, model, ridge=config.ridge, radius=config.radius)
        return fit, actions.advantage_policy(model, fit.theta, temperature)
    fit = fit_reward(*data, scale=model.feature_scale(), ridge=config.ridge, radius=config.radius)
    if config.policy_class == "all":
        return fit, runnable_plan(environment, model, fit.theta, temperature)
    assert config.policy_radius is not None
    return fit, plan_log_linear(
        model, fit.theta, radius=config.policy_radius, bonus=config.planning_bonus
    )


def _score(key: PRNGKeyArray, task: Task, model: MDP, policy: Policy) -> tuple[Array, Array, Array]:
    """V*, V^uniform and V^π."""
    if not isinstance(task.mdp, Simulator) or task.mdp.exact is not None:
        truth = finite_form(task.mdp)
        return *reference_values(truth, task.theta), value(truth, task.theta, policy)

    def average(policy: Policy) -> Array:
        features = rollout(key, task.mdp, policy, episodes=SCORING_EPISODES).features
        return jnp.sum(features.mean(0) * task.theta)

    informed, achieved = average(runnable_plan(task.mdp, model, task.theta)), average(policy)
    best, uniform = jnp.maximum(informed, achieved), average(uniform_policy(task.mdp))
    # A model on which the true reward does no better than chance says nothing about V*.
    return jnp.where(best > uniform, best, jnp.nan), uniform, achieved
