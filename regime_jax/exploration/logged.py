"""Models from episodes that you already have. Their plans are pessimistic about the rest."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, public
from regime_jax.exploration.counts import Counts
from regime_jax.exploration.models import planner_for, planner_from
from regime_jax.exploration.optimism import Optimism
from regime_jax.exploration.regression import Regression
from regime_jax.interfaces import Model, Trajectory
from regime_jax.mdp.finite import MDP, feature_table
from regime_jax.mdp.offsets import without_offset
from regime_jax.worlds.logs import Logs
from regime_jax.worlds.simulator import Simulator

# More would protect near-expert logs no better, and would cost value on random ones.
PESSIMISM = 0.25


@public
def model_from_trajectories(
    features: Float[ArrayLike, "*H S A d"] | Simulator,
    states: Int[ArrayLike, "K H+1"],
    actions: Int[ArrayLike, "K H"],
    *,
    linear: bool = False,
    stationary: bool = True,
    ridge: ArrayLike | None = None,
    pessimism: ArrayLike | None = PESSIMISM,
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
        pessimism: plans take each action to have had this many more outcomes, all in the worst
            state, and an untried one to have only those. With None they trust the model.
    """
    _check_episodes(states, actions)
    doubt = None if pessimism is None else checks.scalar("pessimism", pessimism)
    checks.shape("actions", checks.floats("actions", actions), {"[K, H]": (None, None)})
    episodes, horizon = np.shape(actions)
    checks.count("the number of episodes", episodes)
    checks.count("the number of steps", horizon)
    penalty = None if ridge is None else checks.scalar("ridge", ridge, positive=True)
    if isinstance(features, Simulator):
        if not features.actions:
            raise ValueError("for logs with continuous actions, use envs.from_logs")
        taken = checks.indices("actions", actions, features.actions)
        checks.shape("actions", taken, {"[K, H]": (None, features.horizon)})
        visited = jax.tree.map(jnp.asarray, states)
        for leaf in jax.tree.leaves(visited):
            wanted = (episodes, horizon + 1, *leaf.shape[2:])
            checks.shape("states", leaf, {"[K, H + 1, ...]": wanted})
        name = planner_for(features, prefer_ridge=linear or ridge is not None, modelled=True)
        return _continuous_model(features, visited, taken, penalty, doubt, name)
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
    model = _finite_model(table, visited, taken, penalty, doubt, linear, pooled, width)
    return dataclasses.replace(model, offset=offset)


def model_of_logs(logs: Logs, name: Any, ridge: Array | None) -> Model:
    """The pessimistic model of a world of logs."""
    model = _model(planner_from(logs, name, logs.episodes, ridge), PESSIMISM)
    if logs.continuous:
        return model
    # What an untried action earns is as unknown as where it leads.
    tried = model.unseen[0] < 1
    return dataclasses.replace(model, allowed=tried | ~tried.any(0))


def _model(planner: Any, pessimism: Any) -> Any:
    return planner.model() if pessimism is None else planner.pessimistic(pessimism)


def _check_episodes(states: Any, actions: Any) -> None:
    """Name the first episode that is ragged, has a number that is not finite, or lacks a state."""
    if checks.is_traced((states, actions)) or not hasattr(actions, "__len__"):
        return
    if getattr(actions, "ndim", 2) != 2:
        return
    whole = isinstance(states, list | np.ndarray | jax.Array)
    columns = [
        np.asarray(x) if isinstance(x, jax.Array) else x
        for x in (actions, *([states] if whole else []))
    ]
    if all(
        isinstance(x, np.ndarray) and x.dtype.kind in "iuf" and np.isfinite(x).all()
        for x in columns
    ):
        # Arrays are not ragged, so the first episode stands for them all.
        columns = [x[:1] for x in columns]
    for number, parts in enumerate(zip(*columns, strict=False)):
        names = "actions", "states"
        lengths = [
            len(checks.episode_steps(*x)) for x in zip(names, (number,) * 2, parts, strict=False)
        ]
        if whole:
            checks.episode_length(number, lengths[1], lengths[0])
        if lengths[0] != len(actions[0]):
            raise ValueError(
                f"episode {number} has {lengths[0]:,} steps, but episode 0 has "
                f"{len(actions[0]):,}. Pad episodes to one length, or use envs.from_logs"
            )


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
    pessimism: Array | None,
    linear: bool,
    pooled: bool,
    width: int | None,
) -> MDP:
    optimism = Optimism.practical(actions.shape[1], ridge)
    episodes = Trajectory(states, actions, jnp.zeros(()), jnp.ones(actions.shape, bool))
    blank: Any = (
        Regression.empty(table, optimism, pooled=pooled)
        if linear
        else Counts.empty(table, optimism, pooled=pooled, width=width)
    )
    return _model(blank.absorb(None, episodes), pessimism)


@kernel("name")
def _continuous_model(
    simulator: Simulator,
    states: Array,
    actions: Array,
    ridge: Array | None,
    pessimism: Array | None,
    name: str,
) -> Model:
    before = jax.tree.map(lambda leaf: leaf[:, :-1], states)
    active = jnp.cumsum(jax.vmap(jax.vmap(simulator.ended))(before), 1) == 0
    features = jax.vmap(jax.vmap(simulator.features))(before, actions).astype(float)
    episodes = Trajectory(states, actions, jnp.where(active[..., None], features, 0), active)
    return _model(planner_from(simulator, name, episodes, ridge), pessimism)
