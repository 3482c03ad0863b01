"""Choosing a planner for a world."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax._core import checks
from regime_jax._core.tracing import numbered_keys
from regime_jax.exploration.counts import Counts
from regime_jax.exploration.landmarks import LandmarkPlanner
from regime_jax.exploration.optimism import Optimism
from regime_jax.exploration.regression import Regression
from regime_jax.exploration.sampled import Samples
from regime_jax.exploration.search import PolicySearch, Search
from regime_jax.interfaces import Planner, Trajectory
from regime_jax.mdp.dynamics import Sparse
from regime_jax.planning.optimistic import feature_bound
from regime_jax.worlds.spaces import MAX_OBSERVED, MAX_SEARCHED, MAX_STEERED

PLANNERS = ("counts", "ridge", "landmarks", "search")
# Landmarks blur the dynamics of more observed numbers, so policy search is the default there.
MAX_SHARP = 6
# The most numbers in the plan that a Python environment's counts need for every episode.
MAX_TABLE = 10**7


def checked_planner(given: Any) -> Any:
    """A name, the settings of policy search, or the user's own `Planner`."""
    if isinstance(given, PolicySearch | Planner | None):
        return given
    return PolicySearch(given) if callable(given) else checks.choice("planner", given, PLANNERS)


def planner_for(
    world: Any, given: Any = None, prefer_ridge: bool = False, modelled: bool = False
) -> Any:
    """The planner for a world: a name, a settled `PolicySearch`, or the user's own.

    `modelled` asks for a model of the dynamics wherever there can be one.
    """
    if isinstance(given := checked_planner(given), Planner):
        return given
    options = _options(world, prefer_ridge, modelled)
    name = "search" if isinstance(given, PolicySearch) else given or options[0]
    if name not in options:
        raise ValueError(f"planner={name!r} does not suit this world: use {' or '.join(options)}")
    if prefer_ridge and name in ("landmarks", "search"):
        way = "on landmarks, which take" if name == "landmarks" else "by policy search, which takes"
        raise ValueError(
            f'this world is planned {way} no rule="paper", bonus, exploration ridge, replan_growth '
            "or reward for each step"
        )
    if name != "search":
        return name
    return (given if isinstance(given, PolicySearch) else PolicySearch()).settled(world)


def _options(world: Any, prefer_ridge: bool, modelled: bool) -> list[str]:
    """The planners that suit a world, with the default first."""
    if not world.continuous:
        return ["ridge" if world.linear else "counts"]
    size, listed = world.observation_size, world.actions > 0
    suits = {
        "landmarks": listed and size <= MAX_OBSERVED and world.actions <= MAX_STEERED,
        "search": world.live and size <= MAX_SEARCHED,
        "ridge": listed and world.traced and world.dimension > 0,
    }
    order = ["landmarks", "search"] if size <= MAX_SHARP or modelled else ["search", "landmarks"]
    order.insert(0 if world.linear or prefer_ridge else 2 - modelled, "ridge")
    if not any(suits.values()):
        raise ValueError(
            f"an observation has {size:,} numbers, above the limit of {MAX_SEARCHED}. Give the "
            "simulator `observe`, or a basis"
        )
    return [name for name in order if suits[name]]


def blank_planner(world: Any, name: Any, optimism: Optimism) -> Planner:
    """What is known before any episode: sizes and features, and nothing of the dynamics."""
    if isinstance(name, Planner):
        return name
    if isinstance(name, PolicySearch):
        return Search.empty(world, name)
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


def planner_from(world: Any, name: Any, episodes: Trajectory, ridge: Array | None) -> Planner:
    """A planner that has absorbed these episodes and no others."""
    if isinstance(name, PolicySearch):
        raise ValueError(
            "policy search must know the policies behind its episodes, so it takes no explorer"
        )
    blank = blank_planner(world, name, Optimism.practical(world.horizon, ridge))
    return blank.reserve(len(episodes.actions)).absorb(world, episodes)


def basis_bound(world: Any) -> Float[Array, ""]:
    """R for the dynamics: 1 for one-hot features, and judged from first states in a simulator."""
    if not world.continuous:
        return feature_bound(world.basis) if world.linear else jnp.ones(())
    states = jax.vmap(world.reset)(numbered_keys(jax.random.key(0), 16))
    return feature_bound(jax.vmap(world.basis_at)(states).T[None])
