"""The planner that needs no model: it tunes policies on real episodes, and keeps an archive."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.linalg import safe_divide
from regime_jax._core.progress import report
from regime_jax._core.tracing import concatenated, kernel, merged, numbered_keys, record, take
from regime_jax.exploration.budgets import episodes_within, renewed
from regime_jax.interfaces import Trajectory
from regime_jax.mdp.controllers import Controller
from regime_jax.mdp.generic import GenericFeatures, action_codes, observed
from regime_jax.mdp.rollouts import repeat_policy, stage
from regime_jax.planning.archive import Archive

ARCHIVE = LEAST_EPISODES = 128
# By default a run takes about this many steps, within these numbers of whole episodes.
PYTHON_BUDGET, TRACED_BUDGET = (1_000_000, 256, 8_000), (24_000_000, 1_024, 65_536)
# By default there are this many hidden units, if that leaves so many episodes for each weight.
HIDDEN, EPISODES_PER_WEIGHT = 16, 20
# Policies are searched side by side, each for a reward of its own, if each gets so many episodes.
MAX_LEADERS, EPISODES_PER_LEADER = 5, 4_096
# Exploring policies have random weights, whose size lies between these.
GAINS = (0.1, 1.5)

# (key, returns, weights, episodes) -> better weights
Optimiser = Callable[[PRNGKeyArray, Callable[[Any], np.ndarray], np.ndarray, int], Any]


@dataclasses.dataclass(frozen=True)
class PolicySearch:
    """The settings of policy search, for `Config(planner=)`.

    Attributes:
        optimiser: your own `(key, returns, weights, episodes) -> weights`, in plain Python.
            `returns` runs one real episode for each row of weights, and gives its return under
            the learned reward. By default an evolution strategy.
        steps: those of the whole run, with exploration and questions. By default at most a million
            in a Python environment, and 24 million in a simulator.
        hidden: the policy's hidden units. By default 16, or none if the steps are few.
    """

    optimiser: Optimiser | None = None
    steps: int | None = None
    hidden: int | None = None

    def __post_init__(self) -> None:
        if self.optimiser is not None and not callable(self.optimiser):
            raise ValueError(f"optimiser must be a function, not {self.optimiser!r}")
        if self.steps is not None:
            checks.count("steps", self.steps, most=10**9)
        if self.hidden is not None:
            checks.count("hidden", self.hidden, least=0, most=1024)

    def settled(self, world: Any) -> "PolicySearch":
        """The settings, with those that depend on the world filled in."""
        budget = TRACED_BUDGET if world.traced else PYTHON_BUDGET
        steps = self.steps or episodes_within(budget, world.horizon) * world.horizon
        if steps < LEAST_EPISODES * world.horizon:
            raise ValueError(
                f"steps is {steps:,}, but questions and the final choice need room for "
                f"{LEAST_EPISODES} whole episodes: {LEAST_EPISODES * world.horizon:,} steps"
            )
        weights = len(jax.eval_shape(lambda: Controller.uniform(world, HIDDEN)).weights)
        affordable = steps // world.horizon >= EPISODES_PER_WEIGHT * weights
        hidden = HIDDEN * affordable if self.hidden is None else self.hidden
        return PolicySearch(self.optimiser, steps, hidden)


@record
class Moments:
    """The count, the mean and the summed squared deviations of the observations so far."""

    count: Float[Array, ""]
    mean: Float[Array, "n"]
    squares: Float[Array, "n"]

    @property
    def spread(self) -> Float[Array, "n"]:
        """The standard deviation. An entry that has never varied gets 1."""
        return jnp.where(self.squares > 0, jnp.sqrt(safe_divide(self.squares, self.count)), 1)

    def after(self, episodes: Trajectory) -> "Moments":
        """Add the steps of episodes whose states are their observations, by Chan's update."""
        points, active = merged((episodes.states[:, :-1], episodes.active[..., None]))
        # A simulator may diverge under a policy that is only being tried.
        active &= jnp.isfinite(jnp.square(points)).all(1, keepdims=True)
        # About one of the points, so that a constant entry has no rounding error to magnify.
        origin = jnp.where(self.count > 0, self.mean, points[0])
        count = self.count + active.sum()
        shift = safe_divide(jnp.sum(points - origin, 0, where=active), count)
        squares = jnp.sum((points - origin - shift) ** 2, 0, where=active)
        return Moments(count, origin + shift, self.squares + self.count * shift**2 + squares)


