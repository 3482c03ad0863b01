"""The greedy search for pairs in a pool. It scores a few anchors against the pool at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from regime_jax._core.keys import philox
from regime_jax._core.linalg import safe_divide, safe_sqrt
from regime_jax._core.tracing import kernel
from regime_jax.reward import Posterior

ANCHORS = 8
PASSES = 2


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
        return jnp.minimum(linear, self.doubt * softening(self.variance) ** 2)


class Points(NamedTuple):
    """The pool, in coordinates whose squared distances are these fields of an `Outlook`."""

    variance: Float[Array, "M D"]
    influence: Float[Array, "M R"]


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
    # Trajectories with the same features look alike to the reward, and share this number.
    looks = jnp.sum(safe_divide(flat, jnp.abs(flat).max(0)) * jnp.cos(np.arange(flat.shape[1])), 1)

    def outlook(points: Points, anchors: Int[Array, "A"]) -> Outlook:
        margin = returns - returns[anchors, None]
        before = _distances(whitened, anchors)
        information = expected_information(margin, before)
        variance, influence = (_distances(each, anchors) for each in points)
        return Outlook(margin, variance, influence, information, information / softening(before))

    def pick(state: tuple, inputs: tuple[Array, Array]) -> tuple[tuple, None]:
        (points, chosen, uses, freshness), (place, anchors) = state, inputs

        def best_partners(_: Array, found: tuple) -> tuple:
            anchors, rows = found[1], jnp.arange(ANCHORS)
            seen, repeats = outlook(points, anchors), _repeats(chosen, anchors, size)
            fresh = freshness[anchors, None] * freshness
            scores = jnp.where(repeats > 0, -repeats, score(seen) * fresh)
            partners = _places_of_best(scores)
            return anchors, partners, scores[rows, partners], seen.shrinkage[rows, partners]

        # The least used trajectory has a partner that it has not met, if any has.
        anchors, blank = anchors.at[0].set(_places_of_best(-uses)), jnp.zeros(ANCHORS)
        first, second, scores, shrinkage = jax.lax.fori_loop(
            0, PASSES, best_partners, (anchors, anchors, blank, blank)
        )
        best = scores.argmax()
        pair = jnp.stack([first[best], second[best]])
        points = _after(points, pair, shrinkage[best])
        # The less noise decides a label, the more a pair with a like trajectory would echo it.
        noise = softening(jnp.sum((whitened[pair[1]] - whitened[pair[0]]) ** 2))
        freshness *= jnp.prod(jnp.where(looks[pair, None] == looks, noise, 1), 0)
        state = (points, chosen.at[place].set(pair), uses.at[pair].add(1))
        return (*state, freshness / freshness.max()), None

    start = (
        Points(whitened, whitened @ stakes),
        jnp.concatenate([asked.astype(int), jnp.full((pairs, 2), -1)]),
        jnp.zeros(size, int).at[asked].add(asked >= 0),
        jnp.ones(size),
    )
    anchors = jax.random.randint(philox(key), (pairs, ANCHORS), 0, size)
    return jax.lax.scan(pick, start, (len(asked) + jnp.arange(pairs), anchors))[0][1][len(asked) :]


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


def _repeats(chosen: Int[Array, "n 2"], anchors: Int[Array, "A"], size: int) -> Float[Array, "A M"]:
    """How often each anchor has met each trajectory. It has met itself infinitely often."""
    met = (chosen.reshape(-1, 1) == anchors).astype(float)
    counts = jnp.zeros((size, len(anchors))).at[chosen[:, ::-1].ravel()].add(met).T
    return jnp.where(anchors[:, None] == jnp.arange(size), jnp.inf, counts)


def _after(points: Points, pair: Int[Array, "2"], shrinkage: Float[Array, ""]) -> Points:
    """Sherman–Morrison in square-root form, applied to the pool instead of the covariance."""
    whitened, influence = (each[pair[1]] - each[pair[0]] for each in points)
    along = shrinkage * (points.variance @ whitened)[:, None]
    root = safe_sqrt(1 - shrinkage * whitened @ whitened)
    return Points(
        points.variance - along / (1 + root) * whitened, points.influence - along * influence
    )
