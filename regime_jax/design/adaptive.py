"""Each round asks what would most change the final policy."""

import jax
from jaxtyping import PRNGKeyArray

from regime_jax.design.targeting import policy_stakes, targeted_pool
from regime_jax.interfaces import Knowledge, Pool


def adaptive(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Pool:
    """Run a pool of probing policies, and pick the pairs that best tell the plausible ones apart.

    The plausible policies behave too much alike to make informative pairs. A probing policy goes
    as far as it can in a direction in which θ is uncertain and the stakes are high.
    """
    for_stakes, for_pool = jax.random.split(key)
    stakes = policy_stakes(for_stakes, knowledge)
    return targeted_pool(for_pool, knowledge, pairs, stakes, knowledge.posterior.factor @ stakes)
