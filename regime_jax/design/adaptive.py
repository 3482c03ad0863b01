"""Each round asks what would most change the final policy."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from regime_jax.design.interface import Knowledge, OptimalFor, Pool
from regime_jax.design.pool import pick_pairs
from regime_jax.planning.passes import optimal_features, table_size
from regime_jax.tracing import chunked_map

PLAUSIBLE = 32
ROLLOUTS = 128


def adaptive(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Pool:
    """Run plausible policies, and pick the pairs that best tell those policies' values apart."""
    for_targets, for_pool, for_pairs = jax.random.split(key, 3)
    model, posterior = knowledge.model, knowledge.posterior
    targets = chunked_map(
        functools.partial(optimal_features, model),
        posterior.sample(for_targets, PLAUSIBLE),
        elements_each=table_size(model),
    )
    rewards = posterior.sample(for_pool, knowledge.pool or ROLLOUTS)
    pick = functools.partial(
        pick_pairs, for_pairs, pairs=pairs, posterior=posterior, targets=targets
    )
    return Pool(OptimalFor(jnp.asarray(rewards)), pick)
