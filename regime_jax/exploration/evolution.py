"""Improving policies on real episodes, under a learned reward.

The default optimiser is augmented random search (Mania, Guy and Recht 2018): it tries a policy's
weights plus and minus some noise, and moves towards the better sides.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.centring import nearest_zero
from regime_jax._core.linalg import safe_divide, safe_norm
from regime_jax._core.progress import report
from regime_jax._core.tracing import concatenated, kernel, merged, numbered_keys, repeat, take
from regime_jax.exploration.budgets import KEPT_EXPLORED
from regime_jax.exploration.search import Moments, Optimiser, Search, Spent, run_each
from regime_jax.interfaces import Trajectory
from regime_jax.mdp.controllers import Controller
from regime_jax.mdp.generic import observed

# A generation tries this many directions for each leader, and follows the best share of them.
PYTHON_DIRECTIONS, TRACED_DIRECTIONS, FOLLOWED = 8, 16, 0.5
# It follows them all where the variance between their starts is above this share of the squared
# differences between their sides: the best would only be those that started well.
LUCK = 0.3
# For each leader, the noise on a weight at the start and at the end of a search. Tasks differ
# widely in what suits them. The last leader starts afresh each time, to find other optima.
NOISE = ((0.2, 0.1), (1.0, 0.3), (0.1, 0.005), (1.0, 0.05), (0.3, 0.01))
# A step's length, as a share of the noise.
STEP = 0.6
# A leader gives way to a rival that leads it over this many episodes, by so many standard errors.
DUELS, SURE = 4, 2
# The leaders are kept at this many stages of a search, since a later one may be worse.
STAGES = 4
# In a Python environment, episodes may be halved up to three times, but not below this many steps,
# while the returns of the latest whole ones correlate this well with those of their beginnings.
LEAST_LENGTH, LATEST, CORRELATION = 100, 24, 0.8


class Objective(NamedTuple):
    """The leaders' rewards, as weights on the features of an `Archive` or of its network."""

    model: Any
    thetas: Float[Array, "L d"]

    def returns(self, world: Any, episodes: Trajectory) -> Float[Array, "K L"]:
        """The episodes' returns, less a constant."""
        return _returns(self, observed(world, episodes))


class Progress(NamedTuple):
    """A search under way. `stages` has the leaders as they were at each of the `STAGES`."""

    leaders: Controller
    moments: Moments
    stages: Controller
    spent: Spent


def improve(
    key: PRNGKeyArray,
    world: Any,
    search: Search,
    objective: Objective,
    steps: Any,
    optimiser: Optimiser | None,
) -> Progress:
    """Tune each leader for its reward, in about this many steps."""
    for_duels, for_start, for_search = jax.random.split(key, 3)
    if not world.traced:
        # These episodes are shown to no one.
        length = _length(np.asarray(_latest_rewards(objective), float))
        world = dataclasses.replace(world, horizon=length, listener=None, film=None)
    count = len(objective.thetas)
    rivals = concatenated(search.leaders, objective.model.plans(objective.thetas))
    episodes = run_alike(for_duels, world, rivals, DUELS)
    leaders, stages = _starts(for_start, search, rivals, objective.returns(world, episodes))
    start = Progress(leaders, search.moments, stages, Spent().on(episodes))
    if optimiser is not None:
        return _delegated(for_search, world, start, objective, int(steps), optimiser)
    directions = TRACED_DIRECTIONS if world.traced else PYTHON_DIRECTIONS

    def generation(now: Progress) -> Progress:
        report(world, "Searching for a policy", now.spent.steps, steps, "steps")
        share = cost(world, now.spent) / steps
        keys, noise, tried = _tried(for_search, now, share, directions)
        episodes = observed(world, run_each(keys, world, tried))
        return _stepped(now, noise, _returns(objective, episodes), episodes, share)

    most = 2 * directions * count * world.horizon
    return repeat(
        world.traced, lambda now: cost(world, now.spent) + most <= steps, generation, start
    )


