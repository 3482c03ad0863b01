"""Visit counts: what is learned about a tabular MDP."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from regime_jax._core.linalg import safe_divide
from regime_jax._core.tracing import record, static
from regime_jax.exploration.optimism import RELATIVE_RIDGE
from regime_jax.mdp.dynamics import Dense, Sparse
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.rollouts import Trajectory

EMPTY = -1


@record
class Counts:
    """How often each transition was seen, pooled over the steps when T is 1.

    Attributes:
        successors: the next states seen so far, for a sparse model. None for a dense one.
        features: the known reward features, or, if `observed`, the sum of those that were seen.
        observed: outcomes decide the features, so their expectations would give the dynamics away.
    """

    counts: Float[Array, "T W A S"]
    successors: Int[Array, "T W A S"] | None
    starts: Float[Array, "S"]
    features: Float[Array, "T d A S"]
    terminal: Bool[Array, "S"] | None
    horizon: int = static()
    observed: bool = static(default=False)

    @staticmethod
    def empty(
        features: Float[Array, "T d A S"],
        horizon: int,
        *,
        pooled: bool,
        width: int | None,
        terminal: Bool[Array, "S"] | None = None,
        observed: bool = False,
    ) -> "Counts":
        """No data yet. `width` is the most successors that a pair has; None is a dense table."""
        _, dimension, actions, states = features.shape
        steps = 1 if pooled else horizon
        counts = jnp.zeros((steps, width or states, actions, states))
        successors = None if width is None else jnp.full(counts.shape, EMPTY, jnp.int32)
        if observed:
            features = jnp.zeros((steps, dimension, actions, states))
        return Counts(counts, successors, jnp.zeros(states), features, terminal, horizon, observed)

    def add(self, trajectories: Trajectory) -> "Counts":
        """Count a batch `[K, ...]` of episodes."""
        states, reached = trajectories.states[:, :-1], trajectories.states[:, 1:]
        steps = jnp.arange(self.horizon) % len(self.counts)
        pair = (trajectories.actions, states)
        successors, slots = self.successors, reached
        if successors is not None:
            successors, slots = _place(successors, steps, *pair, reached)
        features = self.features
        if self.observed:
            features = features.at[steps, :, *pair].add(trajectories.features)
        return dataclasses.replace(
            self,
            counts=self.counts.at[steps, slots, *pair].add(1),
            successors=successors,
            starts=self.starts.at[states[:, 0]].add(1),
            features=features,
        )

    def model(self, ridge: Float[Array, ""] | None, repaired: bool) -> MDP:
        """The observed frequencies, in which an untried action stays where it is.

        Unrepaired, it is the ridge regression on one-hot features, whose rows sum to under 1.
        """
        visits = self.counts.sum(1, keepdims=True)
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
        return MDP(
            dynamics,
            self._mean_features(visits) if self.observed else self.features,
            safe_divide(self.starts, self.starts.sum()),
            self.horizon,
            terminal=self.terminal,
            widths=jax.lax.rsqrt(shrunk[:, 0]),
        )

    def _mean_features(self, visits: Float[Array, "T 1 A S"]) -> Float[Array, "T d A S"]:
        # An untried action gets a typical step's features: zeros would make it free of cost.
        running = 1 if self.terminal is None else ~self.terminal
        typical = safe_divide(self.features.sum((0, 2, 3)), jnp.sum(visits * running))
        means = self.features / jnp.maximum(visits, 1)
        return jnp.where(visits > 0, means, typical[:, None, None]) * running


def _place(
    successors: Int[Array, "T W A S"], steps: Array, actions: Array, states: Array, reached: Array
) -> tuple[Int[Array, "T W A S"], Int[Array, "K H"]]:
    """Find each next state's slot in its pair's list, and list the new ones.

    Slot by slot, the transitions that still lack one compete for it if it is empty.
    """
    width = successors.shape[1]

    def fill(slot: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        table, slots = carry
        where = (steps, slot, actions, states)
        claims = (slots == width) & (table[where] == EMPTY)
        table = table.at[where].max(jnp.where(claims, reached, EMPTY))
        return table, jnp.where(table[where] == reached, slot, slots).astype(slots.dtype)

    return jax.lax.fori_loop(0, width, fill, (successors, jnp.full_like(reached, width)))
