"""The `disagreement` baseline (Christiano et al. 2017), as B-Pref samples it (Lee et al. 2021)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from regime_jax.design.targeting import FEWEST_EPISODES, RUNS
from regime_jax.interfaces import Knowledge, OptimalFor, Pool

MEMBERS = 3
# Each pair is the best of this many random ones.
CANDIDATES = 10


def disagreement(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Pool:
    """The pairs whose predicted answers vary most within an ensemble of rewards.

    The pool is as large as `adaptive`'s. Its policies are optimal for the members, and for random
    mixes of them, which stand in for the varied past of a replay buffer. With no ensemble, the
    members are posterior samples.
    """
    keys, posterior = jax.random.split(key, 4), knowledge.posterior
    members = posterior.sample(keys[0], MEMBERS) if knowledge.members is None else knowledge.members
    flat = members.reshape(len(members), -1)
    policies, runs = (knowledge.pool, 1) if knowledge.pool else (FEWEST_EPISODES // RUNS, RUNS)
    own = jnp.eye(len(flat))[jnp.arange(policies) % len(flat)]
    mixes = jnp.where(jnp.arange(policies)[:, None] % 2, jax.random.normal(keys[1], own.shape), own)

    def pick(features: Float[Array, "M *H d"]) -> Int[Array, "N 2"]:
        size, returns = len(features), jax.lax.collapse(features, 1) @ flat.T
        first = jax.random.randint(keys[2], (CANDIDATES * pairs,), 0, size)
        second = (first + jax.random.randint(keys[3], first.shape, 1, size)) % size
        spreads = jax.nn.sigmoid(returns[second] - returns[first]).std(1)
        return jnp.stack([first, second], 1)[jax.lax.top_k(spreads, pairs)[1]]

    return Pool(OptimalFor((mixes @ flat).reshape(policies, *knowledge.shape)), pick, runs)