def cost(world: Any, spent: Any) -> Any:
    """The steps that count against a budget. A simulator computes ended episodes to the horizon."""
    return spent.episodes * world.horizon if world.traced else int(spent.steps)


def run_alike(key: PRNGKeyArray, world: Any, policies: Controller, runs: int) -> Trajectory:
    """Run each of M policies from the same `runs` seeds, `[runs * M]` in all."""
    return run_each(_repeated_keys(key, runs, len(policies.weights)), world, policies)


@kernel("count")
def variants(key: PRNGKeyArray, leaders: Controller, count: int) -> Controller:
    """The leaders, and then copies of them with noise, for questions to be about."""
    copies = take(leaders, np.arange(count) % len(leaders.weights))
    sizes = NOISE[0][0] * (np.arange(count) >= len(leaders.weights))[:, None]
    noise = sizes * jax.random.normal(key, copies.weights.shape)
    return dataclasses.replace(copies, weights=copies.weights + noise)


@kernel("runs", "count")
def _repeated_keys(key: PRNGKeyArray, runs: int, count: int) -> Key[Array, "runs count"]:
    return jnp.repeat(numbered_keys(key, runs)[:, None], count, 1)


@kernel()
def _returns(objective: Objective, seen: Trajectory) -> Float[Array, "K L"]:
    seen = objective.model.describe(None, seen)
    features = seen.less(None if objective.model.offset is None else nearest_zero(seen.features, 0))
    return jnp.sum(features @ objective.thetas.T, 1)


@kernel()
def _latest_rewards(objective: Objective) -> Float[Array, "LATEST H"]:
    return objective.model.features[-LATEST:] @ objective.thetas[0]


def _length(rewards: Float[np.ndarray, "K H"]) -> int:
    """The fewest steps whose returns order these episodes much as their whole returns do."""
    totals = rewards.cumsum(1) - rewards.cumsum(1).mean(0)
    norms, length = np.linalg.norm(totals, axis=0), rewards.shape[1]
    for shorter in (rewards.shape[1] >> halvings for halvings in (1, 2, 3)):
        product = totals[:, shorter - 1] @ totals[:, -1]
        if shorter < LEAST_LENGTH or product <= CORRELATION * norms[shorter - 1] * norms[-1]:
            break
        length = shorter
    return length


@kernel()
def _starts(
    key: PRNGKeyArray, search: Search, rivals: Controller, returns: Float[Array, "K L"]
) -> tuple[Controller, Controller]:
    """For each reward its leader, or a rival that did better, and copies for every stage."""
    count = returns.shape[1]
    returns = returns.reshape(DUELS, 2 * count, count)
    leads = returns - jnp.diagonal(returns, 0, 1, 2)[:, None]
    sure = jnp.nan_to_num(leads.mean(0) - SURE * leads.std(0, ddof=1) / DUELS**0.5, nan=-jnp.inf)
    sure = jnp.where(rivals.random[:, None], -jnp.inf, sure)
    leaders = take(rivals, jnp.where(sure.max(0) > 0, sure.argmax(0), jnp.arange(count)))
    if count == len(NOISE):
        fresh: Any = take(search.policies, jax.random.randint(key, (1,), 0, KEPT_EXPLORED))
        fresh = dataclasses.replace(fresh, random=jnp.zeros(1, bool))
        leaders = concatenated(take(leaders, slice(-1)), fresh)
    leaders = leaders.restandardised(search.moments.mean, search.moments.spread)
    return leaders, take(take(leaders, None), np.zeros(STAGES + 1, int))


