"""The `rpo-explore` baseline (Schlaginhaufen, Ouhamma and Kamgarpour 2025)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from regime_jax._core.linalg import rank_one_update
from regime_jax.design.regime import initial_root
from regime_jax.interfaces import Chain, Knowledge, OptimalFor

# The factor W of V⁻¹ = WWᵀ, and the previous reward.
State = tuple[Float[Array, "D D"], Float[Array, "*H d"]]


def rpo_explore(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Chain:
    """The optimal policy of θ ~ N(0, V⁻¹) against the previous one. V sums realised differences."""

    def draw(key: PRNGKeyArray, factor: Array) -> Array:
        return (factor @ jax.random.normal(key, (len(factor),))).reshape(knowledge.shape)

    def propose(key: PRNGKeyArray, state: State) -> tuple[State, OptimalFor]:
        factor, previous = state
        reward = draw(key, factor)
        return (factor, reward), OptimalFor(jnp.stack([previous, reward]))

    def observe(state: State, difference: Float[Array, "*H d"]) -> State:
        return rank_one_update(state[0], difference.ravel())[0], state[1]

    factor = jnp.diag(initial_root(knowledge.model, knowledge.shape, knowledge.ridge))
    return Chain((factor, draw(key, factor)), propose, observe)