@record
class Search:
    """A `Planner` for many dimensions and continuous actions. `evolution.improve` moves it on.

    Attributes:
        leaders: the policies that are being tuned.
        policies: those of the archive, which has one of the `episodes` for each.
        generic: the reward features of a world that has none. The first exploration fixes them.
    """

    leaders: Controller
    moments: Moments
    policies: Controller | None = None
    episodes: Trajectory | None = None
    generic: GenericFeatures | None = None

    @staticmethod
    def empty(world: Any, settings: PolicySearch) -> "Search":
        """Make the planner of settled settings."""
        episodes, policy = (
            (settings.steps or 0) // world.horizon,
            Controller.uniform(world, settings.hidden or 0),
        )
        count = min(max(episodes // EPISODES_PER_LEADER, 1), MAX_LEADERS)
        leaders = take(take(policy, None), np.zeros(1 if settings.optimiser else count, int))
        return Search(leaders, Moments(jnp.zeros(()), policy.centre, policy.centre))

    def explore(self, key: PRNGKeyArray, world: Any, numbers: range) -> tuple["Search", Trajectory]:
        """Take random actions, which size the observations, and then run random policies."""
        keys, first = numbered_keys(key, 3, 3 * numbers.start), -(-len(numbers) // 4)
        report(world, "Exploring", numbers.start, numbers.stop, "episodes")
        uniform = dataclasses.replace(take(self.leaders, 0), random=jnp.ones((), bool))
        episodes = repeat_policy(keys[0], world, uniform, first)
        policies, moments = take(take(uniform, None), np.zeros(first, int)), self.moments
        if rest := len(numbers) - first:
            sized = _counted(moments, observed(world, episodes))
            drawn = _random_policies(keys[1], uniform, sized, rest)
            later = run_each(numbered_keys(keys[2], rest)[None], world, drawn)
            policies, episodes = concatenated(policies, drawn), concatenated(episodes, later)
        seen = observed(world, episodes)
        moments, generic = _counted(moments, seen), None
        if self.policies is not None:
            rows = np.unique(np.arange(ARCHIVE // 4) * len(numbers) * 4 // ARCHIVE)
            further = dataclasses.replace(self, moments=moments)
            return further.archived(*take((policies, seen), rows)), episodes
        if not world.dimension:
            codes = action_codes(world), world.horizon, world.bounds
            generic = GenericFeatures.draw(jax.random.key(0), moments.mean, moments.spread, *codes)
        # In a mixed order, since only the first rows stay.
        rows = np.random.default_rng(0).permutation(ARCHIVE) * len(numbers) // ARCHIVE
        leaders = _first_leaders(keys[1], self.leaders, moments)
        return Search(leaders, moments, *take((policies, seen), rows), generic), episodes

    def archived(self, policies: Controller, seen: Trajectory) -> "Search":
        """Put policies, and an observed episode of each, in the place of the archive's oldest."""
        archive = renewed((self.policies, self.episodes), (policies, seen))
        return dataclasses.replace(self, policies=archive[0], episodes=archive[1])

    def absorb(self, world: Any, episodes: Trajectory) -> "Search":
        """Episodes without their policies teach it nothing."""
        return self

    def reserve(self, episodes: int) -> "Search":
        return self

    def model(self) -> Archive:
        assert self.policies is not None and self.episodes is not None
        return Archive.of(self.policies, self.episodes, self.generic)


class Spent(NamedTuple):
    episodes: Any = 0
    steps: Any = 0

    def on(self, episodes: Trajectory) -> "Spent":
        return Spent(self.episodes + len(episodes.active), self.steps + episodes.active.sum())


@stage()
def run_each(keys: Key[Array, "R M"], world: Any, policies: Controller) -> Trajectory:
    """R episodes of each of M policies, `[R * M]` in all."""
    return merged(world.run(keys, policies))


_counted = kernel()(Moments.after)


@kernel("count")
def _random_policies(
    key: PRNGKeyArray, uniform: Controller, moments: Moments, count: int
) -> Controller:
    def one(key: PRNGKeyArray, gain: Array) -> Controller:
        weights = gain * jax.random.normal(key, uniform.weights.shape)
        parts: Any = {"centre": moments.mean, "spread": moments.spread, "random": ~uniform.random}
        return dataclasses.replace(uniform, weights=weights, **parts)

    return jax.vmap(one)(numbered_keys(key, count), jnp.geomspace(*GAINS, count))


@kernel()
def _first_leaders(key: PRNGKeyArray, blank: Controller, moments: Moments) -> Controller:
    """Policies whose outputs are 0, and whose hidden units already differ."""
    drawn = _random_policies(key, take(blank, 0), moments, len(blank.weights))
    unit = dataclasses.replace(drawn, weights=jax.random.normal(key, drawn.weights.shape))
    slopes, biases, second = unit.layers()
    hidden = jnp.arange(slopes.shape[-1]) >= blank.outputs
    parts = [jax.lax.collapse(x, 1) for x in (slopes * hidden, biases * hidden, 0 * second)]
    return dataclasses.replace(drawn, weights=jnp.concatenate(parts, 1))