@kernel("directions")
def _tried(
    key: PRNGKeyArray, now: Progress, share: Any, directions: int
) -> tuple[Key[Array, "1 K"], Float[Array, "N L P"], Controller]:
    """A generation's keys, its noise, and its policies. The sides of a direction share a key."""
    for_noise, for_episodes = jax.random.split(jax.random.fold_in(key, now.spent.episodes))
    weights = now.leaders.weights
    first, last = jnp.array(NOISE[: len(weights)]).T[..., None]
    size = first * (last / first) ** share
    noise = size * jax.random.normal(for_noise, (directions, *weights.shape))
    copies = take(now.leaders, np.arange(2 * directions * len(weights)) % len(weights))
    tried = (weights + jnp.stack([noise, -noise])).reshape(copies.weights.shape)
    keys = jnp.repeat(numbered_keys(for_episodes, directions), len(weights))
    return jnp.concatenate([keys, keys])[None], noise, dataclasses.replace(copies, weights=tried)


@kernel()
def _stepped(
    now: Progress,
    noise: Float[Array, "N L P"],
    returns: Float[Array, "K L"],
    seen: Trajectory,
    share: Any,
) -> Progress:
    directions, count = noise.shape[:2]
    sides = jnp.diagonal(returns.reshape(2, directions, count, count), 0, 2, 3)
    # An episode that diverged gives no direction.
    sound = jnp.isfinite(sides).all(0)
    sides = jnp.where(sound, sides, jnp.nan_to_num(sides.mean((0, 1), where=sound)))
    gains, best = sides[0] - sides[1], sides.max(0)
    lucky = sides.mean(0).var(0) > LUCK * jnp.mean(gains**2, 0)
    gains *= lucky | ~(best < jnp.quantile(best, 1 - FOLLOWED, 0))
    step = STEP * jnp.einsum("nl,nlp->lp", safe_divide(gains, safe_norm(gains.T)), noise)
    moments = now.moments.after(seen)
    leaders = dataclasses.replace(now.leaders, weights=now.leaders.weights + step)
    leaders = leaders.restandardised(moments.mean, moments.spread)
    later = jnp.arange(STAGES + 1) > share * STAGES
    stages = jax.vmap(
        lambda old, replaced: jax.tree.map(lambda x, y: jnp.where(replaced, x, y), leaders, old)
    )(now.stages, later)
    return Progress(leaders, moments, stages, now.spent.on(seen))


def _delegated(
    key: PRNGKeyArray,
    world: Any,
    start: Progress,
    objective: Objective,
    steps: int,
    optimiser: Optimiser,
) -> Progress:
    """Hand the one leader to the user's optimiser."""
    spent, moments, size = start.spent, start.moments, start.leaders.weights.shape[1]
    for_optimiser, for_episodes = jax.random.split(key)

    def with_weights(name: str, weights: Any) -> Controller:
        weights = checks.finite(name, weights)
        checks.shape(name, weights, {"[P]": (size,), "[M, P]": (None, size)})
        copies = take(start.leaders, np.zeros(weights.size // size, int))
        return dataclasses.replace(copies, weights=weights.reshape(-1, size))

    def returns(weights: Any) -> np.ndarray:
        nonlocal spent, moments
        policies = with_weights("the optimiser's weights", weights)
        episodes = run_alike(jax.random.fold_in(for_episodes, spent.episodes), world, policies, 1)
        seen = observed(world, episodes)
        spent, moments = spent.on(episodes), moments.after(seen)
        report(world, "Searching for a policy", spent.steps, steps, "steps")
        # Uncentred, unlike `_returns`, since an optimiser may compare the results of two calls.
        features = objective.model.describe(None, seen).less(None)
        totals = np.asarray(features, float).sum(1) @ np.asarray(objective.thetas[0], float)
        return totals.reshape(np.shape(weights)[:-1])

    episodes = max(1, (steps - int(cost(world, spent))) // world.horizon)
    found = optimiser(for_optimiser, returns, np.array(start.leaders.weights[0], float), episodes)
    leaders = with_weights("the optimiser's result", np.ravel(found))
    return Progress(leaders, moments, concatenated(*take((start.leaders, leaders), None)), spent)


def finalists(progress: Progress) -> Controller:
    """The leaders at each stage of a search, the first ones first, and last the random policy."""
    stages = merged(progress.stages)
    uniform = dataclasses.replace(take(stages, slice(1)), random=jnp.ones(1, bool))
    return concatenated(stages, uniform)
