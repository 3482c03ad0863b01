"""Planning and evaluation on a model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from regime_jax._core import checks
from regime_jax._core.linalg import safe_divide
from regime_jax._core.tracing import kernel, public
from regime_jax.interfaces import Model, Policy, World
from regime_jax.mdp.dynamics import at, average
from regime_jax.mdp.finite import MDP, checked_model, finite_form
from regime_jax.mdp.passes import advantages, forward_pass
from regime_jax.mdp.policies import checked_policy, uniform_policy


@public
def plan(
    model: Model | World, theta: Float[ArrayLike, "*H d"], *, temperature: ArrayLike = 0
) -> Policy:
    """The policy that maximises the expected return under the reward φ·θ.

    Above temperature 0 it is the entropy-regularised policy of section E.8, which is
    differentiable. On a model of continuous states it acts on any state. On a model of logs it
    expects the worst of what they do not show.
    """
    model = checked_model(model)
    theta = checks.theta(theta, model.horizon, model.dimension)
    if isinstance(temperature, int | float) and temperature == 0:
        return model.plan(theta, None)
    return model.plan(theta, checks.scalar("temperature", temperature))


@public
def action_probabilities(mdp: World, policy: Policy) -> Float[Array, "H S A"]:
    """Any policy's table on a finite MDP."""
    model = finite_form(mdp)
    return _action_probabilities(model, checked_policy(model, policy))


@kernel()
def _action_probabilities(mdp: MDP, policy: Any) -> Float[Array, "H S A"]:
    return jnp.swapaxes(policy.table(mdp), 1, 2)


@public
def feature_expectations(model: Model | World, policy: Policy) -> Float[Array, "H d"]:
    """φ(π), the expected features at each step.

    One forward pass gives what the H·d backward passes of Algorithm 5 give without their bonus.
    """
    model = checked_model(model)
    return _features(model, checked_policy(model, policy))


@kernel()
def _features(model: Model, policy: Policy) -> Float[Array, "H d"]:
    return model.policy_features(policy) + (0 if model.offset is None else model.offset)


@public
def value(
    model: Model | World, theta: Float[ArrayLike, "*H d"], policy: Policy
) -> Float[Array, ""]:
    """The policy's expected return under the reward φ·θ."""
    model = checked_model(model)
    theta = checks.theta(theta, model.horizon, model.dimension)
    return _value(model, theta, checked_policy(model, policy))


@kernel()
def _value(model: Model, theta: Array, policy: Policy) -> Float[Array, ""]:
    return jnp.sum(_features(model, policy) * theta)


@public
def gap(model: Model | World, theta: Float[ArrayLike, "*H d"], policy: Policy) -> Float[Array, ""]:
    """(V* − V^π) / (V* − V^uniform): 0 is optimal, and 1 is no better than random actions."""
    model = finite_form(model)
    theta = checks.theta(theta, model.horizon, model.dimension)
    return normalised_gap(*evaluate(model, theta, checked_policy(model, policy))[1][1:])


@kernel()
def evaluate(
    model: MDP, theta: Float[Array, "*H d"], policy: Any
) -> tuple[Float[Array, "3"], Float[Array, "3"]]:
    """The values and the regrets of the optimal policy, of this one, and of random actions.

    A regret is a sum of advantages, which a constant in the reward cannot round.
    """
    table, optimal = advantages(dataclasses.replace(model, unseen=None), theta)

    def measure(step: Array, occupancy: Array) -> tuple[Array, Array]:
        return average(at(model.feature_table, step), occupancy), jnp.sum(occupancy * table[step])

    policies = jnp.stack([optimal, policy.table(model), uniform_policy(model).table(model)])
    features, losses = jax.vmap(lambda policy: forward_pass(model, policy, measure))(policies)
    features += 0 if model.offset is None else model.offset
    return jnp.sum(features * theta, (1, 2)), -losses.sum(1)


def normalised_gap(regret: Array, spread: Array) -> Float[Array, ""]:
    return safe_divide(jnp.maximum(regret, 0), jnp.maximum(spread, 0))
