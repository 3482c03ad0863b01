"""The design loop of Algorithms 1 and 2, with a search over all policies.

Each pair maximises ‖φ̂(π⁰) − φ̂(π¹)‖ in the Σ⁻¹ norm. For a direction v the best pair is that of
the optimal policies for −v and v, and for a pair the best direction is Σ⁻¹x, so the search
alternates. It is a convex maximum with local optima, hence many starts. φ̂(π) does not depend on
Σ, so the pairs that a search finds are kept as candidates, and many are chosen between searches.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.factor import inverse_root
from regime_jax._core.linalg import first_best, safe_divide, safe_norm
from regime_jax._core.tracing import kernel, merged, public
from regime_jax.interfaces import Design, Knowledge, Matches, Model, OptimalFor, World
from regime_jax.mdp.finite import checked_model
from regime_jax.mdp.passes import table_size

MAX_PAIRS = 1_000_000
# A start alternates this many times, once in each search, and is then drawn afresh.
PASSES = 3
# The policies of this many pairs, the latest that were found, are candidates.
KEPT = 64
# More weights mean more local optima: a search has so many starts for each so many weights.
STARTS, WEIGHTS_PER_STEP, MAX_STARTS = 16, 24, 48
# Until there are as many pairs as weights, a search serves at most this many.
MAX_SERVED = 170
# Up to this many numbers in a plan, plans cost so little that nearly every pair gets a search.
TINY_TABLE = 128


class Selection(NamedTuple):
    """The rewards whose optimal policies were found, and the pairs that were chosen among them."""

    rewards: Float[Array, "P *H d"]
    features: Float[Array, "P *H d"]
    pairs: Int[Array, "N 2"]

    @property
    def differences(self) -> Float[Array, "N *H d"]:
        return self.features[self.pairs[:, 1]] - self.features[self.pairs[:, 0]]


@public
def select_pairs(
    key: PRNGKeyArray,
    model: Model | World,
    *,
    pairs: int,
    per_step: bool = False,
    ridge: ArrayLike | None = None,
) -> Design:
    """Choose the most informative pairs of policies, with no label and no rollout.

    The first n pairs do not depend on how many follow.

    Args:
        key: for the search's starting points.
        model: a learned model, or a known MDP.
        pairs: N.
        per_step: the reward has one θ for each step, so `.differences` is `[N,H,d]`, not `[N,d]`.
        ridge: λ in Σ = λI. By default each feature's unit, squared, so that units do not matter.
    """
    model = checked_model(model)
    pairs = checks.count("pairs", pairs, most=MAX_PAIRS)
    checks.weight_count(theta_shape(model, per_step))
    penalty = None if ridge is None else checks.scalar("ridge", ridge, positive=True)
    found = _select(checks.key(key), model, pairs, bool(per_step), penalty, None)
    return Design(OptimalFor(found.rewards[found.pairs]), model, found.differences, bool(per_step))


def regime(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Matches:
    """`select_pairs` as a method. A later round goes on from the pairs that were asked before."""
    model, per_step = knowledge.model, knowledge.per_step
    earlier = None if knowledge.opening else knowledge.differences
    found = _select(key, model, pairs, per_step, knowledge.ridge, earlier)
    expected = found.features.sum(1) if per_step else found.features
    return Matches(OptimalFor(found.rewards), found.pairs, expected)


def theta_shape(model: Model, per_step: bool) -> tuple[int, ...]:
    return (model.horizon, model.dimension) if per_step else (model.dimension,)


def initial_root(model: Model, shape: tuple[int, ...], ridge: Array | None) -> Float[Array, "D"]:
    """The diagonal of Σ^(−1/2) before any pair."""
    root = 1 / model.feature_scale() if ridge is None else ridge**-0.5
    return jnp.broadcast_to(root, shape).ravel()


def search_plan(pairs: int, weights: int, tiny: bool) -> tuple[int, np.ndarray]:
    """The starts of each search, and before which pairs to search; the last entry is `pairs`.

    A pair changes Σ less the more weights there are and the more pairs have gone before it.
    """
    times = [0]
    while (done := times[-1]) < pairs:
        served = min(weights, MAX_SERVED) if done < weights else 2 * done
        times.append(done + (1 + done // 32 if tiny else served))
    if tiny:
        return KEPT, np.repeat(np.minimum(times, pairs), PASSES)[: 1 - PASSES]
    starts = min(STARTS * (1 + weights // WEIGHTS_PER_STEP), MAX_STARTS)
    # With few weights a few pairs settle much, so their starts get a second pass first.
    return starts, np.minimum([0] * (weights <= KEPT) + times, pairs)


@kernel("pairs", "per_step")
def _select(
    key: PRNGKeyArray,
    model: Model,
    pairs: int,
    per_step: bool,
    ridge: Array | None,
    earlier: Array | None,
) -> Selection:
    model, ridge = jax.lax.stop_gradient((model, ridge))
    shape = theta_shape(model, per_step)
    size, root = math.prod(shape), initial_root(model, shape, ridge)
    tiny = not model.costly and table_size(model) <= TINY_TABLE  # type: ignore[arg-type]
    starts, times = search_plan(pairs, size, tiny)

    def search(carry: tuple, inputs: tuple) -> tuple[tuple, tuple[Array, Array]]:
        (information, kept, chosen), (number, begin, end) = carry, inputs
        factor = inverse_root(information, jnp.ones(size))
        noise = jax.random.normal(jax.random.fold_in(key, number), (starts, size), jnp.float32)
        last = (kept[1 : 2 * starts : 2] - kept[: 2 * starts : 2]) @ factor
        fresh = ((number + jnp.arange(starts)) % PASSES == 0) | ~last.any(1)
        directions = jnp.where(fresh[:, None], noise, last) @ factor.T
        directions = root * safe_divide(directions, safe_norm(directions)[:, None])
        rewards = jnp.stack([-directions, directions], 1).reshape(-1, *shape)
        features = model.optimal_features(rewards)
        found = root * features.reshape(-1, size)
        older = jnp.where(number > 0, kept, jnp.resize(found, kept.shape))
        kept = jnp.concatenate([found, older])[: len(kept)]
        points = kept - kept.mean(0)
        whitened = points @ factor

        def pick(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            products, gain, chosen = state
            # The last pair's update waits until now: fused with its lookups it is ten times slower.
            products -= jnp.outer(gain, gain)
            pair = _far_pair(products, index)
            along = products[pair[1]] - products[pair[0]]
            square = jnp.maximum(along[pair[1]] - along[pair[0]], 0)
            return products, along * jax.lax.rsqrt(1 + square), chosen.at[index].set(pair)

        state = whitened @ whitened.T, jnp.zeros(len(kept)), chosen
        chosen = jax.lax.fori_loop(begin, end, pick, state)[2]
        now = (begin <= jnp.arange(pairs)) & (jnp.arange(pairs) < end)
        met = jnp.zeros((len(kept),) * 2, int).at[*chosen.T].add(now, mode="drop")
        # Σxxᵀ over the chosen differences, by the Laplacian of the graph of pairs.
        laplacian = jnp.diag(met.sum(0) + met.sum(1)) - met - met.T
        information += points.T @ (laplacian @ points)
        age, place = jnp.divmod(chosen, 2 * starts)
        chosen = jnp.where(now[:, None], 2 * starts * jnp.maximum(number - age, 0) + place, chosen)
        return (information, kept, chosen), (rewards, features)

    # Differences are in units in which the ridge is 1.
    rows = jnp.zeros((0, size)) if earlier is None else root * earlier.reshape(len(earlier), size)
    start = rows.T @ rows, jnp.zeros((2 * KEPT, size)), jnp.zeros((pairs, 2), int)
    inputs = jnp.arange(len(times) - 1), times[:-1], times[1:]
    (*_, chosen), found = jax.lax.scan(search, start, inputs)
    return Selection(*merged(found), chosen)


def _far_pair(products: Float[Array, "P P"], turn: Array) -> Int[Array, "2"]:
    """One end of the longest pair that a search found, and the point farthest from it."""
    squares, evens = jnp.diagonal(products), np.arange(0, len(products), 2)
    lengths = squares[::2] + squares[1::2] - 2 * products[evens, evens + 1]
    first = 2 * first_best(lengths) + turn % 2
    return jnp.stack([first, first_best(squares + squares[first] - 2 * products[first])])
