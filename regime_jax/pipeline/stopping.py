"""When to stop asking: the value that more labels could still gain."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import chunked_map, kernel, record
from regime_jax.design.pool import check_posterior, checked_features
from regime_jax.mdp.finite import MDP, linear_scores
from regime_jax.mdp.simulator import Environment, finite_form
from regime_jax.planning.passes import optimal_features, solve, table_size
from regime_jax.reward import Posterior

SAMPLES = 256
CONFIDENCE = 0.9
# The standard deviation of the log of the reward's size, when the prior alone decides it. Without
# it the bound holds in only half of the runs that have fewer labels than weights.
SIZE_DOUBT = 0.6


@record
class RemainingValue:
    """What knowing the reward exactly would add to the return, in the learned reward's units.

    Attributes:
        expected: its posterior mean.
        upper: its 90% upper bound.
    """

    expected: Float[Array, ""]
    upper: Float[Array, ""]


def remaining_value(
    key: PRNGKeyArray, options: Environment | Float[ArrayLike, "M *H d"], posterior: Posterior
) -> RemainingValue:
    """How much better than today's choice the best one is, over rewards drawn from the posterior.

    Args:
        key: for the draws.
        options: a model, whose policies are the options, or the features of M candidates.
        posterior: the belief about θ. Today's choice is the best option for `posterior.theta`.
    """
    if isinstance(options, Environment):
        model = finite_form(options)
        shapes = {"[d]": (model.dimension,), "[H, d]": (model.horizon, model.dimension)}
        check_posterior(posterior, dict(shapes))
        return _remaining(checks.key(key), model, posterior)
    candidates = checked_features("options", options, least=1)
    check_posterior(posterior, {"the shape of one candidate's features": candidates.shape[1:]})
    return _remaining(checks.key(key), candidates, posterior)


@kernel()
def _remaining(key: PRNGKeyArray, options: MDP | Array, posterior: Posterior) -> RemainingValue:
    options, posterior = jax.lax.stop_gradient((options, posterior))
    for_rewards, for_sizes = jax.random.split(key)
    rewards = posterior.sample(for_rewards, SAMPLES)
    if isinstance(options, MDP):
        current = optimal_features(options, posterior.theta)

        def loss(theta: Array) -> Array:
            best = solve(options, linear_scores(theta, options.feature_table))[0]
            return best - jnp.sum(current * theta)

        losses = chunked_map(loss, rewards, elements_each=table_size(options))
    else:
        flat = options.reshape(len(options), -1)
        others = flat - flat[jnp.argmax(flat @ posterior.theta.ravel())]
        losses = chunked_map(
            lambda theta: jnp.max(others @ theta.ravel()), rewards, elements_each=len(flat)
        )
    # The posterior takes its prior's width as known, but that was estimated from the same labels.
    prior_share = jnp.mean(posterior.ridge.ravel() * jnp.sum(posterior.factor**2, 1))
    sizes = jnp.exp(SIZE_DOUBT * prior_share * jax.random.normal(for_sizes, (SAMPLES,)))
    losses = sizes * jnp.maximum(losses, 0)
    return RemainingValue(losses.mean(), jnp.quantile(losses, CONFIDENCE))
