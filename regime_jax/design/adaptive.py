"""Each round asks what would most change the final policy."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from regime_jax.design.pool import pick_pairs
from regime_jax.design.targeting import policy_stakes, targeted_pool
from regime_jax.interfaces import Knowledge, OptimalFor, Pool

FEWEST_TARGETS = 8


def adaptive(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Pool:
    """Run a pool of probing policies, and pick the pairs that best tell the plausible ones apart.

    The plausible policies behave too much alike to make informative pairs. A probing policy goes
    as far as it can in a direction in which θ is uncertain and the stakes are high.
    """
    for_stakes, for_pool = jax.random.split(key)
    if knowledge.model.costly:
        return plausible_pool(for_stakes, for_pool, knowledge, pairs)
    stakes = policy_stakes(for_stakes, knowledge)
    return targeted_pool(for_pool, knowledge, pairs, stakes, knowledge.posterior.factor @ stakes)


def plausible_pool(
    for_rewards: PRNGKeyArray, for_pairs: PRNGKeyArray, knowledge: Knowledge, pairs: int
) -> Pool:
    """Run the plausible policies themselves, where a round affords only one batch of plans.

    They improve the model where it matters, and the episodes that the learner keeps add variety.
    """
    posterior, count = knowledge.posterior, knowledge.model.batch
    runs = -(-(knowledge.pool or count) // count)
    # From the best guess out to whole samples, since labels must tell near rivals apart too.
    spreads = jnp.linspace(0, 1, count)[:, None]
    rewards = posterior.theta + spreads * (posterior.sample(for_rewards, count) - posterior.theta)

    def pick(features: Float[Array, "M d"]) -> Int[Array, "N 2"]:
        # A few episodes span too few directions to stand for what is at stake.
        targets = features[: runs * count] if runs * count >= FEWEST_TARGETS else None
        return pick_pairs(for_pairs, features, pairs=pairs, posterior=posterior, targets=targets)

    return Pool(OptimalFor(rewards), pick, runs)
