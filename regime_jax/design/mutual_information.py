"""The `mutual-information` baseline (Bıyık, Palan, Landolfi, Losey and Sadigh 2019; APReL)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from regime_jax.design.pair_search import Outlook, expected_information, greedy_pairs, softening
from regime_jax.interfaces import Knowledge, OptimalFor, Pool

# As many episodes as `adaptive` runs in all.
POLICIES = 1024
RUNS = 8


def mutual_information(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Pool:
    """The pairs of a fixed pool whose labels say most about θ.

    The pool is that of the optimal policies of random rewards, which is more varied than one of
    random actions. The pipeline runs it once, when the posterior is still the prior.
    """
    for_pool, for_pairs = jax.random.split(key)
    posterior = knowledge.posterior

    def pick(features: Float[Array, "M *H d"]) -> Int[Array, "N 2"]:
        stakes, asked = jnp.zeros((posterior.theta.size, 0)), jnp.zeros((0, 2), int)
        return greedy_pairs(for_pairs, features, posterior, stakes, asked, pairs, label_gain)

    policies, runs = (knowledge.pool, 1) if knowledge.pool else (POLICIES, RUNS)
    return Pool(OptimalFor(posterior.sample(for_pool, policies)), pick, runs)


def label_gain(outlook: Outlook) -> Float[Array, "*pairs"]:
    """The share of the difference's variance that its label removes.

    It orders pairs as the mutual information does, without an integral for each.
    """
    margin, variance = outlook.margin, outlook.variance
    return expected_information(margin, variance) * softening(variance) * variance
