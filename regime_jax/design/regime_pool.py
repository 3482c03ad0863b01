"""One labelling round, as in the paper, with the pairs chosen among realised trajectories."""

import jax
from jaxtyping import PRNGKeyArray

from regime_jax.design.targeting import policy_stakes, targeted_pool
from regime_jax.interfaces import Knowledge, Pool


def regime_pool(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Pool:
    """The pool is that of rewards from the prior: with no second chance, variety beats aim."""
    for_stakes, for_pool = jax.random.split(key)
    stakes = policy_stakes(for_stakes, knowledge)
    return targeted_pool(for_pool, knowledge, pairs, stakes, knowledge.posterior.factor)
