"""Planning and evaluation on a model."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from regime_jax._core import checks
from regime_jax._core.linalg import safe_divide
from regime_jax._core.tracing import kernel
from regime_jax.interfaces import Model, Policy, World
from regime_jax.mdp.dynamics import linear_scores
from regime_jax.mdp.finite import MDP, checked_model, finite_form
from regime_jax.mdp.passes import expected_features, solve
from regime_jax.mdp.policies import checked_policy, uniform_policy


def plan(
    model: Model | World, theta: Float[ArrayLike, "*H d"], *, temperature: ArrayLike = 0
) -> Policy:
    """The policy that maximises the expected return under the reward φ·θ.

    Above temperature 0 it is the entropy-regularised policy of section E.8, which is
    differentiable. On a model of continuous states it acts on any state.
    """
    model = checked_model(model)
    theta = checks.theta(theta, model.horizon, model.dimension)
    if isinstance(temperature, int | float) and temperature == 0:
        return model.plan(theta, None)
    return model.plan(theta, checks.scalar("temperature", temperature))


def action_probabilities(mdp: World, policy: Policy) -> Float[Array, "H S A"]:
    """Any policy's table on a finite MDP."""
    model = finite_form(mdp)
    return _action_probabilities(model, checked_policy(model, policy))


@kernel()
def _action_probabilities(mdp: MDP, policy: Any) -> Float[Array, "H S A"]:
    return jnp.swapaxes(policy.table(mdp), 1, 2)


def feature_expectations(model: Model | World, policy: Policy) -> Float[Array, "H d"]:
    """φ(π), the expected features at each step.

    One forward pass gives what the H·d backward passes of Algorithm 5 give without their bonus.
    """
    model = checked_model(model)
    return model.policy_features(checked_policy(model, policy))


def value(
    model: Model | World, theta: Float[ArrayLike, "*H d"], policy: Policy
) -> Float[Array, ""]:
    """The policy's expected return under the reward φ·θ."""
    model = checked_model(model)
    theta = checks.theta(theta, model.horizon, model.dimension)
    return _value(model, theta, checked_policy(model, policy))


@kernel()
def _value(model: Model, theta: Array, policy: Policy) -> Float[Array, ""]:
    return jnp.sum(model.policy_features(policy) * theta)


def gap(model: Model | World, theta: Float[ArrayLike, "*H d"], policy: Policy) -> Float[Array, ""]:
    """(V* − V^π) / (V* − V^uniform): 0 is optimal, and 1 is no better than random actions."""
    model = finite_form(model)
    theta = checks.theta(theta, model.horizon, model.dimension)
    return normalised_gap(*reference_values(model, theta), value(model, theta, policy))


@kernel()
def reference_values(model: MDP, theta: Float[Array, "*H d"]) -> tuple[Array, Array]:
    """V* and V^uniform, by the same pass as any other policy's value, so that roundings cancel."""
    table = solve(model, linear_scores(theta, model.feature_table))[1]
    best = jnp.sum(expected_features(model, table) * theta)
    return best, _value(model, theta, uniform_policy(model))


def normalised_gap(best: Array, uniform: Array, achieved: Array) -> Float[Array, ""]:
    # Where every policy is worth the same, the ratio of two rounding errors would be noise.
    rounding = 16 * jnp.finfo(best.dtype).eps * jnp.maximum(jnp.abs(best), jnp.abs(uniform))
    spread = jnp.where(best - uniform <= rounding, 0, best - uniform)
    return safe_divide(jnp.maximum(best - achieved, 0), spread)
