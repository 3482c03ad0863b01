"""The ridge planner for continuous states, which keeps the samples themselves.

The model is a finite linear MDP whose states at each step are the K that were sampled there.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from regime_jax._core.linalg import safe_divide
from regime_jax._core.tracing import kernel, record, static, take
from regime_jax.exploration.continuous import Progress, basis_along, explore_by_sampling
from regime_jax.exploration.optimism import RELATIVE_RIDGE, Optimism, episode_noise
from regime_jax.exploration.regression import (
    covariance_factor,
    regress,
    repair,
)
from regime_jax.interfaces import Trajectory
from regime_jax.mdp.caution import Confidence
from regime_jax.mdp.finite import MDP
from regime_jax.worlds.simulator import Simulator

# The size of a feature that has only been 0. Its first other value then calls for a new plan.
LEAST_SIZE = 1e-8


@record
class Samples:
    """Room for K episodes, of which `used` are filled. The rest are zero, and have no effect.

    Attributes:
        basis: every action's basis at each sampled state; its first d rows are reward features.
        active: false once an episode is over.
        state: what exploring continues from.
    """

    basis: Float[Array, "H r A K"]
    actions: Int[Array, "H K"]
    active: Bool[Array, "H K"]
    used: Int[Array, ""]
    dimension: int = static()
    optimism: Optimism = None  # type: ignore[assignment]
    state: Progress | None = None

    @staticmethod
    def empty(simulator: Simulator, optimism: Optimism) -> "Samples":
        horizon = simulator.horizon
        return Samples(
            jnp.zeros((horizon, simulator.basis_size, simulator.actions, 0)),
            jnp.zeros((horizon, 0), jnp.int32),
            jnp.zeros((horizon, 0), bool),
            jnp.zeros((), jnp.int32),
            simulator.dimension,
            optimism,
        )

    def explore(
        self, key: PRNGKeyArray, world: Simulator, numbers: range
    ) -> tuple["Samples", Trajectory]:
        samples = self.reserve(len(numbers))
        progress = self.state or Progress.initial(self.basis.shape[1], world.horizon)
        # The choices carry no gradient. What is learned from the episodes does.
        known = jax.lax.stop_gradient((world, dataclasses.replace(samples, state=None), progress))
        progress, episodes = explore_by_sampling(*known, episode_noise(key, world, numbers))
        return dataclasses.replace(samples.absorb(world, episodes), state=progress), episodes

    def absorb(self, world: Simulator, episodes: Trajectory) -> "Samples":
        """Beyond the room that was reserved, new episodes take the place of the latest ones."""
        episodes = take(episodes, slice(self.room))
        return self.add(basis_along(world, episodes), episodes.actions, episodes.active)

    def reserve(self, episodes: int) -> "Samples":
        return self.resized(self.room + episodes)

    @property
    def room(self) -> int:
        return self.actions.shape[-1]

    def resized(self, room: int) -> "Samples":
        """The first `room` episodes, padded with empty ones."""

        def resize(table: Array) -> Array:
            padding = [(0, 0)] * (table.ndim - 1) + [(0, max(0, room - self.room))]
            return jnp.pad(table[..., :room], padding)

        basis, actions, active = map(resize, (self.basis, self.actions, self.active))
        return dataclasses.replace(self, basis=basis, actions=actions, active=active)

    def add(
        self, basis: Float[Array, "K H A r"], actions: Int[Array, "K H"], active: Bool[Array, "K H"]
    ) -> "Samples":
        """Fill in a batch of episodes, for which there must be room."""

        def write(table: Array, rows: Array) -> Array:
            rows = rows.astype(table.dtype)
            return jax.lax.dynamic_update_slice_in_dim(table, rows, self.used, table.ndim - 1)

        basis = jnp.where(active[..., None, None], basis, 0)
        return dataclasses.replace(
            self,
            basis=write(self.basis, basis.transpose(1, 3, 2, 0)),
            actions=write(self.actions, actions.T),
            active=write(self.active, active.T),
            used=jnp.minimum(self.used + len(actions), self.room),
        )

    def visits(self) -> Float[Array, "H A K"]:
        """1 for the action that was taken at each sample."""
        return jax.nn.one_hot(self.actions, self.basis.shape[2], axis=1) * self.active[:, None]

    def pessimistic(self, pessimism: Any) -> MDP:
        """The model for logs, whose plans allow at any state for how little they show there."""
        prior, steps = self.prior(), jnp.arange(len(self.basis))
        after = jax.lax.map(lambda taken: covariance_factor(taken @ taken.T + prior), self.taken())
        confidence = Confidence(covariance_factor(prior), after, jnp.asarray(pessimism))
        unseen = jax.vmap(confidence.unseen)(steps, jax.lax.collapse(self.basis, 2).mT)
        unseen = unseen.reshape(self.basis[:, 0].shape)
        return dataclasses.replace(self.model(), unseen=unseen, confidence=confidence)

    def taken(self) -> Float[Array, "H r K"]:
        return jnp.take_along_axis(self.basis, self.actions[:, None, None], 2, mode="clip")[:, :, 0]

    def prior(self) -> Float[Array, "r r"]:
        """Λ before any episode. By default, from each feature's largest size so far."""
        if self.optimism.ridge is not None:
            return self.optimism.ridge * jnp.eye(self.basis.shape[1])
        sizes = jnp.abs(self.basis).max((0, 2, 3), initial=LEAST_SIZE)
        own, extra = sizes[: self.dimension], sizes[self.dimension :]
        # A tile that was barely touched must not be magnified to the size of the others.
        extra = jnp.maximum(extra, jnp.median(extra)) if len(extra) else extra
        return jnp.diag(RELATIVE_RIDGE * jnp.concatenate([own, extra]) ** 2)

    @kernel()
    def model(self) -> MDP:
        dynamics, widths = regress(self.basis, self.visits(), self.taken(), self.prior())
        if not self.optimism.paper:
            # Ended episodes carry no mass on, so they must not be handed any.
            arrivals = self.active.astype(float)
            dynamics = repair(dynamics, self.basis, arrivals, mass=arrivals)
        filled = (jnp.arange(self.room) < self.used).astype(float)
        return MDP(
            dynamics,
            self.basis[:, : self.dimension],
            safe_divide(filled, filled.sum()),
            len(self.basis),
            basis_table=None if self.basis.shape[1] == self.dimension else self.basis,
            widths=widths,
            sampled=True,
        )
