"""Built-in tasks, and adapters for Gymnasium and for the user's own files."""

from regime_jax.envs.continuous import continuous_linear, puddle_world
from regime_jax.envs.finite import combination_lock, garnet, gridworld, random_linear, river_swim
from regime_jax.envs.gym import from_gymnasium
from regime_jax.envs.loading import BUILT_IN, from_npz, load

__all__ = [
    "BUILT_IN",
    "combination_lock",
    "continuous_linear",
    "from_gymnasium",
    "from_npz",
    "garnet",
    "gridworld",
    "load",
    "puddle_world",
    "random_linear",
    "river_swim",
]
