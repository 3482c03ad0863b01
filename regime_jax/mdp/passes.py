"""The backward pass and the forward pass."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax._core.batching import when
from regime_jax._core.centring import nearest_zero
from regime_jax._core.checks import SUM_TOLERANCE
from regime_jax.mdp.dynamics import (
    ByPair,
    ByState,
    LowRank,
    Values,
    across,
    at,
    average,
    linear_scores,
)
from regime_jax.mdp.policies import choose, restricted

if TYPE_CHECKING:
    from regime_jax.mdp.finite import MDP

T = TypeVar("T")

# Where values differ by this many times what an action changes, a matrix product would round
# that change off. Values are then subtracted pair by pair, which is many times slower.
SPREAD = 100


def backward_pass(
    horizon: int, shape: int | tuple[int, ...], update: Callable[[Array, ByState], tuple[Array, T]]
) -> tuple[ByState, T]:
    """Run `update(step, next_values) -> (values, output)` from the last step to the first."""
    return jax.lax.scan(
        lambda values, step: update(step, values),
        jnp.zeros(shape),
        jnp.arange(horizon),
        reverse=True,
    )


def forward_pass(
    model: "MDP",
    policy: Float[Array, "H A S *B"],
    measure: Callable[[Array, ByPair], T],
) -> T:
    """`measure(step, occupancy)` at every step of a policy."""

    def advance(distribution: Array, inputs: tuple[Array, Array]) -> tuple[Array, T]:
        step, probabilities = inputs
        occupancy = probabilities * distribution
        return model.push(step, occupancy), measure(step, occupancy)

    start = jnp.broadcast_to(across(model.initial, policy[0, 0]), policy.shape[2:])
    return jax.lax.scan(advance, start, (jnp.arange(model.horizon), policy))[1]


def solve(
    model: "MDP", rewards: Float[Array, "T A S *B"], temperature: Float[Array, ""] | None = None
) -> tuple[Float[Array, "*B"], Float[Array, "H A S *B"], Float[Array, "H S *B"]]:
    """The optimal value, the optimal policy, and the values that follow each step."""
    allowed = None if model.allowed is None else across(model.allowed, rewards[0, 0])

    def update(step: Array, later: Array) -> tuple[Array, tuple[Array, Array]]:
        expected = model.backup(step, later)
        if model.unseen is not None:
            expected += across(at(model.unseen, step), later) * (later.min(0) - expected)
        scores = at(rewards, step) + expected
        return choose(scores, temperature, allowed)[0], (scores, later)

    first, (scores, later) = backward_pass(model.horizon, rewards.shape[2:], update)
    # Within the loop XLA would compute the scores again with other rounding, which can leave no
    # action tied with the best.
    policy = jax.vmap(lambda scores: choose(scores, temperature, allowed)[1])(scores)
    return model.initial @ first, policy, later


def advantages(
    model: "MDP", theta: Float[Array, "*H d"], temperature: Float[Array, ""] | None = None
) -> tuple[Float[Array, "H A S"], Float[Array, "H A S"]]:
    """Q* − V*, which is 0 for every tied action, and the optimal policy.

    `solve` is faster for a batch, but loses differences below a millionth of the return. This pass
    works on differences of values, so its accuracy does not fall with the horizon.
    """
    steps, ones = jnp.arange(1 if model.stationary else model.horizon), jnp.ones(model.states)
    # Only a regression as the paper prints it loses mass, and what it loses is worth 0.
    lost = jax.lax.map(lambda step: 1 - model.backup(step, ones), steps)
    lost = jnp.where(jnp.abs(lost).max() > 2 * SUM_TOLERANCE, lost, 0)
    level = jax.lax.stop_gradient(nearest_zero(model.feature_table, (2, 3)))
    rewards = linear_scores(theta, model.feature_table - jnp.where(lost.any(), 0, level))

    def update(later: Values, step: Array) -> tuple[Values, tuple[Array, Array]]:
        own = at(rewards, step) - at(lost, step) * later.coarse
        relative = (later.coarse - model.initial @ later.coarse) + later.fine
        change = model.backup(step, relative) - (1 - at(lost, step)) * relative
        # The scores beside the sizes of the terms that were summed.
        found = jnp.stack([own + change, jnp.abs(change) + jnp.abs(relative)])
        if not isinstance(table := model.dynamics, LowRank):

            def pair_by_pair() -> Float[Array, "2 A S"]:
                change = table.change(step, later)
                return jnp.stack([own + change, jnp.abs(change)])

            stakes = jnp.mean(
                restricted(found[0], model.allowed).max(0) - found[0], where=model.allowed
            )
            found = when(
                jax.lax.stop_gradient(jnp.abs(relative).max() > SPREAD * stakes),
                pair_by_pair,
                found,
            )
        if model.unseen is not None:
            fall = at(model.unseen, step) * (own + relative.min() - relative - found[0])
            found += jnp.stack([fall, jnp.abs(fall)])
        size = (jnp.abs(own) + found[1] + jnp.abs(later.coarse) / (model.horizon - step)) / 2
        gains, policy = choose(found[0], temperature, model.allowed, size)
        shortfalls = found[0] - restricted(found[0], model.allowed).max(0)
        return later.plus(gains), (jnp.where(policy > 0, 0, shortfalls), policy)

    start = Values(0 * ones, 0 * ones)
    return jax.lax.scan(update, start, jnp.arange(model.horizon), reverse=True)[1]


def expected_features(model: "MDP", policy: Float[Array, "H A S *B"]) -> Float[Array, "H d *B"]:
    return forward_pass(
        model, policy, lambda step, occupancy: average(at(model.feature_table, step), occupancy)
    )


def table_size(model: "MDP") -> int:
    """The numbers that one plan holds, by which batches of plans are cut."""
    return model.horizon * model.actions * model.states
