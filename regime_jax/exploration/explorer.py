"""`explore`: Algorithm 4, for whichever kind of environment it is given."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from regime_jax import theory
from regime_jax._core import checks
from regime_jax._core.tracing import kernel, numbered_keys, record
from regime_jax.exploration.continuous import Progress, explore_by_sampling
from regime_jax.exploration.counts import Counts
from regime_jax.exploration.finite import Uncertainty, explore_by_counts, explore_by_regression
from regime_jax.exploration.models import (
    Statistics,
    absorb,
    basis_bound,
    no_statistics,
    with_room,
)
from regime_jax.exploration.optimism import PRACTICAL_BONUS, Optimism
from regime_jax.exploration.regression import Regression
from regime_jax.exploration.sampled import Samples
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import basis_size
from regime_jax.mdp.rollouts import Trajectory, episode_noise
from regime_jax.mdp.simulator import Environment, Simulator, checked_environment

RULES = ("practical", "paper")
MAX_EPISODES = 10_000_000
REPLAN_GROWTH = 2


@record
class Exploration:
    """A learned model, the episodes behind it, and the state that `explore(resume=)` continues."""

    model: MDP
    trajectories: Trajectory
    statistics: Statistics
    optimism: Optimism
    state: Uncertainty | Progress | None


def explore(
    key: PRNGKeyArray,
    mdp: Environment,
    *,
    episodes: int,
    bonus: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    rule: str | None = None,
    replan_growth: ArrayLike | None = None,
    resume: Exploration | None = None,
) -> Exploration:
    """Learn the dynamics without rewards, by seeking out what is least known (Algorithm 4).

    A tabular MDP is explored by counts, because its dynamics are not linear in its reward features.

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
        resume: an earlier result, whose rule, bonus and ridge are kept. With the same key, 50
            episodes and then 50 more are the same as 100.
    """
    checked_environment(mdp)
    episodes = checks.count("episodes", episodes, most=MAX_EPISODES)
    each = mdp.dimension if isinstance(mdp, MDP) else mdp.actions * basis_size(mdp)
    checks.storage(f"{episodes:,} episodes", episodes, mdp.horizon, each + 4)
    paper = checks.choice("rule", "practical" if rule is None else rule, RULES) == "paper"
    beta = None if bonus is None else checks.scalar("bonus", bonus)
    penalty = None if ridge is None else checks.scalar("ridge", ridge, positive=True)
    if resume is not None:
        _check_resume(mdp, resume, None if rule is None else paper, penalty)
        paper = resume.optimism.paper
    if replan_growth is None:
        replan_growth = 1 if paper else REPLAN_GROWTH
    growth = checks.scalar("replan_growth", replan_growth)
    checks.require("replan_growth", growth, lambda x: x >= 1, "it must be at least 1")
    found = _explore(checks.key(key), mdp, episodes, beta, penalty, paper, growth, resume)
    sampled = found.model.basis if found.model.sampled else None
    if sampled is not None and not checks.is_traced(sampled) and not np.isfinite(sampled).all():
        raise ValueError("the simulator's features or basis gave a number that is not finite")
    return found


def _check_resume(
    mdp: Environment, resume: Exploration, paper: bool | None, ridge: Array | None
) -> None:
    if not isinstance(resume, Exploration):
        raise ValueError(f"resume must be a result of explore, not {type(resume).__name__}")

    def sizes(model: Environment) -> tuple[object, ...]:
        continuous = isinstance(model, Simulator) or model.sampled
        kind = "continuous" if continuous else (model.states, model.linear)  # type: ignore[union-attr]
        return model.horizon, model.actions, model.dimension, kind

    if sizes(mdp) != sizes(resume.model):
        raise ValueError("resume comes from exploring an MDP of another size or kind")
    if paper not in (None, resume.optimism.paper):
        raise ValueError("rule differs from the one that resume was explored with")
    if ridge is not None and not checks.is_traced(resume.optimism.ridge):
        rule = "it must stay what resume was explored with"
        checks.require("ridge", ridge, lambda x: x == np.asarray(resume.optimism.ridge), rule)


def paper_bonus(environment: Environment, episodes: int, log_covering: ArrayLike = 0) -> Array:
    """Theorem 4's β with C_β = 1. A tabular MDP's features are one-hot, so d is S·A."""
    tabular = isinstance(environment, MDP) and not environment.linear
    return theory.bonus(
        dimension=environment.states * environment.actions if tabular else basis_size(environment),  # type: ignore[union-attr]
        horizon=environment.horizon,
        feature_bound=basis_bound(environment),
        episodes=episodes,
        log_covering=log_covering,
    )


@kernel("episodes", "paper")
def _explore(
    key: PRNGKeyArray,
    environment: Environment,
    episodes: int,
    bonus: Array | None,
    ridge: Array | None,
    paper: bool,
    growth: Array,
    resume: Exploration | None,
) -> Exploration:
    if resume is None:
        if ridge is None and paper:
            ridge = theory.exploration_ridge(feature_bound=basis_bound(environment))
        if bonus is None:
            bonus = paper_bonus(environment, episodes) if paper else jnp.asarray(PRACTICAL_BONUS)
        statistics, state, done = no_statistics(environment, pooled=not paper), None, 0
    else:
        bonus, ridge = resume.optimism.bonus if bonus is None else bonus, resume.optimism.ridge
        statistics, state, done = resume.statistics, resume.state, len(resume.trajectories.actions)
    optimism = Optimism(bonus.astype(float), ridge, environment.horizon, paper)
    statistics, state, trajectories = _run(
        key,
        environment,
        with_room(statistics, episodes),
        *jax.lax.stop_gradient((optimism, growth, state)),
        numbers=range(done, done + episodes),
    )
    if resume is not None:
        # By leaves, since a state's own container types do not survive `save` and `load`.
        parts = zip(
            jax.tree.leaves(resume.trajectories), jax.tree.leaves(trajectories), strict=True
        )
        joined = [jnp.concatenate(pair) for pair in parts]
        trajectories = jax.tree.unflatten(jax.tree.structure(trajectories), joined)
    model = statistics.model(ridge, repaired=not paper)
    return Exploration(model, trajectories, statistics, optimism, state)


def _run(
    key: PRNGKeyArray,
    environment: Environment,
    statistics: Statistics,
    optimism: Optimism,
    growth: Array,
    state: Uncertainty | Progress | None,
    numbers: range,
) -> tuple[Statistics, Uncertainty | Progress | None, Trajectory]:
    keys = numbered_keys(key, len(numbers), numbers.start)
    noise = jax.vmap(lambda key: episode_noise(key, environment))(keys)
    # The choices carry no gradient. What is learned from the episodes does.
    world, known = jax.lax.stop_gradient((environment, statistics))
    if isinstance(statistics, Counts):
        assert isinstance(environment, MDP)
        counts, episodes = explore_by_counts(environment, optimism, statistics, noise)
        return counts, None, episodes
    if isinstance(world, MDP):
        assert isinstance(known, Regression)
        if not isinstance(state, Uncertainty):
            state = Uncertainty.initial(known, optimism)
        order = jnp.arange(numbers.start, numbers.stop)
        state, episodes = explore_by_regression(world, optimism, known, state, noise, order)
    else:
        assert isinstance(known, Samples)
        if not isinstance(state, Progress):
            state = Progress.initial(basis_size(world), optimism.horizon)
        state, episodes = explore_by_sampling(world, optimism, known, state, noise, growth)
    return absorb(statistics, environment, episodes), state, episodes
