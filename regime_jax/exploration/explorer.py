"""`explore`: learning the dynamics of any world, without rewards."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from regime_jax import theory
from regime_jax._core import checks
from regime_jax._core.tracing import concatenated, public, record
from regime_jax.exploration.models import basis_bound, blank_planner, planner_for
from regime_jax.exploration.optimism import PRACTICAL_BONUS, Optimism
from regime_jax.interfaces import Model, Planner, Trajectory, World
from regime_jax.mdp.rollouts import checked_world, stage
from regime_jax.planning.archive import Archive

RULES = ("practical", "paper")
MAX_EPISODES = 10_000_000


@record
class Exploration:
    """A learned model, the episodes behind it, and the planner that `resume=` continues."""

    model: Model
    trajectories: Trajectory
    planner: Planner


@public
def explore(
    key: PRNGKeyArray,
    mdp: World,
    *,
    episodes: int,
    bonus: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    rule: str | None = None,
    replan_growth: ArrayLike | None = None,
    resume: Exploration | None = None,
    planner: Any = None,
) -> Exploration:
    """Learn the dynamics without rewards, by seeking out what is least known (Algorithm 4).

    A tabular MDP is explored by counts, because its dynamics are not linear in its reward features.
    Continuous states are explored on landmarks, unless they have a basis or `bonus`, `ridge`,
    `rule="paper"` or `replan_growth` asks for the ridge regression.

    Args:
        key: episode k draws from `fold_in(key, k)`.
        mdp: the environment, which is only stepped.
        episodes: K, the number of episodes to run now.
        bonus: β_ex.
        ridge: λ_ex.
        rule: "practical", the default, or "paper": the printed algorithm, whose `bonus` and
            `ridge` default to Theorem 4's and whose model is the unrepaired regression.
        replan_growth: on continuous states, plan again once det Λ has grown by this factor (as a
            geometric mean over the steps). It is 2 by default, and 1, every episode, for "paper".
        resume: an earlier result, whose settings are kept. With the same key, 50 episodes and then
            50 more are the same as 100, except on landmarks.
        planner: as in `Config`. Here "search" is the default only where there can be no model, and
            gives an archive of random policies, which only a `Learner` improves.
    """
    world: Any = checked_world(mdp)
    if not world.live:
        raise ValueError("logs cannot be explored: pass them to a Learner, or to run")
    episodes = checks.count("episodes", episodes, most=MAX_EPISODES)
    paper = checks.choice("rule", "practical" if rule is None else rule, RULES) == "paper"
    beta = None if bonus is None else checks.scalar("bonus", bonus)
    penalty = None if ridge is None else checks.scalar("ridge", ridge, positive=True)
    growth = None if replan_growth is None else checks.scalar("replan_growth", replan_growth)
    if growth is not None:
        checks.require("replan_growth", growth, lambda x: x >= 1, "it must be at least 1")
    tuned = paper or any(setting is not None for setting in (beta, penalty, growth))
    if resume is not None:
        planner = _check_resume(world, resume, None if rule is None else paper, penalty)
    name = planner_for(world, planner, prefer_ridge=tuned, modelled=True)
    sampled = name == "ridge" and world.continuous
    each = world.actions * world.basis_size if sampled else world.dimension
    checks.storage(f"{episodes:,} episodes", episodes, world.horizon, each + 4)
    found = _explore(checks.key(key), world, episodes, name, paper, (beta, penalty, growth), resume)
    numbers = getattr(found.model, "basis", found.trajectories.features)
    if world.continuous and not checks.is_traced(numbers) and not np.isfinite(numbers).all():
        raise ValueError("the simulator's features or basis gave a number that is not finite")
    return found


def _check_resume(world: Any, resume: Any, paper: bool | None, ridge: Array | None) -> str | None:
    """Refuse what `resume` cannot continue, and give its planner's name if the world has two."""
    if not isinstance(resume, Exploration):
        raise ValueError(f"resume must be a result of explore, not {type(resume).__name__}")
    model: Any = resume.model
    if isinstance(model, Archive):
        raise ValueError("policy search goes on in a Learner, and not by resume")
    continuous = model.costly or model.sampled
    if (
        (world.horizon, world.actions, world.continuous)
        != (model.horizon, model.actions, continuous)
        or world.dimension != resume.trajectories.features.shape[-1]
        or (not continuous and (world.states, world.linear) != (model.states, model.linear))
    ):
        raise ValueError("resume comes from exploring an MDP of another size or kind")
    if model.costly:
        return "landmarks"
    optimism = resume.planner.optimism  # type: ignore[attr-defined]
    if paper not in (None, optimism.paper):
        raise ValueError("rule differs from the one that resume was explored with")
    if ridge is not None and not checks.is_traced(optimism.ridge):
        rule = "it must stay what resume was explored with"
        checks.require("ridge", ridge, lambda x: x == np.asarray(optimism.ridge), rule)
    return "ridge" if continuous else None


def paper_bonus(world: Any, episodes: ArrayLike, log_covering: ArrayLike = 0) -> Array:
    """Theorem 4's β with C_β = 1. A tabular MDP's features are one-hot, so d is S·A."""
    tabular = not world.continuous and not world.linear
    return theory.bonus(
        dimension=world.states * world.actions if tabular else world.basis_size,
        horizon=world.horizon,
        feature_bound=basis_bound(world),
        episodes=episodes,
        log_covering=log_covering,
    )


@stage("episodes", "name", "paper")
def _explore(
    key: PRNGKeyArray,
    world: World,
    episodes: int,
    name: Any,
    paper: bool,
    settings: tuple[Array | None, ...],
    resume: Exploration | None,
) -> Exploration:
    bonus, ridge, growth = settings
    planner: Any
    if resume is None:
        if ridge is None and paper:
            ridge = theory.exploration_ridge(feature_bound=basis_bound(world))
        if bonus is None:
            bonus = paper_bonus(world, episodes) if paper else jnp.asarray(PRACTICAL_BONUS)
        optimism = Optimism(bonus.astype(float), ridge, world.horizon, paper, growth)
        planner, done = blank_planner(world, name, optimism), 0
    else:
        planner, done = resume.planner, len(resume.trajectories.actions)
        for field, value in {"bonus": bonus, "growth": growth}.items():
            if value is not None:
                optimism = dataclasses.replace(planner.optimism, **{field: value})
                planner = dataclasses.replace(planner, optimism=optimism)
    planner, trajectories = planner.explore(key, world, range(done, done + episodes))
    if resume is not None:
        trajectories = concatenated(resume.trajectories, trajectories)
    return Exploration(planner.model(), trajectories, planner)
