"""The greedy search for pairs in a pool.

Scoring a few anchors against the whole pool gives a shortlist. Pairs are then picked among all of
the shortlist's, until they have become much worse than the first, and the pool is searched again.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from regime_jax._core.batching import anywhere, when
from regime_jax._core.linalg import fold, low_rank_update, safe_divide, safe_sqrt
from regime_jax._core.tracing import kernel, take
from regime_jax.design.meetings import Meetings
from regime_jax.reward import Posterior

ANCHORS = 8
PASSES = 2
SHORTLIST = 64
# A shortlist serves at most this many picks, and only those that score this share of its first.
BLOCK, WORTHWHILE = 32, 0.5
# On the shortlist, further copies of one trajectory count for this much.
COPY_MERIT = 0.25
# The bound on what one bit tells is loosened by this, so that it binds only on foregone labels.
SLACK = 4


class Outlook(NamedTuple):
    """What is known of some pairs' differences in return, before they are labelled.

    Attributes:
        margin: its posterior mean.
        variance: its variance once the pairs that are already picked have their labels.
        influence: its squared covariances with θ at that time, weighted by the stakes.
        information: the label's expected Fisher information about it.
        doubt: the label's variance.
    """

    margin: Float[Array, "*pairs"]
    variance: Float[Array, "*pairs"]
    influence: Float[Array, "*pairs"]
    information: Float[Array, "*pairs"]
    doubt: Float[Array, "*pairs"]

    @property
    def shrinkage(self) -> Float[Array, "*pairs"]:
        """A label lowers any quantity's variance by this times its squared covariance."""
        # One label is one bit, so a foregone one tells nothing, however large the differences are.
        linear = self.information / (1 + self.information * self.variance)
        return jnp.minimum(linear, SLACK * self.doubt * softening(self.variance) ** 2)

    @staticmethod
    def of(margin: Array, before: Array, variance: Array, influence: Array) -> "Outlook":
        """Derive the rest. `before` is the variance before any pair was picked."""
        information = expected_information(margin, before)
        return Outlook(margin, variance, influence, information, information / softening(before))


class Points(NamedTuple):
    """The pool, as the posterior sees it.

    Attributes:
        before: coordinates whose squared distances are the variances before any pair was picked.
        variance: the same now.
        influence: the same for `Outlook.influence`.
        looks: a number that trajectories with the same features share.
        freshness: falls when a trajectory with the same features is picked.
    """

    returns: Float[Array, "M"]
    before: Float[Array, "M D"]
    variance: Float[Array, "M D"]
    influence: Float[Array, "M R"]
    looks: Float[Array, "M"]
    freshness: Float[Array, "M"]

    def outlook(self, anchors: Int[Array, "A"]) -> Outlook:
        """Of each anchor's pair with each trajectory."""
        squares = (
            _distances(each, anchors) for each in (self.before, self.variance, self.influence)
        )
        return Outlook.of(self.returns - self.returns[anchors, None], *squares)


class Picks(NamedTuple):
    """The pairs of one shortlist. Rows from `made` on have no information and no noise."""

    pairs: Int[Array, "B 2"]
    information: Float[Array, "B"]
    noise: Float[Array, "B"]
    made: Int[Array, ""]


