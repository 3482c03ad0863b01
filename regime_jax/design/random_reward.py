"""The `random-reward` baseline."""

import jax
from jaxtyping import PRNGKeyArray

from regime_jax._core.tracing import numbered_keys
from regime_jax.interfaces import Design, Knowledge, OptimalFor


def random_reward(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Design:
    """The optimal policies of two rewards drawn from the prior."""
    rewards = jax.vmap(lambda key: knowledge.posterior.sample(key, 2))(numbered_keys(key, pairs))
    return Design(OptimalFor(rewards), knowledge.model)
