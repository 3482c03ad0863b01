"""What is learned about continuous states: the samples themselves.

The model is a finite linear MDP whose states at each step are the K that were sampled there.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from regime_jax._core.linalg import safe_divide
from regime_jax._core.tracing import record, static
from regime_jax.exploration.optimism import RELATIVE_RIDGE
from regime_jax.exploration.regression import regress, repair
from regime_jax.mdp.finite import MDP

# The size of a feature that has only been 0. Its first other value then calls for a new plan.
LEAST_SIZE = 1e-8


@record
class Samples:
    """Room for K episodes, of which `used` are filled. The rest are zero, and have no effect.

    Attributes:
        basis: every action's basis at each sampled state; its first d rows are reward features.
        active: false once an episode is over.
    """

    basis: Float[Array, "H r A K"]
    actions: Int[Array, "H K"]
    active: Bool[Array, "H K"]
    used: Int[Array, ""]
    dimension: int = static()

    @staticmethod
    def empty(*, horizon: int, rank: int, actions: int, room: int, dimension: int) -> "Samples":
        return Samples(
            jnp.zeros((horizon, rank, actions, room)),
            jnp.zeros((horizon, room), jnp.int32),
            jnp.zeros((horizon, room), bool),
            jnp.zeros((), jnp.int32),
            dimension,
        )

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
        return Samples(
            write(self.basis, basis.transpose(1, 3, 2, 0)),
            write(self.actions, actions.T),
            write(self.active, active.T),
            self.used + len(actions),
            self.dimension,
        )

    def visits(self) -> Float[Array, "H A K"]:
        """1 for the action that was taken at each sample."""
        return jax.nn.one_hot(self.actions, self.basis.shape[2], axis=1) * self.active[:, None]

    def taken(self) -> Float[Array, "H r K"]:
        return jnp.take_along_axis(self.basis, self.actions[:, None, None], 2, mode="clip")[:, :, 0]

    def prior(self, ridge: Float[Array, ""] | None) -> Float[Array, "r r"]:
        """Λ before any episode. By default, from each feature's largest size so far."""
        if ridge is not None:
            return ridge * jnp.eye(self.basis.shape[1])
        sizes = jnp.abs(self.basis).max((0, 2, 3), initial=LEAST_SIZE)
        own, extra = sizes[: self.dimension], sizes[self.dimension :]
        # A tile that was barely touched must not be magnified to the size of the others.
        extra = jnp.maximum(extra, jnp.median(extra)) if len(extra) else extra
        return jnp.diag(RELATIVE_RIDGE * jnp.concatenate([own, extra]) ** 2)

    def model(self, ridge: Float[Array, ""] | None = None, repaired: bool = True) -> MDP:
        dynamics, widths = regress(self.basis, self.visits(), self.taken(), self.prior(ridge))
        if repaired:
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
