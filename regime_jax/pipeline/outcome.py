"""The learner's last stage: fit the answers, plan, and check the plan."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from regime_jax._core.tracing import record
from regime_jax.interfaces import Model, Policy, World
from regime_jax.mdp.rollouts import stage
from regime_jax.pipeline.config import Fitting
from regime_jax.pipeline.diagnostics import model_error
from regime_jax.pipeline.dynamics import Dynamics
from regime_jax.pipeline.paper import with_constants
from regime_jax.pipeline.state import State
from regime_jax.pipeline.trials import Trial, has_trials, tried
from regime_jax.planning.log_linear import plan_log_linear
from regime_jax.reward import Fit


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
