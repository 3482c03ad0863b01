"""One episode of a Python environment, while it is in progress."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Bool

from regime_jax.interfaces import Trajectory

if TYPE_CHECKING:
    from regime_jax.worlds.python import PythonWorld


class Player:
    """Steps an environment, and records what happens."""

    def __init__(
        self, world: "PythonWorld", env: Any, seed: int, pending: list[np.ndarray]
    ) -> None:
        self.world, self.env, self.seed, self.pending = world, env, seed, pending
        self.states: list[Any] = []
        self.masks: list[np.ndarray] = []
        self.actions: list[Any] = []
        self.features: list[Any] = []
        self.rewards: list[Any] = []
        self.frames: list[Any] = []
        self.terminated = self.over = False
        self._see(*env.reset(seed=seed))

    def step(self, action: Any) -> None:
        observation, reward, terminated, truncated, info = self.env.step(
            self.world.spaces.action(action)
        )
        self.actions.append(action)
        self.rewards.append(reward)
        self.terminated = bool(terminated)
        self.over = bool(terminated or truncated) or len(self.actions) == self.world.horizon
        if self.world.featurizer is not None:
            # A wrapper may take several inner steps for one of its own, or none.
            self.features.append(sum(self.pending, np.zeros(self.world.dimension)))
            self.pending.clear()
        self._see(observation, info)

    def _see(self, observation: Any, info: dict[str, Any]) -> None:
        self.states.append(self.world.spaces.state(observation))
        if self.world.spaces.masked:
            self.masks.append(self._mask(None if self.over else info.get("action_mask")))
        elif "action_mask" in info:
            raise ValueError('info["action_mask"] must be given from the first step on, or never')
        if self.world.film is not None:
            frame = self.world.film(self.env, len(self.actions), self.over)
            self.frames += [] if frame is None else [frame]

    def _mask(self, given: Any) -> Bool[np.ndarray, "A"]:
        mask = np.ones(self.world.actions, bool) if given is None else np.array(given, bool)
        if mask.shape != (self.world.actions,) or not mask.any():
            raise ValueError(
                f'info["action_mask"] is {given!r}, but must have a flag for each of the '
                f"{self.world.actions} actions, and allow at least one"
            )
        return mask

    def finish(self) -> Trajectory:
        world, missing = self.world, self.world.horizon - len(self.actions)
        states = np.array(self.states + self.states[-1:] * missing)
        if not np.isfinite(states).all():
            raise ValueError(
                f"an observation is not finite: {states[~np.isfinite(states).all(1)][0]}"
            )
        actions = np.array(self.actions + [0 * self.actions[0]] * missing)
        actions = actions.astype(np.int32) if actions.ndim == 1 else actions
        active = np.arange(world.horizon) < len(self.actions)
        if world.indicators is not None:
            features = world.indicators(states, actions, active, self.terminated)
        else:
            features = np.zeros((world.horizon, world.dimension))
            features[: len(self.features)] = self.features or 0
        allowed = np.array(self.masks[:-1] + self.masks[-1:] * missing) if self.masks else None
        ends = np.array(self.terminated), np.array(self.seed, np.int32)
        rounded = features.astype(jax.dtypes.canonicalize_dtype(float))
        remainder = (features - rounded).astype(rounded.dtype) if world.featurizer else None
        episode = Trajectory(states, actions, rounded, active, allowed, *ends, remainder)  # type: ignore[arg-type]
        if world.listener is not None:
            world.listener(episode, self.rewards, self.frames)
        return episode
