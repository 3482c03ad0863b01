"""Choosing a planner for a world, and learning a model from episodes that you already have."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, numbered_keys, public
from regime_jax.exploration.counts import Counts
from regime_jax.exploration.landmarks import LandmarkPlanner
from regime_jax.exploration.optimism import Optimism
from regime_jax.exploration.regression import Regression
from regime_jax.exploration.sampled import Samples
from regime_jax.interfaces import Model, Planner, Trajectory
from regime_jax.mdp.dynamics import Sparse
from regime_jax.mdp.finite import MDP, feature_table
from regime_jax.mdp.offsets import without_offset
from regime_jax.planning.optimistic import feature_bound
from regime_jax.worlds.simulator import Simulator

PLANNERS = ("counts", "ridge", "landmarks")
# The most numbers in the plan that a Python environment's counts need for every episode.
MAX_TABLE = 10**7


def planner_name(world: Any, given: str | None = None, prefer_ridge: bool = False) -> str:
    """The planner for a world. Only a simulator with features has a choice."""
    if not world.continuous:
        options = ["ridge" if world.linear else "counts"]
    elif not world.traced or not world.dimension:
        options = ["landmarks"]
    else:
        options = ["ridge", "landmarks"] if world.linear or prefer_ridge else ["landmarks", "ridge"]
    if given is not None and checks.choice("planner", given, PLANNERS) not in options:
        raise ValueError(f"planner={given!r} does not suit this world: use {' or '.join(options)}")
    if prefer_ridge and (given or options[0]) == "landmarks":
        raise ValueError(
            'this world is planned on landmarks, which take no rule="paper", bonus, exploration '
            "ridge, replan_growth or reward for each step"
        )
    return given or options[0]


def blank_planner(world: Any, name: str, optimism: Optimism) -> Planner:
    """What is known before any episode: sizes and features, and nothing of the dynamics."""
    if name == "landmarks":
        return LandmarkPlanner.empty(world)
    if world.continuous:
        return Samples.empty(world, optimism)
    if not world.traced:
        states, size = world.states, world.states * world.actions * world.horizon
        checks.count("states × actions × steps (lower the horizon)", size, most=MAX_TABLE)
        zeros = jnp.zeros((1, world.dimension, world.actions, states))
        ends = jnp.arange(states) == states - 1
        known = {
            "terminal": ends,
            "spaces": world.spaces,
            "offset": jnp.zeros((1, world.dimension)),
        }
        return Counts.empty(zeros, optimism, pooled=True, width=4, observed=True, **known)
    pooled, features = world.stationary and not optimism.paper, world.feature_table
    if name == "ridge":
        blank = Regression.empty(features, optimism, pooled=pooled, basis=world.basis_table)
        return dataclasses.replace(blank, offset=world.offset)
    observed = world.outcome_table is not None
    return Counts.empty(
        features,
        optimism,
        pooled=pooled and not (observed and len(features) > 1),
        width=world.dynamics.successors.shape[1] if isinstance(world.dynamics, Sparse) else None,
        terminal=world.terminal,
        observed=observed,
        allowed=world.allowed,
        offset=world.offset,
        spaces=world.spaces,
    )


def planner_from(world: Any, name: str, episodes: Trajectory, ridge: Array | None) -> Planner:
    """A planner that has absorbed these episodes and no others."""
    blank = blank_planner(world, name, Optimism.practical(world.horizon, ridge))
    return blank.reserve(len(episodes.actions)).absorb(world, episodes)


def basis_bound(world: Any) -> Float[Array, ""]:
    """R for the dynamics: 1 for one-hot features, and judged from first states in a simulator."""
    if not world.continuous:
        return feature_bound(world.basis) if world.linear else jnp.ones(())
    states = jax.vmap(world.reset)(numbered_keys(jax.random.key(0), 16))
    return feature_bound(jax.vmap(world.basis_at)(states).T[None])


@public
def model_from_trajectories(
    features: Float[ArrayLike, "*H S A d"] | Simulator,
    states: Int[ArrayLike, "K H+1"],
    actions: Int[ArrayLike, "K H"],
    *,
    linear: bool = False,
    stationary: bool = True,
    ridge: ArrayLike | None = None,
) -> Model:
    """A model from episodes that you already have.

    Args:
        features: the reward features `[S,A,d]` or `[H,S,A,d]`; for continuous states, the
            simulator, of which only the feature functions and `terminal` are used.
        states: `[K,H+1]`, or a pytree with those leading axes. Pad an episode that ends early with
            a state whose features are zero.
        actions: `[K,H]`.
        linear: the dynamics are linear in the features, so regress on them instead of counting.
            This model is differentiable in the features. A simulator with a basis needs no telling.
        stationary: the dynamics are the same at every step, so pool the steps.
        ridge: λ of the regression; by default, small beside each feature's size.
    """
    checks.shape("actions", checks.floats("actions", actions), {"[K, H]": (None, None)})
    episodes, horizon = np.shape(actions)
    checks.count("the number of episodes", episodes)
    checks.count("the number of steps", horizon)
    penalty = None if ridge is None else checks.scalar("ridge", ridge, positive=True)
    if isinstance(features, Simulator):
        taken = checks.indices("actions", actions, features.actions)
        checks.shape("actions", taken, {"[K, H]": (None, features.horizon)})
        visited = jax.tree.map(jnp.asarray, states)
        for leaf in jax.tree.leaves(visited):
            wanted = (episodes, horizon + 1, *leaf.shape[2:])
            checks.shape("states", leaf, {"[K, H + 1, ...]": wanted})
        name = planner_name(features, prefer_ridge=linear or ridge is not None)
        return _continuous_model(features, visited, taken, penalty, name)
    # A regression's features are its basis too, so they must stay as they are.
    features, offset = (
        (features, None) if linear else without_offset(features, np.ones((1, 1), bool))
    )
    table = feature_table(features, horizon)
    taken = checks.indices("actions", actions, table.shape[2])
    visited = checks.indices("states", states, table.shape[3])
    checks.shape("states", visited, {"[K, H + 1]": (episodes, horizon + 1)})
    pooled = stationary and not (linear and len(table) > 1)
    width = None if linear else _most_successors(visited, taken, table.shape[2:])
    model = _finite_model(table, visited, taken, penalty, linear, pooled, width)
    return dataclasses.replace(model, offset=offset)


def _most_successors(states: Array, actions: Array, sizes: tuple[int, ...]) -> int | None:
    """The width of a sparse model, or None if it must be dense because the data are traced."""
    if checks.is_traced((states, actions)):
        return None
    visited = np.asarray(states, np.int64)
    pairs = np.asarray(actions, np.int64) * sizes[1] + visited[:, :-1]
    seen = np.unique(pairs * sizes[1] + visited[:, 1:])
    return int(np.bincount(seen // sizes[1]).max())


@kernel("linear", "pooled", "width")
def _finite_model(
    table: Array,
    states: Array,
    actions: Array,
    ridge: Array | None,
    linear: bool,
    pooled: bool,
    width: int | None,
) -> MDP:
    optimism = Optimism.practical(actions.shape[1], ridge)
    episodes = Trajectory(states, actions, jnp.zeros(()), jnp.ones(actions.shape, bool))
    if linear:
        return Regression.empty(table, optimism, pooled=pooled).absorb(None, episodes).model()
    return Counts.empty(table, optimism, pooled=pooled, width=width).absorb(None, episodes).model()


@kernel("name")
def _continuous_model(
    simulator: Simulator, states: Array, actions: Array, ridge: Array | None, name: str
) -> Model:
    before = jax.tree.map(lambda leaf: leaf[:, :-1], states)
    active = jnp.cumsum(jax.vmap(jax.vmap(simulator.ended))(before), 1) == 0
    features = jax.vmap(jax.vmap(simulator.features))(before, actions).astype(float)
    episodes = Trajectory(states, actions, jnp.where(active[..., None], features, 0), active)
    return planner_from(simulator, name, episodes, ridge).model()
