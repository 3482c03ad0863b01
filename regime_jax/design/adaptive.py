"""Each round asks what would most change the final policy. With one round it is `regime-pool`."""

import functools

import jax
from jaxtyping import PRNGKeyArray

from regime_jax.design.interface import Knowledge, OptimalFor, Pool, pool_shape
from regime_jax.design.pool import pick_pairs
from regime_jax.planning.passes import optimal_features, table_size
from regime_jax.tracing import chunked_map

PLAUSIBLE = 128
RUNS = 4
# A round runs this many episodes for each pair that it picks, within these limits.
EPISODES_PER_PAIR = 8
FEWEST_EPISODES = 1024
MOST_EPISODES = 8192


def adaptive(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Pool:
    """Run a varied pool, and pick the pairs that best tell the plausible policies apart.

    The plausible policies are the optimal ones of posterior samples. They behave too much alike to
    make informative pairs, so most of the pool is optimal for a sample's error alone: it goes as
    far as it can in a direction in which θ is uncertain. A quarter stays near the plausible ones.
    """
    for_targets, for_pool, for_pairs = jax.random.split(key, 3)
    model, posterior = knowledge.model, knowledge.posterior
    targets = chunked_map(
        functools.partial(optimal_features, model),
        posterior.sample(for_targets, PLAUSIBLE),
        elements_each=table_size(model),
    )
    episodes = min(max(EPISODES_PER_PAIR * pairs, FEWEST_EPISODES), MOST_EPISODES)
    policies, runs = pool_shape(knowledge.pool or episodes, RUNS)
    errors = posterior.sample(for_pool, policies) - posterior.theta
    rewards = errors.at[::4].add(posterior.theta / 2)
    pick = functools.partial(
        pick_pairs, for_pairs, pairs=pairs, posterior=posterior, targets=targets
    )
    return Pool(OptimalFor(rewards), pick, runs)
