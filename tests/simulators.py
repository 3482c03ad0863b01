"""Environments as a user would write them: ordinary Python, with no table and no reward."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """Slippery cells 1 to 8. Walking off the far end finishes; the coin is at the near end."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    observation_space = spaces.Discrete(8, start=1)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.time = 3, 0
        return self.cell, {}

    def step(self, action):
        move = action if self.np_random.random() < 0.9 else self.np_random.integers(-2, 3)
        self.cell, self.time = int(np.clip(self.cell + move, 1, 8)), self.time + 1
        return self.cell, 0, self.cell == 8, self.time == 12, {}

    def render(self):
        frame = np.full((20, 160, 3), 230, np.uint8)
        frame[:, 20 * self.cell - 20 : 20 * self.cell] = (30, 90, 190)
        return frame


def corridor_features(cell, action, reached):
    return {"time": 1, "coin": cell == 1, "exit": reached == 8}


class Cart(gymnasium.Env):
    """A cart with momentum, whose one observation changes in place."""

    observation_space = spaces.Dict({"state": spaces.Box(-np.inf, np.inf, (2,), float)})
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {"state": self.np_random.uniform(-0.3, 0.3, 2) * [1, 0]}
        return self.seen, {}

    def step(self, action):
        state = self.seen["state"]
        state[1] = 0.8 * state[1] + 0.1 * (action - 1)
        state[0] += state[1]
        return self.seen, 0, False, False, {}

    def features(self, observation, action):
        place = observation["state"][0]
        return {"dock": np.exp(-8 * (place - 1) ** 2), "pit": np.exp(-8 * (place + 1) ** 2)}


def not_finite(observation, action):
    return [np.nan]


def of_outcome(observation, action, reached):
    return reached


def one_argument(observation):
    return [1]


class OwnCorridor(Corridor):
    """Its features read the environment's own state, and not the observation."""

    def features(self, observation, action):
        return {"time": 1, "coin": self.cell == 1}


class OwnCart(Cart):
    def features(self, observation, action):
        return super().features(self.seen, action)
