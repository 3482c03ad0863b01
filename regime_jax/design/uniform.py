"""The `uniform` baseline."""

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from regime_jax.interfaces import Design, Knowledge, OptimalFor


def uniform(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Design:
    """Two trajectories of uniformly random actions."""
    return Design(OptimalFor(jnp.zeros((pairs, 2, *knowledge.shape))), knowledge.model)
