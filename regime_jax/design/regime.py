"""The design loop of Algorithms 1 and 2, with a search over all policies.

Each pair maximises ‖φ̂(π⁰) − φ̂(π¹)‖ in the Σ⁻¹ norm. For a direction v the best pair is that of
the optimal policies for −v and v, and for a pair the best direction is Σ⁻¹x, so the search
alternates. It is a convex maximum with local optima, hence many starts. φ̂(π) does not depend on
Σ, so the policies that were found are kept, and between searches the best pair is taken from them.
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
from regime_jax._core.tracing import kernel, public
from regime_jax.interfaces import Design, Knowledge, Model, OptimalFor, World
from regime_jax.mdp.finite import checked_model
from regime_jax.mdp.passes import table_size

MAX_PAIRS = 1_000_000
PASSES = 3
# The size of table that a costly model is searched as.
COSTLY_TABLE = 2**20


class Found(NamedTuple):
    """The policies that are kept: the reward that each is optimal for, and its features."""

    rewards: Float[Array, "P D"]
    features: Float[Array, "P D"]
    last_used: Float[Array, "P"]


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
    rewards, differences = _select(checks.key(key), model, pairs, bool(per_step), penalty, None)
    return Design(OptimalFor(rewards), model, differences, bool(per_step))


def regime(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Design:
    """`select_pairs` as a method. A later round goes on from the pairs that were asked before."""
    model, per_step = knowledge.model, knowledge.per_step
    earlier = None if knowledge.opening else knowledge.differences
    rewards, differences = _select(key, model, pairs, per_step, knowledge.ridge, earlier)
    return Design(OptimalFor(rewards), model, differences, per_step)


def theta_shape(model: Model, per_step: bool) -> tuple[int, ...]:
    return (model.horizon, model.dimension) if per_step else (model.dimension,)


def initial_root(model: Model, shape: tuple[int, ...], ridge: Array | None) -> Float[Array, "D"]:
    """The diagonal of Σ^(−1/2) before any pair."""
    root = 1 / model.feature_scale() if ridge is None else ridge**-0.5
    return jnp.broadcast_to(root, shape).ravel()


def search_starts(weights: int, table: int) -> int:
    """More weights mean more local optima, and a larger model means dearer plans."""
    if table <= 128:
        return min(96, 8 * weights)
    if table <= 2**16:
        return 32 if weights > 64 else min(16, 2 * weights + 2)
    return min(16, weights + 1)


def search_times(pairs: int, weights: int, table: int) -> np.ndarray:
    """Before which pairs to search.

    A pair changes Σ less the more weights there are and the more pairs have gone before it. On a
    tiny model a search costs so little that one is made for nearly every pair.
    """
    times = [0]
    while times[-1] < pairs:
        useful = max(min(16, weights // 8), times[-1] // 4)
        times.append(times[-1] + max(1, min(useful, table // 32 + times[-1] // 64)))
    return np.minimum(times, pairs)


@kernel("pairs", "per_step")
def _select(
    key: PRNGKeyArray,
    model: Model,
    pairs: int,
    per_step: bool,
    ridge: Array | None,
    earlier: Array | None,
) -> tuple[Float[Array, "N 2 *H d"], Float[Array, "N *H d"]]:
    model, ridge = jax.lax.stop_gradient((model, ridge))
    shape = theta_shape(model, per_step)
    size = math.prod(shape)
    table = COSTLY_TABLE if model.costly else table_size(model)  # type: ignore[arg-type]
    starts, times = search_starts(size, table), search_times(pairs, size, table)

    def block(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
        (found, factor, chosen), (begin, end) = carry, inputs
        found = _search(fold_in(key, begin), model, shape, found, factor, starts, begin)

        def pick(index: Array, state: tuple) -> tuple:
            distances, last_used, factor, (rewards, differences) = state
            pair = _farthest_pair(distances)
            difference = found.features[pair[1]] - found.features[pair[0]]
            factor, gain = rank_one_update(factor, difference)
            along = found.features @ gain
            return (
                distances - (along[:, None] - along) ** 2,
                last_used.at[pair].set(index.astype(last_used.dtype)),
                factor,
                (rewards.at[index].set(found.rewards[pair]), differences.at[index].set(difference)),
            )

        state = (_distances(found.features, factor), found.last_used, factor, chosen)
        _, last_used, factor, chosen = jax.lax.fori_loop(begin, end, pick, state)
        return (found._replace(last_used=last_used), factor, chosen), None

    # The zero reward's policy, the uniform one, fills the places until better ones are found.
    uniform = model.optimal_features(jnp.zeros((1, *shape))).ravel()
    kept = 64 + 2 * max(starts, 32)
    found = Found(
        jnp.zeros((kept, size)), jnp.tile(uniform, (kept, 1)), jnp.full(kept, -2.0 * MAX_PAIRS)
    )
    chosen = (jnp.zeros((pairs, 2, size)), jnp.zeros((pairs, size)))
    root = initial_root(model, shape, ridge)
    rows = None if earlier is None else earlier.reshape(len(earlier), size)
    start = (
        found,
        jnp.diag(root) if rows is None else inverse_root(rows.T @ rows, root**-2),
        chosen,
    )
    rewards, differences = jax.lax.scan(block, start, (times[:-1], times[1:]))[0][2]
    return rewards.reshape(pairs, 2, *shape), differences.reshape(pairs, *shape)


def _search(
    key: PRNGKeyArray,
    model: Model,
    shape: tuple[int, ...],
    found: Found,
    factor: Float[Array, "D D"],
    starts: int,
    now: Array,
) -> Found:
    """Alternate from several directions, and keep the results in place of the least used."""

    def improve(whitened: Float[Array, "starts D"], _: None) -> tuple[Array, tuple[Array, Array]]:
        directions = safe_divide(whitened, safe_norm(whitened)[:, None]) @ factor.T
        rewards = jnp.concatenate([-directions, directions])
        features = model.optimal_features(rewards.reshape(-1, *shape)).reshape(rewards.shape)
        return (features[starts:] - features[:starts]) @ factor, (rewards, features)

    noise = jax.random.normal(philox(key), (starts, len(factor)), jnp.float32).astype(factor.dtype)
    rewards, features = (part[-1] for part in jax.lax.scan(improve, noise, length=PASSES)[1])
    places = jax.lax.top_k(-found.last_used, 2 * starts)[1]
    return Found(
        found.rewards.at[places].set(rewards),
        found.features.at[places].set(features),
        # Older than any that was used, so that copies of a good policy are the first to go.
        found.last_used.at[places].set((now - MAX_PAIRS).astype(found.last_used.dtype)),
    )


def _distances(features: Float[Array, "P D"], factor: Float[Array, "D D"]) -> Float[Array, "P P"]:
    whitened = (features - features.mean(0)) @ factor
    squares = jnp.sum(whitened**2, 1)
    return squares[:, None] + squares - 2 * whitened @ whitened.T


def _farthest_pair(distances: Float[Array, "P P"]) -> Int[Array, "2"]:
    first = first_best(distances.max(0))
    return jnp.stack([first, first_best(distances[first])])
