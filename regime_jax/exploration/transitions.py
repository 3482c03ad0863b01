"""A memory of transitions with a fixed size, and what it predicts near any observation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from regime_jax._core.linalg import safe_divide
from regime_jax._core.neighbours import Index
from regime_jax._core.tracing import concatenated, record, take

# The cells, in standard deviations, among which a point can stand for its neighbours.
CELLS = np.geomspace(4, 0.002, 16)
# A cell's points raise its claim by this power, so that well-trodden regions get finer detail.
CROWDING = 0.4
NEIGHBOURS = 16
# The ridge on a local regression's slopes, as a share of its points' squared distances.
SLOPE_RIDGE = 0.02
SOLVER_STEPS = 8
# Changes are noisy where they scatter this much more, in squares, than their origins do.
NOISY = 4


@record
class Transitions:
    """Steps from `origins` to `origins + changes`. Rows that are not `used` are zero."""

    origins: Float[Array, "*batch n"]
    changes: Float[Array, "*batch n"]
    features: Float[Array, "*batch d"]
    ended: Bool[Array, "*batch"]
    allowed: Bool[Array, "*batch A"] | None
    used: Bool[Array, "*batch"]


def moments(points: Float[Array, "N n"], used: Bool[Array, "N"]) -> tuple[Array, Array]:
    """The used points' centre and standard deviation. An entry that never varies gets 1."""
    # About one of the points, so that a constant entry has no rounding error to magnify.
    first = points[used.argmax()]
    mean = jnp.mean(points - first, 0, where=used[:, None])
    spread = jnp.std(points - first, 0, where=used[:, None])
    return jnp.nan_to_num(first + mean), jnp.where(spread > 0, spread, 1)


def coverage(
    key: PRNGKeyArray, points: Float[Array, "N n"], kinds: Bool[Array, "N"], used: Bool[Array, "N"]
) -> Float[Array, "N"]:
    """How much of the space each point stands for, on a log scale; −∞ if it is a mere copy.

    At each cell size one point stands for each occupied cell. Cells are hashed, not listed, and
    points of different `kinds` never share one.
    """
    keys, bits = jax.random.split(key, 3), (4 * len(points)).bit_length()
    rank = jnp.where(used, 1 + jax.random.uniform(keys[0], used.shape), 0)
    odd = jax.random.bits(keys[1], (points.shape[1] + 1,), jnp.uint32) | 1
    shift = jax.random.uniform(keys[2], points.shape[1:])

    def claim(best: Array, size: Array) -> tuple[Array, None]:
        cells = jnp.floor(points / size + shift).astype(jnp.int32).astype(jnp.uint32)
        bucket = (sum(cells.T * odd[1:, None]) + kinds * odd[0]) >> (32 - bits)
        holders = jnp.zeros(2**bits, rank.dtype).at[bucket].max(rank)
        crowd = jnp.zeros(2**bits, jnp.int32).at[bucket].add(used)
        score = jnp.log(size) + CROWDING * jnp.log(crowd[bucket]) + rank / 4
        return jnp.where(used & (holders[bucket] == rank), jnp.maximum(best, score), best), None

    return jax.lax.scan(claim, jnp.full(len(points), -jnp.inf, float), jnp.asarray(CELLS))[0]


def thinned(key: PRNGKeyArray, old: Transitions, new: Transitions, spread: Array) -> Transitions:
    """As many of both as `old` has room for: those that cover the space best."""
    both = concatenated(new, old)
    scores = coverage(key, both.origins / spread, both.ended, both.used)
    # Copies come last, but are kept while there is room: they average out noise.
    scores = jnp.where(both.used, jnp.maximum(scores, -1e9), -jnp.inf)
    return take(both, jax.lax.top_k(scores, len(old.used))[1])


class Prediction(NamedTuple):
    """What one action does at Q points, from their K nearest transitions.

    Attributes:
        weights: the transitions' shares in an average that is centred on the point.
        noisy: their changes differ by more than their places explain.
        distance: their root mean square distance.
    """

    changes: Float[Array, "Q n"]
    neighbours: Int[Array, "K Q"]
    weights: Float[Array, "K Q"]
    noisy: Bool[Array, "Q"]
    distance: Float[Array, "Q"]


def predict(
    memory: Transitions, points: Float[Array, "Q n"], centre: Array, spread: Array
) -> Prediction:
    """Regress the change of observation on the observation, among each point's neighbours."""
    origins, points = (memory.origins - centre) / spread, (points - centre) / spread
    rows, offsets, squares = neighbourhoods(
        Index.of(origins, memory.used), origins, points, NEIGHBOURS
    )
    found = jnp.isfinite(squares)
    typical = safe_divide(jnp.where(found, squares, 0).sum(0), found.sum(0))
    nearness = normalised(1 / (squares + typical / 10 + 1e-12))
    changes = (memory.changes / spread).T[:, rows]
    change = jnp.sum(regression_weights(offsets, nearness) * changes, 1)
    scatter = jnp.sum(nearness * (changes - change[:, None]) ** 2, (0, 1))
    noisy = scatter > NOISY * jnp.sum(nearness * offsets**2, (0, 1)) + 1e-9
    weights = convex_weights(offsets, nearness)
    return Prediction(change.T * spread, rows, weights, noisy, jnp.sqrt(typical))


def neighbourhoods(
    index: Index, indexed: Float[Array, "M n"], points: Float[Array, "Q n"], count: int
) -> tuple[Int[Array, "K Q"], Float[Array, "n K Q"], Float[Array, "K Q"]]:
    """Each point's nearest rows, with their offsets from it and their squared distances."""
    rows, squares = jax.vmap(lambda point: index.nearest(point, count), out_axes=1)(points)
    offsets = jnp.where(jnp.isfinite(squares), indexed.T[:, rows] - points.T[:, None], 0)
    return rows, offsets, squares


def normalised(weights: Float[Array, "K Q"]) -> Float[Array, "K Q"]:
    return safe_divide(weights, weights.sum(0))


def regression_weights(offsets: Float[Array, "n K Q"], prior: Float[Array, "K Q"]) -> Array:
    """Each neighbour's weight in a linear regression's estimate at offset 0. They sum to 1."""
    mean = jnp.sum(prior * offsets, 1)
    centred = offsets - mean[:, None]
    ridge = SLOPE_RIDGE * jnp.sum(prior * offsets**2, (0, 1))

    def along(direction: Float[Array, "n Q"]) -> Float[Array, "K Q"]:
        return sum(centred * direction[:, None])  # type: ignore[return-value]

    def conjugate_gradient(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction = state
        image = jnp.sum(centred * (prior * along(direction)), 1) + ridge * direction
        square = jnp.sum(residual**2, 0)
        length = safe_divide(square, jnp.sum(direction * image, 0) + 1e-30)
        residual = residual - length * image
        turn = safe_divide(jnp.sum(residual**2, 0), square + 1e-30)
        return solution + length * direction, residual, residual + turn * direction

    steps = min(len(offsets), SOLVER_STEPS)
    slopes = jax.lax.fori_loop(0, steps, conjugate_gradient, (0 * mean, -mean, -mean))[0]
    return prior * (1 + along(slopes))


def convex_weights(offsets: Float[Array, "n K Q"], prior: Float[Array, "K Q"]) -> Array:
    """Probabilities near `prior` whose mean offset is about 0.

    Weights by distance alone would round a small step down to none.
    """

    def tilt(_: Array, weights: Array) -> Array:
        return normalised(jnp.maximum(regression_weights(offsets, weights), 0))

    return jax.lax.fori_loop(0, 3, tilt, prior)
