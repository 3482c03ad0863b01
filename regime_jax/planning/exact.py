"""Planning and evaluation on a model."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from regime_jax._core import checks
from regime_jax._core.linalg import safe_divide
from regime_jax._core.tracing import kernel
from regime_jax.mdp.dynamics import LowRank
from regime_jax.mdp.finite import MDP, linear_scores
from regime_jax.mdp.policies import (
    LinearPolicy,
    Policy,
    TabularPolicy,
    checked_policy,
    policy_table,
    uniform_policy,
)
from regime_jax.mdp.simulator import Environment, finite_form
from regime_jax.planning.passes import expected_features, solve


def plan(
    model: Environment, theta: Float[ArrayLike, "*H d"], *, temperature: ArrayLike = 0
) -> Policy:
    """The policy that maximises the expected return under the reward φ·θ.

    Above temperature 0 it is the entropy-regularised policy of section E.8, which is
    differentiable. On a model of continuous states it is a `LinearPolicy`, which acts on any state.
    """
    model = finite_form(model)
    theta = checks.theta(theta, model.horizon, model.dimension)
    if isinstance(temperature, int | float) and temperature == 0:
        return optimal_policy(model, theta, None)
    return optimal_policy(model, theta, checks.scalar("temperature", temperature))


@kernel()
def optimal_policy(
    model: MDP, theta: Float[Array, "*H d"], temperature: Float[Array, ""] | None = None
) -> Policy:
    if model.sampled:
        return linear_plan(model, theta, temperature)
    table = solve(model, linear_scores(theta, model.feature_table), temperature)[1]
    return TabularPolicy(jnp.swapaxes(table, 1, 2))


@kernel()
def linear_plan(
    model: MDP, theta: Float[Array, "*H d"], temperature: Float[Array, ""] | None = None
) -> LinearPolicy:
    """The optimal policy of a linear model, whose Q is linear in the basis."""
    if not isinstance(model.dynamics, LowRank):
        raise ValueError("planning for continuous states needs a linear model of the dynamics")
    later = solve(model, linear_scores(theta, model.feature_table), temperature)[2]
    weights = jax.vmap(model.dynamics.weights)(jnp.arange(model.horizon), later)
    # A simulator's basis begins with its reward features.
    return LinearPolicy(weights.at[:, : model.dimension].add(theta), temperature)


def feature_expectations(model: Environment, policy: Policy) -> Float[Array, "H d"]:
    """φ(π), the expected features at each step.

    One forward pass gives what the H·d backward passes of Algorithm 5 give without their bonus.
    """
    model = finite_form(model)
    return policy_features(model, checked_policy(model, policy))


@kernel()
def policy_features(model: MDP, policy: Policy) -> Float[Array, "H d"]:
    return expected_features(model, policy_table(model, policy))


def value(model: Environment, theta: Float[ArrayLike, "*H d"], policy: Policy) -> Float[Array, ""]:
    """The policy's expected return under the reward φ·θ."""
    model = finite_form(model)
    theta = checks.theta(theta, model.horizon, model.dimension)
    return _value(model, theta, checked_policy(model, policy))


@kernel()
def _value(model: MDP, theta: Array, policy: Policy) -> Float[Array, ""]:
    return jnp.sum(policy_features(model, policy) * theta)


def gap(model: Environment, theta: Float[ArrayLike, "*H d"], policy: Policy) -> Float[Array, ""]:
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
