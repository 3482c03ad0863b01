"""A learned reward at the observations that were seen: what generic features' weights mean."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from regime_jax._core.tracing import record, static
from regime_jax.reward.embedding import Network, inputs_of
from regime_jax.worlds.spaces import entry_names


@record
class RewardMap:
    """The expected reward of a step from each observation, for each action. Use the `seen` rows."""

    observations: Float[Array, "S n"]
    rewards: Float[Array, "S A"]
    seen: Bool[Array, "S"]
    names: tuple[str, ...] = static()


def is_generic(world: Any) -> bool:
    """Whether the user gave the world no features, so that their weights would say little."""
    return not world.dimension or (not world.traced and world.indicators is not None)


def reward_map(model: Any, theta: Float[Array, "d"], network: Network | None = None) -> RewardMap:
    """Compute the reward of the steps that a model knows."""
    points, features, seen = model.visited()
    rewards = features @ theta if network is None else network(inputs_of(model, features))
    layout = model.spaces.observations if model.spaces else ("array", points.shape[1:], "float")
    return RewardMap(jnp.asarray(points, float), rewards, seen.any(1), tuple(entry_names(layout)))
