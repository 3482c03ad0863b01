"""Exploring a finite MDP with one plan for each batch of episodes.

A plan goes stale as the pairs on its path are visited. So a batch is a small share of the episodes
so far, and smaller still while the plan heads for pairs that have hardly been tried.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from regime_jax._core.batching import anywhere, when
from regime_jax._core.linalg import safe_divide
from regime_jax._core.tracing import record
from regime_jax.exploration.optimism import Optimism, Optimist, episode_noise
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import choose, restricted
from regime_jax.mdp.rollouts import Path, path_roller

Statistics = TypeVar("Statistics")

# After k episodes, a batch has between k / SMALLEST and k / LARGEST of them.
SMALLEST, LARGEST = 64, 4
# Within those limits, it is this many times the visits of a typical pair on the plan's path.
REVISITS = 4
# A plan's temperature, as a share of a typical step's bonus. Under a greedy one a whole batch would
# pile onto one pair.
SOFTNESS = 0.4
# A batch runs in blocks of one width: this share of all the episodes, within these limits. The
# width changes only the speed.
BLOCKS, NARROWEST, WIDEST = 64, 4, 256


@record
class Batch:
    """The current plan, as a `Policy`. It serves the episodes numbered below `until`."""

    table: Float[Array, "H A S"]
    until: Int[Array, ""]

    def distribution(self, world: Any, step: Array, state: Any, allowed: Array | None) -> Array:
        return self.table[step, :, state]


def explore_in_batches(
    key: PRNGKeyArray,
    world: MDP,
    numbers: range,
    planner: Statistics,
    plan: Callable[[Statistics], Optimist],
) -> tuple[Statistics, Path]:
    """Run the numbered episodes, and count their transitions. Nothing here carries a gradient.

    The planner has an `optimism`, `starts`, a `batch` and a method `counted(path, ran)`.
    """
    first: Any = jax.lax.stop_gradient(planner)
    world, optimism = jax.lax.stop_gradient(world), first.optimism
    width = 1 if optimism.paper else min(max(numbers.stop // BLOCKS, NARROWEST), WIDEST)
    roll = jax.vmap(path_roller(world), (0, None))
    # The last block reaches beyond the last episode.
    noise = episode_noise(key, world, range(numbers.start, numbers.stop + width))

    def block(state: tuple[Array, Any, Path]) -> tuple[Array, Any, Path]:
        number, planner, log = state
        row, batch = number - numbers.start, planner.batch

        def replanned() -> Batch:
            scores = plan(planner).scores
            values = restricted(scores[0], world.allowed).max(0)
            value = safe_divide(planner.starts @ values, planner.starts.sum())
            if optimism.paper:
                table = jax.vmap(optimism.probabilities, (0, None))(scores, world.allowed)
                return Batch(table, number + 1)
            soft = jax.vmap(choose, (0, None, None))
            table = soft(scores, SOFTNESS * value / world.horizon, world.allowed)[1]
            return Batch(table, number + batch_size(optimism, number, value))

        due = ((number >= batch.until) | (number == 0)) & (number < numbers.stop)
        batch = when(due, replanned, batch)
        draws = jax.tree.map(lambda rows: jax.lax.dynamic_slice_in_dim(rows, row, width), noise)
        path = roll(draws, batch)
        size = jnp.minimum(jnp.minimum(batch.until, numbers.stop) - number, width)
        planner = dataclasses.replace(planner.counted(path, jnp.arange(width) < size), batch=batch)
        # The next block overwrites the rows that did not count.
        log = jax.tree.map(
            lambda rows, new: jax.lax.dynamic_update_slice_in_dim(rows, new, row, 0), log, path
        )
        return number + size, planner, log

    if first.batch is None:
        table = jnp.zeros((world.horizon, world.actions, world.states))
        first = dataclasses.replace(first, batch=Batch(table, jnp.zeros((), jnp.int32)))
    blank = jax.eval_shape(roll, noise, first.batch)
    start = (jnp.int32(numbers.start), first, jax.tree.map(jnp.zeros_like, blank))
    # With one test for a whole `vmap`, the log is not copied at each block. A member that has
    # finished counts no more episodes.
    _, last, log = jax.lax.while_loop(lambda state: anywhere(state[0] < numbers.stop), block, start)
    return last, jax.tree.map(lambda rows: rows[: len(numbers)], log)


def batch_size(optimism: Optimism, done: Array, value: Float[Array, ""]) -> Int[Array, ""]:
    """How many episodes a plan serves, from its `value`: the bonuses that it expects to collect."""
    # A pair's bonus is β / √visits.
    visits = (optimism.bonus * optimism.horizon) ** 2 / jnp.maximum(value**2, 1e-12)
    size = jnp.clip(REVISITS * visits, done // SMALLEST, done // LARGEST)
    return jnp.maximum(size.astype(jnp.int32), 1)
