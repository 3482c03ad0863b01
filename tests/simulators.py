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


def one_argument(observation):
    return [1]


class OwnCorridor(Corridor):
    """Its features read the environment's own state, and not the observation."""

    def features(self, observation, action):
        return {"time": 1, "coin": self.cell == 1}


class RewardedCart(Cart):
    """It has no features, a continuous push, and a reward for being at the dock."""

    features = None
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, dock=1.0, scale=1.0):
        self.dock, self.scale = dock, scale

    def step(self, action):
        assert self.action_space.contains(action)
        seen = super().step(1 + float(action[0]))[0]
        return seen, -self.scale * abs(seen["state"][0] - self.dock), False, False, {}


class Sea(gymnasium.Env):
    """Deep Sea Treasure (Vamplew et al. 2011), with Yang et al.'s convex treasures."""

    DEPTHS = (1, 2, 3, 4, 4, 4, 7, 7, 9, 10, 11)
    TREASURES = (0.7, 8.2, 11.5, 14.0, 15.1, 16.1, 19.6, 20.3, 22.4, 23.7, 0)
    observation_space = spaces.MultiDiscrete([11, 11])
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.place = np.zeros(2, int)
        return self.place, {}

    def step(self, action):
        row, column = np.clip(self.place + [(-1, 0), (1, 0), (0, -1), (0, 1)][action], 0, 10)
        if row <= self.DEPTHS[column]:
            self.place = np.array([row, column])
        return self.place, 0, self.treasure(self.place) > 0, False, {}

    def treasure(self, place):
        return self.TREASURES[place[1]] * (place[0] == self.DEPTHS[place[1]])

    def features(self, place, action, reached):
        return {"treasure": self.treasure(reached), "step": 1}


class Gated(gymnasium.Env):
    """Three steps in a row. The best action is forbidden on the second, and taking it is a bug."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return self.cell, self.info()

    def info(self):
        return {"action_mask": np.array([1, 1, self.cell != 1], np.int8)}

    def step(self, action):
        assert self.info()["action_mask"][action], "a forbidden action was taken"
        self.cell += 1
        return self.cell, float(action), self.cell == 3, False, self.info()


class GatedTable(Gated):
    initial_state_distrib = np.eye(4)[0]
    P: ClassVar[dict] = {
        cell: {a: [(1.0, min(cell + 1, 3), a, cell >= 2)] * ((cell, a) != (1, 2)) for a in range(3)}
        for cell in range(4)
    }


class GatedLine(Gated):
    """The same, with its cell as a real number."""

    observation_space = spaces.Box(0, 3, (1,))

    def reset(self, **settings):
        cell, info = super().reset(**settings)
        return np.float32([cell]), info

    def step(self, action):
        cell, *rest = super().step(action)
        return np.float32([cell]), *rest


class Unseeded(Corridor):
    """It ignores its seed, so no episode can be replayed."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None)


class Scorer:
    def __init__(self, coin):
        self.coin = coin

    def features(self, cell, action):
        return {"coin": cell == self.coin, "push": action}


class Pushes(Corridor):
    def features(self, cell, action):
        return {"push": action}


class Doubled(gymnasium.Wrapper):
    def features(self, cell, action):
        return {"push": 2 * action}


def mirrored():
    return gymnasium.wrappers.TransformAction(Pushes(), lambda action: -action, None)


def doubled():
    return gymnasium.wrappers.TimeLimit(Doubled(Pushes()), 12)
