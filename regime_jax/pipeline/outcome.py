"""The learner's last stage: fit the answers, plan, and check the plan."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from regime_jax._core.tracing import record
from regime_jax.exploration.models import MAX_SHARP
from regime_jax.exploration.search import Search
from regime_jax.interfaces import Model, Policy, World
from regime_jax.mdp.rollouts import constant, stage
from regime_jax.pipeline.config import Fitting
from regime_jax.pipeline.diagnostics import model_error
from regime_jax.pipeline.dynamics import Dynamics
from regime_jax.pipeline.paper import with_constants
from regime_jax.pipeline.searching import search_last
from regime_jax.pipeline.state import State, belief, trained
from regime_jax.pipeline.trials import SUSPECT, Trial, has_trials, tried
from regime_jax.planning.coverage import Coverage, coverage_of
from regime_jax.planning.log_linear import plan_log_linear
from regime_jax.reward import Fit
from regime_jax.reward.embedding import Embedded, Network, embedded


@record
class Outcome:
    """What the answers so far lead to.

    Attributes:
        theta: the learned reward; for action comparisons, the advantage weights. With a network,
            the weights of its features.
        dynamics: what is known of the world, after any trials.
        trial: the policy's promised and real return, where the model is an approximation.
        model_error: with a trial, the share of the promised gain that was not delivered. Without,
            the systematic error of the model's predicted features, as a share of their spread.
            On logs, the share of the policy's steps that they do not cover.
        model_suspect: that error is large, and is not noise. Under policy search, which has no
            model, the policy does not clearly beat random actions.
        network: a neural reward, as a function of steps.
        coverage: what logs leave uncovered.
        search_gain: what the last policy search added to the return. More steps may add more.
    """

    policy: Policy
    theta: Float[Array, "*H d"]
    fit: Fit
    dynamics: Dynamics
    trial: Trial | None
    model_error: Float[Array, ""]
    model_suspect: Bool[Array, ""]
    network: Network | None = None
    coverage: Coverage | None = None
    search_gain: Float[Array, ""] | None = None


@stage()
def conclude(key: PRNGKeyArray, world: World, state: State, settings: Fitting) -> Outcome:
    """Fit the answers, and find and check a policy in the way that the planner allows."""
    state = trained(state, world, settings.reward)
    dynamics, settings = state.dynamics, with_constants(settings, state.dynamics)
    fit = _fit(state, settings)
    # From here on a network is one feature, the reward itself.
    network = state.network and state.network.along(fit.theta[None])
    theta = fit.theta if network is None else jnp.ones(1)

    def plan(model: Model) -> Policy:
        if settings.policy_class == "all":
            return settings.feedback.policy(model, theta, jnp.asarray(settings.temperature))
        radius, bonus = settings.policy_radius, settings.planning_bonus
        return plan_log_linear(model, theta, radius=radius, bonus=bonus)

    fixed = jax.lax.stop_gradient
    known, trial, covered, gain = fixed((dynamics, network, theta)), None, None, None
    if has_trials(world, settings) and isinstance(dynamics.planner, Search):
        dynamics, policy, trial, gain = search_last(key, constant(world), *known, settings.planner)
        error, lead = jnp.zeros(()), trial.delivered.mean - trial.baseline
        suspect = ~(lead > 2 * trial.delivered.error)
    elif has_trials(world, settings):
        last = tried(key, constant(world), *known, lambda model: fixed(plan(model)))
        dynamics, policy, trial = last.dynamics, last.policy, last.trial
        error, suspect = trial.shortfall, trial.falls_short()
    else:
        policy = plan(embedded(network, dynamics.model))
        error, suspect = model_error(state.model, state.forecast)
    if not world.live:
        covered = coverage_of(dynamics.model, policy)
        # With no trial, nothing would show that landmarks had blurred many dimensions.
        blurred = world.continuous and dynamics.model.observation_size > MAX_SHARP  # type: ignore[attr-defined]
        error, suspect = covered.uncovered, (covered.uncovered > SUSPECT) | blurred
    return Outcome(policy, fit.theta, fit, dynamics, trial, error, suspect, network, covered, gain)


def _fit(state: State, settings: Fitting) -> Fit:
    answers, network = state.answers, state.network
    model = state.dynamics.model if network is None else Embedded(None, network)
    data = answers.rows, answers.labels, answers.counts
    fit = settings.feedback.fit(*data, model, ridge=settings.ridge, radius=settings.radius)
    theta = fit.theta
    if network is not None and network.ensemble:
        theta = belief(state).theta * answers.counts.any()
    theta = jnp.where(answers.sound, theta, jnp.nan)
    return dataclasses.replace(fit, theta=theta, converged=fit.converged & answers.sound)
