"""The method for recorded episodes, whose result is a ranking of them all."""

import functools

import jax.numpy as jnp
from jaxtyping import ArrayLike, Int, PRNGKeyArray

from regime_jax.design.pool import pick_pairs
from regime_jax.interfaces import Knowledge, OptimalFor, Pool


def ranking(
    key: PRNGKeyArray, knowledge: Knowledge, pairs: int, asked: Int[ArrayLike, "n 2"] | None = None
) -> Pool:
    """Run nothing, and pick the pairs of kept episodes that say most about their order."""
    pick = functools.partial(
        pick_pairs, key, pairs=pairs, posterior=knowledge.posterior, asked=asked
    )
    return Pool(OptimalFor(jnp.zeros((0, *knowledge.shape))), pick)
