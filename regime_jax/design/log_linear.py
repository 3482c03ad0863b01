"""Algorithm 2's design loop, inside the log-linear policy class."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.linalg import first_best
from regime_jax._core.tracing import kernel, public
from regime_jax.design.greedy import greedy_design
from regime_jax.design.regime import MAX_PAIRS, initial_root, theta_shape
from regime_jax.interfaces import Design, Model, World
from regime_jax.mdp.finite import MDP, finite_form
from regime_jax.mdp.policies import LogLinearPolicy
from regime_jax.planning.log_linear import ascend, greedy_directions
from regime_jax.planning.optimistic import feature_bound, optimistic_features

STARTS = 8
STEPS = 24
# Beyond logits of about this size the softmax's gradient is too flat to climb.
START_LOGITS = 30


@public
def select_log_linear_pairs(
    key: PRNGKeyArray,
    model: Model | World,
    *,
    pairs: int,
    radius: ArrayLike,
    per_step: bool = False,
    ridge: ArrayLike | None = None,
    bonus: ArrayLike | None = None,
) -> Design:
    """`select_pairs` among log-linear policies with ‖weights[h]‖ ≤ radius, by gradient ascent.

    With `bonus` (β_pl), φ̂(π) is Algorithm 5's clipped, optimistic estimate, as in Algorithm 2.
    """
    model = finite_form(model)
    weights, differences = _select(
        checks.key(key),
        model,
        checks.count("pairs", pairs, most=MAX_PAIRS),
        bool(per_step),
        checks.scalar("radius", radius, positive=True),
        None if ridge is None else checks.scalar("ridge", ridge, positive=True),
        None if bonus is None else checks.scalar("bonus", bonus),
    )
    return Design(LogLinearPolicy(weights), model, differences, bool(per_step))


@kernel("pairs", "per_step")
def _select(
    key: PRNGKeyArray,
    model: MDP,
    pairs: int,
    per_step: bool,
    radius: Array,
    ridge: Array | None,
    bonus: Array | None,
) -> tuple[Float[Array, "N 2 H r"], Float[Array, "N *H d"]]:
    model, radius, ridge, bonus = jax.lax.stop_gradient((model, radius, ridge, bonus))
    shape = theta_shape(model, per_step)
    reach = jnp.minimum(radius, START_LOGITS / feature_bound(model.basis))

    def difference(pair: Float[Array, "2 H r"], bonus: Array | None) -> Float[Array, "D"]:
        features = jax.vmap(lambda weights: _estimate(model, weights, bonus))(pair)
        change = features[1] - features[0]
        return (change if per_step else change.sum(0)).ravel()

    def search(key: PRNGKeyArray, factor: Array) -> tuple[Array, Array]:
        def length(pair: Array, bonus: Array | None) -> Array:
            return jnp.sum((difference(pair, bonus) @ factor) ** 2)

        def extremes(whitened: Array) -> Array:
            theta = (factor @ whitened).reshape(shape)
            return reach * jax.vmap(greedy_directions, (None, 0))(model, jnp.stack([-theta, theta]))

        starts = jax.vmap(extremes)(jax.random.normal(key, (STARTS, len(factor))))
        start = starts[first_best(jax.vmap(length, (0, None))(starts, None))]
        pair = ascend(lambda pair: length(pair, bonus), start, model, radius, STEPS)[0]
        return pair, difference(pair, bonus)

    weights, differences = greedy_design(key, initial_root(model, shape, ridge), pairs, search)
    return weights, differences.reshape(pairs, *shape)


def _estimate(model: MDP, weights: Array, bonus: Array | None) -> Float[Array, "H d"]:
    if bonus is None:
        return model.policy_features(LogLinearPolicy(weights))
    return optimistic_features(model, LogLinearPolicy(weights), bonus=bonus)
