"""When to stop asking: the value that more labels could still gain."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, public, record
from regime_jax.design.pool import centred_features, check_posterior
from regime_jax.interfaces import Model, World
from regime_jax.mdp.finite import checked_model
from regime_jax.reward import Posterior
from regime_jax.worlds.recorded import Recorded

SAMPLES = 256
# With today's choice, four batches of plans.
COSTLY_SAMPLES = 63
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


@public
def remaining_value(
    key: PRNGKeyArray, options: Model | World | Float[ArrayLike, "M *H d"], posterior: Posterior
) -> RemainingValue:
    """How much better than today's choice the best one is, over rewards drawn from the posterior.

    Args:
        key: for the draws.
        options: a model, whose policies are the options, or the features of M candidates.
        posterior: the belief about θ. Today's choice is the best option for `posterior.theta`.
    """
    if isinstance(options, Model | World):
        model = checked_model(options)
        shapes = {"[d]": (model.dimension,), "[H, d]": (model.horizon, model.dimension)}
        check_posterior(posterior, dict(shapes))
        return _remaining(checks.key(key), model, posterior)
    candidates = centred_features("options", options, least=1)
    check_posterior(posterior, {"the shape of one candidate's features": candidates.shape[1:]})
    return _remaining(checks.key(key), Recorded(candidates.reshape(len(candidates), -1)), posterior)


@kernel()
def _remaining(key: PRNGKeyArray, model: Model, posterior: Posterior) -> RemainingValue:
    model, posterior = jax.lax.stop_gradient((model, posterior))
    for_rewards, for_sizes = jax.random.split(key)
    count = COSTLY_SAMPLES if model.costly else SAMPLES
    rewards = jnp.concatenate([posterior.theta[None], posterior.sample(for_rewards, count)])
    shaped = rewards.reshape(len(rewards), -1) if isinstance(model, Recorded) else rewards
    best = model.optimal_features(shaped).reshape(len(rewards), -1)
    losses = jnp.sum((best[1:] - best[0]) * rewards[1:].reshape(count, -1), 1)
    # The posterior takes its prior's width as known, but that was estimated from the same labels.
    prior_share = jnp.mean(posterior.ridge.ravel() * jnp.sum(posterior.factor**2, 1))
    sizes = jnp.exp(SIZE_DOUBT * prior_share * jax.random.normal(for_sizes, (count,)))
    losses = sizes * jnp.maximum(losses, 0)
    return RemainingValue(losses.mean(), jnp.quantile(losses, CONFIDENCE))
