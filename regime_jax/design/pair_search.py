"""The greedy search for pairs in a pool. It scores a few anchors against the pool at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from regime_jax.linalg import safe_sqrt
from regime_jax.reward import Posterior
from regime_jax.tracing import kernel

ANCHORS = 8
PASSES = 3


class Outlook(NamedTuple):
    """What is known of some pairs' differences in return, before they are labelled.

    Attributes:
        margin: its posterior mean.
        variance: its variance once the pairs that are already picked have their labels.
        influence: the sum of its squared covariances with the targets' values, at that time.
        information: the label's expected Fisher information about it.
    """

    margin: Float[Array, "*pairs"]
    variance: Float[Array, "*pairs"]
    influence: Float[Array, "*pairs"]
    information: Float[Array, "*pairs"]

    @property
    def shrinkage(self) -> Float[Array, "*pairs"]:
        """A label lowers any quantity's variance by this times its squared covariance."""
        return self.information / (1 + self.information * self.variance)


class Points(NamedTuple):
    """The pool, in coordinates whose squared distances are the `Outlook`'s fields of these names."""

    variance: Float[Array, "M D"]
    influence: Float[Array, "M R"]


@kernel("pairs", "score")
def greedy_pairs(
    key: PRNGKeyArray,
    features: Float[Array, "M *H d"],
    posterior: Posterior,
    targets: Float[Array, "K *H d"],
    asked: Int[Array, "n 2"],
    pairs: int,
    score: Callable[[Outlook], Array],
) -> Int[Array, "pairs 2"]:
    """One pair after another, each with the highest score, which must not be negative."""
    features, posterior, targets = jax.lax.stop_gradient((features, posterior, targets))
    size, centred = len(features), _centred(features)
    returns, whitened = centred @ posterior.theta.ravel(), centred @ posterior.factor

    def outlook(points: Points, anchors: Int[Array, "A"]) -> Outlook:
        margin = returns - returns[anchors, None]
        information = expected_information(margin, _distances(whitened, anchors))
        variance, influence = (_distances(each, anchors) for each in points)
        return Outlook(margin, variance, influence, information)

    def pick(state: tuple, inputs: tuple[Array, Array]) -> tuple[tuple, None]:
        (points, chosen, uses), (place, anchors) = state, inputs

        def best_partners(_: Array, found: tuple) -> tuple:
            anchors, rows = found[1], jnp.arange(ANCHORS)
            seen, repeats = outlook(points, anchors), _repeats(chosen, anchors, size)
            scores = jnp.where(repeats > 0, -repeats, score(seen))
            partners = scores.argmax(1)
            return anchors, partners, scores[rows, partners], seen.shrinkage[rows, partners]

        # The least used trajectory has a partner that it has not met, if any has.
        anchors, blank = anchors.at[0].set(uses.argmin()), jnp.zeros(ANCHORS)
        first, second, scores, shrinkage = jax.lax.fori_loop(
            0, PASSES, best_partners, (anchors, anchors, blank, blank)
        )
        best = scores.argmax()
        pair = jnp.stack([first[best], second[best]])
        points = _after(points, pair, shrinkage[best])
        return (points, chosen.at[place].set(pair), uses.at[pair].add(1)), None

    start = (
        Points(whitened, whitened @ _root(_centred(targets) @ posterior.factor)),
        jnp.concatenate([asked.astype(int), jnp.full((pairs, 2), -1)]),
        jnp.zeros(size, int).at[asked].add(1),
    )
    anchors = jax.random.randint(key, (pairs, ANCHORS), 0, size)
    return jax.lax.scan(pick, start, (len(asked) + jnp.arange(pairs), anchors))[0][1][len(asked) :]


def expected_information(margin: Array, variance: Array) -> Array:
    """E σ'(x) for x ~ N(margin, variance), by MacKay's probit approximation."""
    softening = jax.lax.rsqrt(1 + jnp.pi / 8 * variance)
    odds = jnp.exp(-jnp.abs(softening * margin))
    return softening * odds / (1 + odds) ** 2


def _centred(features: Float[Array, "M *H d"]) -> Float[Array, "M D"]:
    return (features - features.mean(0)).reshape(len(features), -1)


def _root(goals: Float[Array, "K D"]) -> Float[Array, "D R"]:
    """A matrix of at most D columns, whose product with its own transpose is goalsᵀ goals."""
    if len(goals) <= goals.shape[1]:
        return goals.T
    values, vectors = jnp.linalg.eigh(goals.T @ goals)
    return vectors * safe_sqrt(values)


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
