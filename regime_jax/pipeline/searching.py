"""Policy search in the learner: a share of the steps before each round, and the rest at the end."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from regime_jax._core.tracing import leading, numbered_keys, take
from regime_jax.exploration.evolution import (
    STAGES,
    Objective,
    Progress,
    cost,
    finalists,
    improve,
    run_alike,
    variants,
)
from regime_jax.exploration.search import PolicySearch, Search, run_each
from regime_jax.interfaces import Policy, Trajectory
from regime_jax.mdp.generic import observed
from regime_jax.pipeline.config import Asking
from regime_jax.pipeline.dynamics import Dynamics
from regime_jax.pipeline.state import State
from regime_jax.pipeline.trials import Estimate, Trial
from regime_jax.reward.embedding import Network, along

# The share of the steps that is spent by the time that every label has been asked for.
ASKING = 0.65
# The last search gets at least this share, however many episodes the questions took.
LEAST_LAST = 0.2
# A search is put off until this share has built up, since it begins and ends with whole episodes.
LEAST_SEARCH = 0.03
# The whole episodes that a search adds to the archive and to the pool.
SHOWN = 12
# The final choice takes this share of the steps, within these numbers of episodes for each policy.
CHOOSING, FEWEST_RUNS, MOST_RUNS = 0.03, 4, 256


class Found(NamedTuple):
    """The last search's policy and its trial. `gain` is what that search added to the return."""

    dynamics: Dynamics
    policy: Policy
    trial: Trial
    gain: Float[Array, ""]


def search_before_round(
    key: PRNGKeyArray, world: Any, state: State, settings: Asking, pairs: int
) -> Dynamics:
    """Search for the best guess at the reward and for some samples, and show what comes of it."""
    dynamics, search = state.dynamics, settings.planner
    assert isinstance(dynamics.planner, Search) and isinstance(search, PolicySearch)
    keys, posterior, budget = jax.random.split(key, 4), state.posterior, float(search.steps or 0)
    # Beyond `labels`, as in a study, each question earns as many steps as before.
    allowed = ASKING * budget * (state.answers.asked + pairs) / settings.labels
    steps = allowed - cost(world, dynamics) - (SHOWN + dynamics.model.batch) * world.horizon
    steps = jnp.minimum(steps, ASKING * budget / 2).astype(int)
    samples = posterior.sample(keys[0], leading(dynamics.planner.leaders) - 1)
    thetas = jnp.concatenate([posterior.theta[None], samples])

    def searched() -> Dynamics:
        progress = _improved(keys[1], world, dynamics, state.network, thetas, steps, search)[1]
        policies = variants(keys[2], progress.leaders, SHOWN)
        episodes = run_each(numbered_keys(keys[3], SHOWN)[None], world, policies)
        moved = _moved(world, dynamics, progress, policies, episodes)
        return moved if settings.chooser.fixed_pool else moved.keeping(episodes)

    due = (steps >= LEAST_SEARCH * budget) & posterior.theta.any()
    if world.traced and settings.traced:
        # By leaves, since a state's own container types do not survive `save` and `load`.
        leaves, form = jax.tree.flatten(dynamics)
        return jax.tree.unflatten(
            form, jax.lax.cond(due, lambda: jax.tree.leaves(searched()), lambda: leaves)
        )
    return searched() if due else dynamics


def search_last(
    key: PRNGKeyArray,
    world: Any,
    dynamics: Dynamics,
    network: Network | None,
    theta: Float[Array, "d"],
    search: PolicySearch,
) -> Found:
    """Spend the remaining steps on the fitted reward, and choose a policy by real episodes."""
    assert isinstance(dynamics.planner, Search) and search.steps is not None
    for_search, for_choice = jax.random.split(key)
    leaders = leading(dynamics.planner.leaders)
    most = ((STAGES + 1) * leaders + 1) * world.horizon
    runs = min(max(int(CHOOSING * search.steps / most), FEWEST_RUNS), MOST_RUNS)
    left = search.steps - cost(world, dynamics) - runs * most
    steps = jnp.maximum(left, int(LEAST_LAST * search.steps))
    thetas = jnp.tile(theta, (leaders, 1))
    objective, progress = _improved(for_search, world, dynamics, network, thetas, steps, search)
    policies = finalists(progress)
    episodes = run_alike(for_choice, world, policies, runs)
    returns = objective.returns(world, episodes)[:, 0].reshape(runs, -1)
    means = jnp.nan_to_num(returns.mean(0), nan=-jnp.inf)
    best = means[:-1].argmax()
    # Every policy ran from the same seeds, so the error is that of the differences.
    error = Estimate.of(returns[:, best] - returns[:, -1]).error
    trial = Trial(means[best], means[-1], Estimate(means[best], error))
    moved = _moved(world, dynamics, progress, policies, episodes)
    return Found(moved, take(policies, best), trial, means[best] - means[:leaders].max())


def _improved(
    key: PRNGKeyArray,
    world: Any,
    dynamics: Dynamics,
    network: Network | None,
    thetas: Float[Array, "L d"],
    steps: Any,
    search: PolicySearch,
) -> tuple[Objective, Progress]:
    planner: Any = dynamics.planner
    objective = Objective(*along(network, dynamics.model, thetas))
    steps = steps if world.traced else int(steps)
    return objective, improve(key, world, planner, objective, steps, search.optimiser)


def _moved(
    world: Any, dynamics: Dynamics, progress: Progress, policies: Any, episodes: Trajectory
) -> Dynamics:
    """The dynamics after a search, with these policies and their episodes in the archive."""
    planner: Any = dynamics.planner
    planner = dataclasses.replace(planner, leaders=progress.leaders, moments=progress.moments)
    planner = planner.archived(policies, observed(world, take(episodes, slice(leading(policies)))))
    spent = dynamics.spent(*progress.spent.on(episodes))
    return dataclasses.replace(spent, model=planner.model(), planner=planner)
