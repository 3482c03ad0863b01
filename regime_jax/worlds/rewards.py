"""True rewards that are not linear in known features. Only teachers and scores read them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, record, take
from regime_jax.interfaces import Trajectory
from regime_jax.worlds.python import PythonWorld, digest


@record
class RewardFunction:
    """A reward `(state, action) -> number`, as a function of whole episodes."""

    function: Partial

    @kernel()
    def __call__(self, episodes: Trajectory) -> Float[Array, "*batch H"]:
        reward: Any = self.function
        for _ in range(episodes.active.ndim):
            reward = jax.vmap(reward)
        before = take(episodes.states, (*[slice(None)] * (episodes.active.ndim - 1), slice(-1)))
        rewards = jnp.asarray(reward(before, episodes.actions), float)
        if rewards.shape != episodes.active.shape:
            raise ValueError("the reward function must return one number")
        return jnp.where(episodes.active, rewards, 0)


class RewardLog:
    """A Python environment's own rewards, for the episodes that its world has run."""

    def __init__(self, world: PythonWorld) -> None:
        self.rewards: dict[bytes, np.ndarray] = {}
        self.world = dataclasses.replace(world, listener=self._note)

    @staticmethod
    def beside(world: PythonWorld) -> tuple[PythonWorld, "RewardLog"]:
        """The world with a new log listening to it, and that log."""
        log = RewardLog(world)
        return log.world, log

    def _note(self, episode: Trajectory, rewards: list[Any], frames: list[Any]) -> None:
        row = np.array(rewards, float).reshape(len(rewards), -1)
        if row.shape[1] != 1 or not np.isfinite(row).all():
            raise ValueError(
                "a simulated teacher needs one finite reward for each step, and the environment "
                f"gave {rewards[np.argmin(np.isfinite(row).all(1))]!r}. Wrap it to give one"
            )
        self.rewards[digest(episode)] = np.pad(row[:, 0], (0, len(episode.actions) - len(row)))

    def __call__(self, episodes: Trajectory) -> Float[np.ndarray, "*batch H"]:
        episodes, rewards = jax.device_get(episodes), np.zeros(episodes.active.shape)
        for index in np.ndindex(*rewards.shape[:-1]):
            episode = take(episodes, index)
            if digest(episode) not in self.rewards:
                # It comes from a saved state, and was run by another process.
                self.world.replay(episode)
            if digest(episode) not in self.rewards:
                raise ValueError("these episodes were not run in this task, and cannot be replayed")
            rewards[index] = self.rewards[digest(episode)]
        return rewards


def checked_reward(theta: Any, horizon: int, dimension: int) -> Any:
    """Weights of the right shape, or a function of episodes as it is."""
    return theta if callable(theta) else checks.theta(theta, horizon, dimension)


def step_rewards(theta: Any, episodes: Trajectory) -> Float[Array, "*batch H"]:
    return theta(episodes) if callable(theta) else jnp.sum(episodes.features * theta, -1)
