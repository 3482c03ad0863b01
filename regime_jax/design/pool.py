"""Choosing pairs among trajectories that have already happened. It needs no MDP.

Each pair is the one whose label would most reduce the posterior variance of the value differences
between some targets. A label counts for its expected Fisher information, so a foregone conclusion
is not asked. The search scores a few anchors against the whole pool, never the pool against itself.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from regime_jax import checks, reward
from regime_jax.design.regime import MAX_PAIRS
from regime_jax.linalg import safe_sqrt
from regime_jax.reward import Posterior
from regime_jax.tracing import kernel

ANCHORS = 8
PASSES = 2


class Spread(NamedTuple):
    """The pool, in coordinates where squared distances are what a pair's score needs.

    Attributes:
        whitened: the posterior variance of the pair's difference in return.
        influence: the squared covariances of that difference with the targets' values.
    """

    whitened: Float[Array, "M D"]
    influence: Float[Array, "M R"]


def pick_pairs(
    key: PRNGKeyArray,
    features: Float[ArrayLike, "M *H d"],
    *,
    pairs: int,
    posterior: Posterior | None = None,
    targets: Float[ArrayLike, "K *H d"] | None = None,
    differences: Float[ArrayLike, "N *H d"] | None = None,
    labels: Float[ArrayLike, "N"] | None = None,
    asked: Int[ArrayLike, "n 2"] | None = None,
) -> Int[Array, "pairs 2"]:
    """The indices of the pairs most worth labelling next, best first.

    No trajectory meets itself, and no pair comes twice until every pair has come once.

    Args:
        key: for the search's starting points.
        features: `[M, d]`, or `[M, H, d]` for a reward at each step.
        pairs: how many to pick.
        posterior: the belief about θ. Or give `differences` and `labels`; with neither, the prior.
        targets: the features of the options that the reward will decide between, such as the
            plausible policies. By default, the pool itself.
        differences: the comparisons so far, second minus first.
        labels: their labels.
        asked: the indices of pairs that were asked before, so that they are not asked again.
    """
    features = checked_features("features", features, least=2)
    shape = features.shape[1:]
    pairs = checks.count("pairs", pairs, most=MAX_PAIRS)
    if targets is not None:
        targets = checked_features("targets", targets, least=2, shape=shape)
    if asked is None or jnp.size(jnp.asarray(asked)) == 0:
        asked = jnp.zeros((0, 2), jnp.int32)
    asked = checks.indices("asked", asked, len(features))
    checks.shape("asked", asked, {"[n, 2]": (None, 2)})
    if (differences is None) != (labels is None):
        raise ValueError("differences and labels must be given together")
    if posterior is None:
        posterior = _belief(features, differences, labels)
    elif labels is not None:
        raise ValueError("give either posterior, or differences and labels, but not both")
    check_posterior(posterior, {"the shape of one trajectory's features": shape})
    return greedy_pairs(checks.key(key), features, posterior, targets, asked, pairs)


def checked_features(
    name: str, value: ArrayLike, *, least: int, shape: tuple[int, ...] | None = None
) -> Float[Array, "M *H d"]:
    array = checks.finite(name, value)
    checks.shape(name, array, {"[M, d]": (None,) * 2, "[M, H, d]": (None,) * 3})
    if shape is not None:
        checks.shape(name, array, {"[K, *shape of θ]": (None, *shape)})
    if len(array) < least or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}, but needs {least} or more filled rows")
    return array


def check_posterior(posterior: Posterior, shapes: dict[str, tuple[int | None, ...]]) -> None:
    if not isinstance(posterior, Posterior):
        raise ValueError(f"posterior must be a Posterior, not {type(posterior).__name__}")
    checks.shape("posterior.theta", posterior.theta, shapes)


def _belief(features: Array, differences: ArrayLike | None, labels: ArrayLike | None) -> Posterior:
    scale = jnp.ptp(features, 0).reshape(-1, features.shape[-1]).max(0) / 2
    if differences is None or labels is None:
        return reward.prior(features.shape[1:], scale)
    differences = checks.finite("differences", differences)
    checks.shape("differences", differences, {"[N, *shape of θ]": (None, *features.shape[1:])})
    return reward.posterior(differences, labels, scale=scale)


@kernel("pairs")
def greedy_pairs(
    key: PRNGKeyArray,
    features: Float[Array, "M *H d"],
    posterior: Posterior,
    targets: Float[Array, "K *H d"] | None,
    asked: Int[Array, "n 2"],
    pairs: int,
) -> Int[Array, "pairs 2"]:
    features, posterior, targets = jax.lax.stop_gradient((features, posterior, targets))
    size = len(features)
    centred = (features - features.mean(0)).reshape(size, -1)
    returns, whitened = centred @ posterior.theta.ravel(), centred @ posterior.factor
    goals = whitened
    if targets is not None:
        goals = (targets - targets.mean(0)).reshape(len(targets), -1) @ posterior.factor

    def scores(spread: Spread, anchors: Int[Array, "A"], chosen: Array) -> tuple[Array, Array]:
        weights = expected_information(returns[anchors, None] - returns, _gaps(whitened, anchors))
        shrinkage = weights / (1 + weights * _gaps(spread.whitened, anchors))
        gains = shrinkage * _gaps(spread.influence, anchors)
        repeats = _repeats(chosen, anchors, size)
        return jnp.where(repeats > 0, -repeats, gains), shrinkage

    def pick(state: tuple, inputs: tuple[Array, Array]) -> tuple[tuple, None]:
        (spread, chosen, uses), (place, anchors) = state, inputs

        def search(_: Array, found: tuple) -> tuple:
            anchors = found[1]
            gains, shrinkage = scores(spread, anchors, chosen)
            partners, rows = gains.argmax(1), jnp.arange(len(anchors))
            return anchors, partners, gains[rows, partners], shrinkage[rows, partners]

        # The least used trajectory has a partner that it has not met, if any has.
        anchors = anchors.at[0].set(uses.argmin())
        blank = jnp.zeros(len(anchors))
        first, second, gains, shrinkage = jax.lax.fori_loop(
            0, PASSES, search, (anchors, anchors, blank, blank)
        )
        best = gains.argmax()
        pair = jnp.stack([first[best], second[best]])
        spread = _after(spread, pair, shrinkage[best])
        return (spread, chosen.at[place].set(pair), uses.at[pair].add(1)), None

    chosen = jnp.concatenate([asked, jnp.full((pairs, 2), -1, asked.dtype)]).astype(int)
    start = (
        Spread(whitened, whitened @ _root(goals)),
        chosen,
        jnp.zeros(size, int).at[asked].add(1),
    )
    starts = jax.random.randint(key, (pairs, ANCHORS), 0, size)
    return jax.lax.scan(pick, start, (len(asked) + jnp.arange(pairs), starts))[0][1][len(asked) :]


def expected_information(margin: Array, variance: Array) -> Array:
    """E σ'(x) for x ~ N(margin, variance), by MacKay's probit approximation."""
    softening = jax.lax.rsqrt(1 + jnp.pi / 8 * variance)
    chance = jax.nn.sigmoid(-jnp.abs(softening * margin))
    return softening * chance * (1 - chance)


def _root(goals: Float[Array, "K D"]) -> Float[Array, "D R"]:
    """A matrix with no more than D columns, whose product with its transpose is goalsᵀ goals."""
    if len(goals) <= goals.shape[1]:
        return goals.T
    values, vectors = jnp.linalg.eigh(goals.T @ goals)
    return vectors * safe_sqrt(values)


def _gaps(points: Float[Array, "M D"], anchors: Int[Array, "A"]) -> Float[Array, "A M"]:
    squares = jnp.sum(points**2, 1)
    return jnp.maximum(squares[anchors, None] + squares - 2 * points[anchors] @ points.T, 0)


def _repeats(chosen: Int[Array, "n 2"], anchors: Int[Array, "A"], size: int) -> Float[Array, "A M"]:
    """How often each anchor has met each trajectory. Meeting itself counts as infinitely often."""
    met = (chosen.reshape(-1, 1) == anchors).astype(float)
    counts = jnp.zeros((size, len(anchors))).at[chosen[:, ::-1].ravel()].add(met).T
    return jnp.where(anchors[:, None] == jnp.arange(size), jnp.inf, counts)


def _after(spread: Spread, pair: Int[Array, "2"], shrinkage: Float[Array, ""]) -> Spread:
    """Sherman–Morrison in square-root form, applied to the pool instead of the covariance."""
    whitened, influence = (points[pair[1]] - points[pair[0]] for points in spread)
    along = shrinkage * (spread.whitened @ whitened)[:, None]
    root = safe_sqrt(1 - shrinkage * whitened @ whitened)
    return Spread(
        spread.whitened - along / (1 + root) * whitened, spread.influence - along * influence
    )