@kernel("pairs", "score")
def greedy_pairs(
    key: PRNGKeyArray,
    features: Float[Array, "M *H d"],
    posterior: Posterior,
    stakes: Float[Array, "D R"],
    asked: Int[Array, "n 2"],
    pairs: int,
    score: Callable[[Outlook], Array],
) -> Int[Array, "pairs 2"]:
    """One pair after another, each with the highest score, which must not be negative.

    The columns of `stakes` are the directions of the whitened θ that matter, scaled by how much.
    """
    features, posterior, stakes = jax.lax.stop_gradient((features, posterior, stakes))
    size, flat = len(features), jax.lax.collapse(features - _central_row(features), 1)
    returns, whitened = flat @ posterior.theta.ravel(), flat @ posterior.factor
    looks = jnp.sum(safe_divide(flat, jnp.abs(flat).max(0)) * jnp.cos(np.arange(flat.shape[1])), 1)
    block, leading_copy = min(BLOCK, pairs), _leading_copies(looks)

    def search(state: tuple) -> tuple:
        done, points, met, chosen = state
        anchors = jax.random.randint(jax.random.fold_in(key, done), (ANCHORS,), 0, size)
        # The least used trajectory has a partner that it has not met, if any has.
        anchors = anchors.at[0].set(_places_of_best(-met.uses))
        places = _shortlist(points, met, anchors, leading_copy, score)
        repeats = met.counts(places, places)
        wanted = jnp.minimum(pairs - done, block)
        picks = _pick(take(points, places), jnp.minimum(repeats, repeats.T), score, wanted, block)
        picks, done_now = picks._replace(pairs=places[picks.pairs]), done + picks.made
        return (
            done_now,
            when(done_now < pairs, lambda: _after(points, picks), points),
            met.after(picks.pairs, jnp.arange(block) < picks.made),
            jax.lax.dynamic_update_slice_in_dim(chosen, picks.pairs.astype(int), done, 0),
        )

    points = Points(returns, whitened, whitened, whitened @ stakes, looks, jnp.ones(size))
    met = Meetings.none(size, len(asked) + pairs).after(asked, asked[:, 0] >= 0)
    start = jnp.zeros((), int), points, met, jnp.zeros((pairs + block, 2), int)
    return jax.lax.while_loop(lambda state: anywhere(state[0] < pairs), search, start)[3][:pairs]


