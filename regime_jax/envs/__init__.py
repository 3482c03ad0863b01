"""Built-in tasks, and adapters for other libraries' environments, for logs and for files."""

from regime_jax.envs.adapters import from_brax, from_gymnax
from regime_jax.envs.continuous import continuous_linear, puddle_world
from regime_jax.envs.driver import driver
from regime_jax.envs.finite import combination_lock, garnet, gridworld, random_linear, river_swim
from regime_jax.envs.gym import from_gymnasium
from regime_jax.envs.loading import BUILT_IN, from_npz, load
from regime_jax.envs.logs import from_logs, from_minari

__all__ = [
    "BUILT_IN",
    "combination_lock",
    "continuous_linear",
    "driver",
    "from_brax",
    "from_gymnasium",
    "from_gymnax",
    "from_logs",
    "from_minari",
    "from_npz",
    "garnet",
    "gridworld",
    "load",
    "puddle_world",
    "random_linear",
    "river_swim",
]
