"""The planner for tables: visit counts, explored by Algorithm 4 on one-hot features."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.centring import medians
from regime_jax._core.linalg import fold, safe_divide
from regime_jax._core.progress import report
from regime_jax._core.tracing import kernel, record, scan, static, take
from regime_jax.exploration.batches import Batch, explore_in_batches
from regime_jax.exploration.offsets import divided_offset, updated_offset
from regime_jax.exploration.optimism import RELATIVE_RIDGE, Optimism, Optimist, episode_noise
from regime_jax.interfaces import Trajectory
from regime_jax.mdp.caution import unseen_share
from regime_jax.mdp.dynamics import Dense, Sparse, at, linear_scores
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.passes import solve
from regime_jax.mdp.rollouts import Path, episodes_along

EMPTY = -1


@record
class Counts:
    """How often each transition was seen, pooled over the steps when T is 1.

    Attributes:
        successors: the next states seen so far, for a sparse model. None for a dense one.
        features: the known reward features, or, if `observed`, the sum of those that were seen.
        observed: outcomes decide the features, so their expectations would give the dynamics away.
        spaces: those of a Python environment. Its successor lists grow, its allowed actions are
            learned, and its ended episodes rest in one more state, the last.
        offset: what `features` leave out at each step.
        batch: what exploring continues from.
    """

    counts: Float[Array, "T W A S"]
    successors: Int[Array, "T W A S"] | None
    starts: Float[Array, "S"]
    features: Float[Array, "T d A S"]
    terminal: Bool[Array, "S"] | None
    horizon: int = static()
    observed: bool = static(default=False)
    optimism: Optimism | None = None
    allowed: Bool[Array, "A S"] | None = None
    spaces: Any = None
    offset: Float[Array, "T d"] | None = None
    batch: Batch | None = None

    @staticmethod
    def empty(
        features: Float[Array, "T d A S"],
        optimism: Optimism,
        *,
        pooled: bool,
        width: int | None,
        terminal: Bool[Array, "S"] | None = None,
        observed: bool = False,
        **rest: Any,
    ) -> "Counts":
        """No data yet. `width` is the most successors that a pair has; None is a dense table."""
        _, dimension, actions, states = features.shape
        steps = 1 if pooled else optimism.horizon
        counts = jnp.zeros((steps, width or states, actions, states))
        successors = None if width is None else jnp.full(counts.shape, EMPTY, jnp.int32)
        if observed:
            features = jnp.zeros((steps, dimension, actions, states))
        tables = (counts, successors, jnp.zeros(states), features, terminal)
        return Counts(*tables, optimism.horizon, observed, optimism, **rest)

    def explore(self, key: PRNGKeyArray, world: Any, numbers: range) -> tuple["Counts", Trajectory]:
        if world.traced:
            counts, path = explore_in_batches(key, world, numbers, self, Counts._optimist)
            episodes = episodes_along(world, path)
            # The features carry gradients, which the loop does not.
            known: Any = {"features": self._features_with(episodes), "offset": self.offset}
            return dataclasses.replace(counts, optimism=self.optimism, **known), episodes
        # A Python environment's steps cost more than plans do, so each episode gets a new one.
        roll = world.roller()

        def episode(counts: Counts, inputs: tuple[Any, Any]) -> tuple[Counts, Trajectory]:
            report(world, "Exploring", inputs[1], numbers.stop, "episodes")
            trajectory = roll(inputs[0], counts._optimist())
            return counts.absorb(world, take(trajectory, None)), trajectory

        inputs = episode_noise(key, world, numbers), np.arange(numbers.start, numbers.stop)
        return scan(False, episode, self, inputs)

    @kernel()
    def _optimist(self) -> Optimist:
        counts = jax.lax.stop_gradient(self)
        model = counts._model(repaired=False)
        widths = model.widths
        assert counts.optimism is not None and widths is not None
        return counts.optimism.plan(
            model.states,
            lambda step, values: (model.backup(step, values), at(widths, step)),
            self.terminal,
            self.allowed,
        )

    def absorb(self, world: Any, episodes: Trajectory) -> "Counts":
        if self.spaces is None or world.traced:
            return self._added(episodes)
        added, full = self._added_from_python(episodes)
        if not full:
            return added
        # How many successors a pair has is not known beforehand, so the lists grow when one fills.
        assert self.successors is not None
        checks.storage("the lists of successors", 4, *self.counts.shape)
        room = [(0, 0), (0, self.counts.shape[1]), (0, 0), (0, 0)]
        lists = jnp.pad(self.successors, room, constant_values=EMPTY)
        wider = dataclasses.replace(self, counts=jnp.pad(self.counts, room), successors=lists)
        return wider.absorb(world, episodes)

    def reserve(self, episodes: int) -> "Counts":
        return self

    @kernel()
    def _added_from_python(self, episodes: Trajectory) -> tuple["Counts", Bool[Array, ""]]:
        assert episodes.terminated is not None
        last = episodes.active[:, -1] & ~episodes.terminated
        real = jnp.c_[episodes.active, last]
        real = real if episodes.cut is None else real | episodes.cut[:, None]
        states = jnp.where(real, episodes.states, len(self.starts) - 1)
        offset = updated_offset(self.offset, episodes, first=~self.starts.any())
        added = dataclasses.replace(self, offset=offset)
        added = added._added(dataclasses.replace(episodes, states=states))
        if episodes.allowed is not None:
            known = jnp.ones(self.counts.shape[2:], bool) if self.allowed is None else self.allowed
            allowed = known.T.at[states[:, :-1]].set(episodes.allowed).T
            added = dataclasses.replace(added, allowed=allowed)
        return added, added.counts[:, -1].any()

    def _added(self, episodes: Trajectory) -> "Counts":
        ran = jnp.ones(len(episodes.actions), bool)
        if episodes.cut is not None:
            ran = episodes.active | ~episodes.cut[:, None]
        counted = self.counted(episodes, ran)
        return dataclasses.replace(counted, features=self._features_with(episodes))

    def counted(self, paths: Path | Trajectory, ran: Bool[Array, "K *H"]) -> "Counts":
        """Add the transitions of the episodes, or of the steps, that `ran`."""
        states, reached, ran = paths.states[:, :-1], paths.states[:, 1:], ran.reshape(len(ran), -1)
        steps, pair = jnp.arange(self.horizon) % len(self.counts), (paths.actions, states)
        successors, slots, weights = self.successors, reached, ran.astype(self.counts.dtype)
        if successors is not None:
            successors, slots = _place(successors, steps, *pair, reached, ran)
        return dataclasses.replace(
            self,
            counts=self.counts.at[steps, slots, *pair].add(weights),
            successors=successors,
            starts=self.starts.at[states[:, 0]].add(weights[:, 0]),
        )

    @kernel()
    def pessimistic(self, pessimism: Any) -> MDP:
        """The model for logs."""
        model = self.model()
        unseen = unseen_share(self.counts.sum(1), pessimism) * model.running
        return dataclasses.replace(model, unseen=unseen)

    def _features_with(self, episodes: Trajectory) -> Float[Array, "T d A S"]:
        if not self.observed:
            return self.features
        steps = jnp.arange(self.horizon) % len(self.counts)
        seen = episodes.less(self.offset) * episodes.active[..., None]
        return self.features.at[steps, :, episodes.actions, episodes.states[:, :-1]].add(seen)

    @kernel()
    def model(self) -> MDP:
        assert self.optimism is not None
        return self._model(repaired=not self.optimism.paper)

    @kernel()
    def unexplored_value(self, model: MDP, theta: Float[Array, "*H d"]) -> Float[Array, ""]:
        """What the best policy would gain if each untried action led to the best of rewards.

        From there on, every step is credited with more than any step has yet been seen to pay.
        """
        untried = self.counts.sum(1) == 0
        untried = untried if self.terminal is None else untried & ~self.terminal
        rewards = linear_scores(theta, model.feature_table)
        best = 2 * rewards.max() - rewards.min()
        left = jnp.arange(self.horizon, 0, -1)[:, None, None]
        hopes = jnp.where(untried, jnp.maximum(best, best * left), rewards)
        # An untried action stays in place, so its credit must end the episode to count once.
        dynamics: Any = model.dynamics
        table = dynamics.probabilities * ~untried[:, None]
        dynamics = dataclasses.replace(dynamics, probabilities=table)
        hoped = solve(dataclasses.replace(self.model(), dynamics=dynamics), hopes)[0]
        return jnp.maximum(hoped - solve(model, rewards)[0], 0) * untried.any()

    def _model(self, repaired: bool) -> MDP:
        """The observed frequencies, in which an untried action stays where it is.

        Unrepaired, it is the ridge regression on one-hot features, whose rows sum to under 1.
        """
        assert self.optimism is not None
        visits, ridge = self.counts.sum(1, keepdims=True), self.optimism.ridge
        shrunk = visits + (RELATIVE_RIDGE if ridge is None else ridge)
        here = jnp.arange(len(self.starts), dtype=jnp.int32)
        if repaired:
            slots = jnp.arange(self.counts.shape[1])[:, None, None]
            stay = slots == (here if self.successors is None else 0)
            table = jnp.where(visits > 0, self.counts / jnp.maximum(visits, 1), stay)
        else:
            table = self.counts * (1 / shrunk)
        dynamics: Dense | Sparse = Dense(table)
        if self.successors is not None:
            dynamics = Sparse(jnp.where(self.successors == EMPTY, here, self.successors), table)
        features, offset = (
            self._mean_features(visits) if self.observed else self.features,
            self.offset,
        )
        if self.spaces is not None and offset is not None:
            assert self.terminal is not None
            earned, offset = divided_offset(offset, ended=(visits * self.terminal).any())
            features += earned[:, :, None, None] * ~self.terminal
        return MDP(
            dynamics,
            features,
            safe_divide(self.starts, self.starts.sum()),
            self.horizon,
            terminal=self.terminal,
            widths=jax.lax.rsqrt(shrunk[:, 0]),
            allowed=self.allowed,
            spaces=self.spaces,
            offset=offset,
        )

    def _mean_features(self, visits: Float[Array, "T 1 A S"]) -> Float[Array, "T d A S"]:
        # An untried action gets a typical step's features: zeros would make it free of cost.
        running = True if self.terminal is None else ~self.terminal
        means = self.features / jnp.maximum(visits, 1)
        tried = jnp.broadcast_to((visits > 0) & running, visits.shape).ravel()
        typical = medians(jnp.moveaxis(means, 1, -1).reshape(len(tried), -1), tried)[0]
        return jnp.where(visits > 0, means, typical[:, None, None]) * running


def _place(
    successors: Int[Array, "T W A S"],
    steps: Int[Array, "H"],
    actions: Int[Array, "K H"],
    states: Int[Array, "K H"],
    reached: Int[Array, "K H"],
    wanted: Bool[Array, "K #H"],
) -> tuple[Int[Array, "T W A S"], Int[Array, "K H"]]:
    """Find each next state's slot in its pair's list, and list the new ones that are `wanted`.

    A list is in the order of first arrival, however the episodes are batched. A state that finds
    its list full gets the slot W.
    """
    width = successors.shape[1]
    # Above every state's number, and highest for the earliest transition.
    claims = successors.shape[-1] + jnp.arange(reached.size, 0, -1, jnp.int32).reshape(states.shape)

    def looked_up(table: Array) -> tuple[Array, Array, Array]:
        """The table, each transition's own or first empty slot, and whether it is empty."""
        lists = jnp.moveaxis(table[steps, :, actions, states], -1, 0)
        numbers = jnp.arange(width, dtype=jnp.int32)[:, None, None]
        fits = (lists == reached) | (lists == EMPTY)
        slots = fold(jnp.minimum, jnp.where(fits, numbers, width))
        return table, slots, wanted & (slots < width) & fold(jnp.logical_and, lists != reached)

    def fill(found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        table, slots, new = found
        where = (steps, jnp.where(new, slots, width), actions, states)
        table = table.at[where].max(claims, mode="drop")
        won = jnp.where(table[where] == claims, reached, claims.max())
        return looked_up(table.at[where].min(won.astype(table.dtype), mode="drop"))

    return jax.lax.while_loop(lambda found: found[2].any(), fill, looked_up(successors))[:2]
