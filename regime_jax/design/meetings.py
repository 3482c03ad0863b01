"""Which trajectories of a pool have been paired, in memory that is linear in the pool."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# A trajectory's partners are counted in at least this many classes.
CLASSES = 64


class Meetings(NamedTuple):
    """How often each trajectory has met those of each class: their number modulo the classes.

    A pair that has not met may thus seem to have. There are so many classes that the least used
    trajectory always has an empty one, or else each trajectory is a class of its own.
    """

    by_class: Float[Array, "M classes"]
    uses: Int[Array, "M"]

    @staticmethod
    def none(size: int, pairs: int) -> "Meetings":
        """Make room for this many pairs among `size` trajectories."""
        classes = min(size, max(CLASSES, 8 * pairs // size))
        return Meetings(jnp.zeros((size, classes)), jnp.zeros(size, int))

    def after(self, pairs: Int[Array, "n 2"], counted: Bool[Array, "n"]) -> "Meetings":
        classes = pairs[:, ::-1] % self.by_class.shape[1]
        by_class = self.by_class.at[pairs, classes].add(counted[:, None])
        return Meetings(by_class, self.uses.at[pairs].add(counted[:, None]))

    def counts(self, some: Int[Array, "A"], others: Int[Array, "B"]) -> Float[Array, "A B"]:
        """At least how often each pair has met. A trajectory has met itself infinitely often."""
        counts = self.by_class[some][:, others % self.by_class.shape[1]]
        return jnp.where(some[:, None] == others, jnp.inf, counts)
