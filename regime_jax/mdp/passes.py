"""The backward pass and the forward pass."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax.mdp.dynamics import at, average
from regime_jax.mdp.policies import choose

if TYPE_CHECKING:
    from regime_jax.mdp.finite import MDP

T = TypeVar("T")


def backward_pass(
    horizon: int, states: int, update: Callable[[Array, Float[Array, "S"]], tuple[Array, T]]
) -> tuple[Float[Array, "S"], T]:
    """Run `update(step, next_values) -> (values, output)` from the last step to the first."""
    return jax.lax.scan(
        lambda values, step: update(step, values),
        jnp.zeros(states),
        jnp.arange(horizon),
        reverse=True,
    )


def forward_pass(
    model: "MDP",
    policy: Float[Array, "H A S"],
    measure: Callable[[Array, Float[Array, "A S"]], T],
) -> T:
    """`measure(step, occupancy)` at every step of a policy."""

    def advance(distribution: Array, inputs: tuple[Array, Array]) -> tuple[Array, T]:
        step, probabilities = inputs
        occupancy = probabilities * distribution
        return model.push(step, occupancy), measure(step, occupancy)

    return jax.lax.scan(advance, model.initial, (jnp.arange(model.horizon), policy))[1]


def solve(
    model: "MDP", rewards: Float[Array, "T A S"], temperature: Float[Array, ""] | None = None
) -> tuple[Float[Array, ""], Float[Array, "H A S"], Float[Array, "H S"]]:
    """The optimal value, the optimal policy, and the values that follow each step."""

    def update(step: Array, later: Array) -> tuple[Array, tuple[Array, Array]]:
        scores = at(rewards, step) + model.backup(step, later)
        values, policy = choose(scores, temperature, model.allowed)
        return values, (policy, later)

    first, (policy, later) = backward_pass(model.horizon, model.states, update)
    return model.initial @ first, policy, later


def expected_features(model: "MDP", policy: Float[Array, "H A S"]) -> Float[Array, "H d"]:
    return forward_pass(
        model, policy, lambda step, occupancy: average(at(model.feature_table, step), occupancy)
    )


def table_size(model: "MDP") -> int:
    """The numbers that one plan holds, by which batches of plans are cut."""
    return model.horizon * model.actions * model.states
