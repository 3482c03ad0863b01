"""The built-in ways of choosing comparisons, by name."""

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from regime_jax.design.adaptive import adaptive
from regime_jax.design.interface import Design, Knowledge, Method, OptimalFor
from regime_jax.design.regime import regime


def uniform(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Design:
    """Two trajectories of uniformly random actions."""
    return Design(OptimalFor(jnp.zeros((pairs, 2, *knowledge.shape))), knowledge.model)


METHODS: dict[str, Method] = {
    "regime": Method(regime, single_round=True, nested=True),
    "adaptive": Method(adaptive, rounds=8),
    "uniform": Method(uniform, single_round=True, nested=True),
}