def _shortlist(
    points: Points,
    met: Meetings,
    anchors: Int[Array, "A"],
    leading_copy: Bool[Array, "M"],
    score: Callable[[Outlook], Array],
) -> Int[Array, "P"]:
    """The trajectories that are among the best partners of the anchors, or of those partners."""
    size = len(points.returns)
    if size <= SHORTLIST:
        return jnp.arange(size)

    def partners(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        anchors, merits = state
        repeats = met.counts(anchors, jnp.arange(size))
        fresh = points.freshness[anchors, None] * points.freshness
        scores = jnp.where(repeats > 0, -repeats, score(points.outlook(anchors)) * fresh)
        best = _places_of_best(scores)
        # Each anchor's scores count in relation to its best, which keeps the shortlist varied.
        shares = safe_divide(jnp.maximum(scores, 0), scores.max(1, keepdims=True)).max(0)
        merits = jnp.maximum(merits, shares * jnp.where(leading_copy, 1, COPY_MERIT))
        return best, merits.at[jnp.concatenate([anchors, best])].set(2)

    merits = jax.lax.fori_loop(0, PASSES, partners, (anchors, jnp.zeros(size)))[1]
    return jax.lax.top_k(merits.astype(jnp.float32), SHORTLIST)[1]


def _pick(
    points: Points,
    repeats: Float[Array, "P P"],
    score: Callable[[Outlook], Array],
    wanted: Array,
    block: int,
) -> Picks:
    """Pick up to `wanted` pairs of a shortlist, by Sherman–Morrison on its distances."""
    size = len(repeats)
    first = points.outlook(jnp.arange(size))

    def pick(state: tuple) -> tuple:
        _, picks, least, variance, influence, repeats, freshness, (along, towards) = state
        # The last pair's update waits until now: fused with its lookups it is ten times slower.
        along, towards = along - along[:, None], towards - towards[:, None]
        variance = jnp.maximum(variance - along**2, 0)
        influence = jnp.maximum(influence - along * towards, 0)
        seen = first._replace(variance=variance, influence=influence)
        scores = jnp.where(repeats > 0, -repeats, score(seen) * freshness * freshness[:, None])
        place = _places_of_best(scores.ravel())
        one, other = jnp.divmod(place, size)
        best, chosen = scores[one, other], take(seen, (one, other))
        least = jnp.where(picks.made > 0, least, jnp.minimum(best, WORTHWHILE * best))
        taken = (picks.made < wanted) & ~(best < least)
        root = safe_sqrt(chosen.shrinkage)
        along = root * (variance[one] - variance[other]) / 2
        towards = root * (influence[one] - influence[other] - root * chosen.influence * along)
        left = jnp.maximum(1 - chosen.shrinkage * chosen.variance, 1e-6)
        # The less noise decides a label, the more a pair with a like trajectory would echo it.
        noise = softening(jnp.sum((points.before[one] - points.before[other]) ** 2))
        pair = jnp.stack([one, other]).astype(picks.pairs.dtype)
        row = jnp.where(taken, picks.made, block)
        picks = Picks(
            picks.pairs.at[row].set(pair, mode="drop"),
            picks.information.at[row].set(chosen.shrinkage / left, mode="drop"),
            picks.noise.at[row].set(noise, mode="drop"),
            picks.made + taken,
        )
        return (
            taken & (picks.made < wanted),
            picks,
            least,
            variance,
            influence,
            repeats.at[pair, pair[::-1]].add(1),
            freshness * _echoes(points.looks, pair[None], noise[None]),
            (along, towards),
        )

    none = Picks(jnp.zeros((block, 2), int), jnp.zeros(block), jnp.ones(block), jnp.zeros((), int))
    zeros = jnp.zeros(size)
    squares = first.variance, first.influence
    start = wanted > 0, none, zeros[0], *squares, repeats, points.freshness, (zeros, zeros)
    return jax.lax.while_loop(lambda state: state[0], pick, start)[1]


def softening(variance: Array) -> Array:
    """MacKay's κ: for x ~ N(margin, variance), E σ(x) is about σ(κ · margin)."""
    return jax.lax.rsqrt(1 + jnp.pi / 8 * variance)


def expected_information(margin: Array, variance: Array) -> Array:
    """E σ'(x) for x ~ N(margin, variance)."""
    odds = jnp.exp(-jnp.abs(softening(variance) * margin))
    return softening(variance) * odds / (1 + odds) ** 2


def _places_of_best(scores: Array) -> Int[Array, "*batch"]:
    """`argmax` over the last axis, which on CPU is ten times slower than these two passes."""
    best = scores == scores.max(-1, keepdims=True)
    return jnp.max(jnp.where(best, jnp.arange(scores.shape[-1]), 0), -1)


def _central_row(features: Float[Array, "M *H d"]) -> Float[Array, "*H d"]:
    """The median of a few rows. Distances do not depend on it, and only round less near it."""
    return jnp.median(features[:: max(1, len(features) // 15)], 0)


def _distances(points: Float[Array, "M D"], anchors: Int[Array, "A"]) -> Float[Array, "A M"]:
    squares = jnp.sum(points**2, 1)
    return jnp.maximum(squares[anchors, None] + squares - 2 * points[anchors] @ points.T, 0)


def _leading_copies(looks: Float[Array, "M"]) -> Bool[Array, "M"]:
    """Mark up to two trajectories of each look, by hashing."""
    places, bits = jnp.arange(len(looks), dtype=jnp.uint32), (8 * len(looks)).bit_length()
    code = jax.lax.bitcast_convert_type(looks.astype(jnp.float32), jnp.uint32)
    bucket = (code * np.uint32(2654435761) >> (32 - bits)) ^ (places % 2)
    return jnp.zeros(2**bits, jnp.uint32).at[bucket].max(places)[bucket] == places


def _echoes(looks: Array, pairs: Int[Array, "B 2"], noise: Float[Array, "B"]) -> Float[Array, "M"]:
    """The factor by which these pairs lower each trajectory's freshness."""
    alike = looks[pairs.ravel(), None] == looks
    return fold(jnp.multiply, jnp.where(alike, jnp.repeat(noise, 2)[:, None], 1))


def _after(points: Points, picks: Picks) -> Points:
    """Woodbury's update in square-root form, applied to the pool instead of the covariance."""
    whitened, influence = (
        jnp.sqrt(picks.information)[:, None] * (each[picks.pairs[:, 1]] - each[picks.pairs[:, 0]])
        for each in (points.variance, points.influence)
    )
    variance, root = low_rank_update(points.variance, whitened)
    freshness = points.freshness * _echoes(points.looks, picks.pairs, picks.noise)
    return points._replace(
        variance=variance,
        influence=points.influence - (points.variance @ whitened.T) @ (root @ (root.T @ influence)),
        freshness=jnp.maximum(safe_divide(freshness, freshness.max()), 1e-12),
    )
