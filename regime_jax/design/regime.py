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
from regime_jax._core.keys import fold_in, philox
from regime_jax._core.linalg import first_best, rank_one_update, safe_divide, safe_norm
from regime_jax._core.tracing import kernel, merged, public
from regime_jax.interfaces import Design, Knowledge, Matches, Model, OptimalFor, World
from regime_jax.mdp.finite import checked_model
from regime_jax.mdp.passes import table_size

MAX_PAIRS = 1_000_000
# A start alternates this many times, once in each search, and is then drawn afresh.
PASSES = 3
# The pairs of this many searches are candidates.
KEPT_SEARCHES = 4
# Up to this many numbers in a plan, plans cost next to nothing.
TINY_TABLE = 128
STARTS, WIDE, GROWTH, EVERY = 16, 64, 2.0, 96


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
    if tiny:
        times = [0]
        while times[-1] < pairs:
            times.append(times[-1] + 1 + times[-1] // 32)
        return 64, np.repeat(np.minimum(times, pairs), PASSES)[: 1 - PASSES]
    starts, times = min(max(STARTS, weights // 4), WIDE), [0]
    while times[-1] < pairs:
        step = min(weights, EVERY) if times[-1] < weights else int(times[-1] * GROWTH)
        times.append(times[-1] + step)
    return starts, np.minimum([0, *times], pairs)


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
        (information, candidates, chosen), (number, begin, end) = carry, inputs
        factor = inverse_root(information, jnp.ones(size))
        noise = jax.random.normal(philox(fold_in(key, number)), (starts, size), jnp.float32)
        last = candidates[:starts] @ factor
        fresh = ((number + jnp.arange(starts)) % PASSES == 0) | ~last.any(1)
        directions = jnp.where(fresh[:, None], noise, last) @ factor.T
        directions = root * safe_divide(directions, safe_norm(directions)[:, None])
        rewards = jnp.concatenate([-directions, directions]).reshape(-1, *shape)
        features = model.optimal_features(rewards)
        found = root * (features[starts:] - features[:starts]).reshape(starts, size)
        candidates = jnp.concatenate([found, candidates[:-starts]])

        def pick(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            whitened, counts, chosen = state
            best = first_best(jnp.sum(whitened**2, 1))
            mark = (jnp.arange(len(whitened)) == best).astype(whitened.dtype)
            place = 2 * starts * (number - best // starts) + best % starts
            return rank_one_update(whitened, mark)[0], counts + mark, chosen.at[index].set(place)

        state = candidates @ factor, jnp.zeros(len(candidates)), chosen
        _, counts, chosen = jax.lax.fori_loop(begin, end, pick, state)
        information += (counts * candidates.T) @ candidates
        return (information, candidates, chosen), (rewards, features)

    # Differences are in units in which the ridge is 1.
    rows = jnp.zeros((0, size)) if earlier is None else root * earlier.reshape(len(earlier), size)
    start = rows.T @ rows, jnp.zeros((KEPT_SEARCHES * starts, size)), jnp.zeros(pairs, int)
    inputs = jnp.arange(len(times) - 1), times[:-1], times[1:]
    (*_, chosen), found = jax.lax.scan(search, start, inputs)
    return Selection(*merged(found), chosen[:, None] + jnp.array([0, starts]))
