"""Approximate nearest neighbours with fixed shapes, for use under `jit` and `vmap`.

Points are cut into equal blocks by median splits, as in a k-d tree. A query is compared with the
points of the few blocks that are nearest to it.
"""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from regime_jax._core.tracing import record

BLOCK = 32
PROBES = 6
# Where the unused rows lie. Points are in standard deviations, and its square is still finite.
FAR = 1e9


@record
class Index:
    """Blocks of points, each with its bounding box. `rows` says where each point came from."""

    points: Float[Array, "blocks n BLOCK"]
    rows: Int[Array, "M"]
    lowest: Float[Array, "n blocks"]
    highest: Float[Array, "n blocks"]

    @staticmethod
    def of(points: Float[Array, "M n"], used: Bool[Array, "M"]) -> "Index":
        """Index the `used` points. M is a power of two, and at least `BLOCK`."""
        chex.assert_equal_shape_prefix([points, used], 1)
        count, levels = len(points), (len(points) // BLOCK).bit_length() - 1

        def split(level: Array, rows: Array) -> Array:
            part, own, live = jnp.arange(count) // (count >> level), points[rows], used[rows, None]
            lowest = jax.ops.segment_min(jnp.where(live, own, FAR), part, count // BLOCK)
            extent = jax.ops.segment_max(jnp.where(live, own, -FAR), part, count // BLOCK) - lowest
            axis = extent.argmax(1)[part]
            along = (own[jnp.arange(count), axis] - lowest[part, axis]) / (
                extent[part, axis] + 1e-9
            )
            # One sort orders every part, with its unused rows last.
            return jax.lax.sort_key_val(2 * part + jnp.where(live[:, 0], along, 1.5), rows)[1]

        rows = jax.lax.fori_loop(0, levels, split, jnp.arange(count, dtype=jnp.int32))
        live = used[rows].reshape(-1, 1, BLOCK)
        blocks = jnp.where(live, points[rows].reshape(-1, BLOCK, points.shape[1]).mT, FAR)
        return Index(blocks, rows, blocks.min(2).T, jnp.where(live, blocks, -FAR).max(2).T)

    def nearest(
        self, query: Float[Array, "n"], count: int
    ) -> tuple[Int[Array, "count"], Float[Array, "count"]]:
        """The rows of the nearest points and their squared distances, infinite if too few exist."""
        below, above = self.lowest - query[:, None], query[:, None] - self.highest
        # Many boxes may touch the query, so the distance to their centres breaks ties.
        boxes = sum(jnp.maximum(jnp.maximum(below, above), 0) ** 2 + 0.01 * (below - above) ** 2)
        blocks = jax.lax.top_k(-boxes, min(PROBES, len(self.points)))[1]
        squares = sum((self.points[blocks].swapaxes(0, 1) - query[:, None, None]) ** 2)
        found, places = jax.lax.top_k(-jnp.ravel(squares), count)
        rows = self.rows[blocks[places // BLOCK] * BLOCK + places % BLOCK]
        return rows, jnp.where(-found < FAR, -found, jnp.inf)
