"""What `adaptive` and `regime-pool` share: the stakes of the final choice, and a pool's size."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from regime_jax.design.pair_search import greedy_pairs
from regime_jax.design.pool import stakes_of, target_gain
from regime_jax.interfaces import Knowledge, OptimalFor, Pool

# The stakes come from this many plausible policies, or twice as many if the weights are not few.
PLAUSIBLE, FEW_WEIGHTS = 64, 16
RUNS = 8
# A round runs this many episodes for each pair that it picks, within these limits.
EPISODES_PER_PAIR = 8
FEWEST_EPISODES = 1024
MOST_EPISODES = 8192


def policy_stakes(key: PRNGKeyArray, knowledge: Knowledge) -> Float[Array, "D R"]:
    """The stakes of choosing among the optimal policies of posterior samples."""
    model, posterior = knowledge.model, knowledge.posterior
    count = PLAUSIBLE * (1 + (posterior.theta.size > FEW_WEIGHTS))
    rewards = posterior.sample(key, model.batch if model.costly else count)
    return stakes_of(model.optimal_features(rewards), posterior)


def targeted_pool(
    key: PRNGKeyArray,
    knowledge: Knowledge,
    pairs: int,
    stakes: Float[Array, "D R"],
    spread: Float[Array, "D k"],
) -> Pool:
    """Run the optimal policies of rewards `spread @ normal`, and pick pairs for the stakes."""
    for_rewards, for_pairs = jax.random.split(key)
    episodes = min(max(EPISODES_PER_PAIR * pairs, FEWEST_EPISODES), MOST_EPISODES)
    policies, runs = (knowledge.pool, 1) if knowledge.pool else (episodes // RUNS, RUNS)
    rewards = jax.random.normal(for_rewards, (policies, spread.shape[1])) @ spread.T
    pick = functools.partial(
        greedy_pairs,
        for_pairs,
        posterior=knowledge.posterior,
        stakes=stakes,
        asked=jnp.zeros((0, 2), int),
        pairs=pairs,
        score=target_gain,
    )
    return Pool(OptimalFor(rewards.reshape(policies, *knowledge.shape)), pick, runs)
