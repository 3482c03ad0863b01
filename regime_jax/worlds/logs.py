"""Logged episodes as a world. Nothing is stepped: running a policy looks up an episode like it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray

from regime_jax._core.tracing import kernel, record, static, take
from regime_jax.interfaces import Policy, Trajectory
from regime_jax.mdp.rollouts import Roller, single_roller
from regime_jax.worlds.features import Indicators
from regime_jax.worlds.spaces import Described, Spaces

# A policy is matched with the best of this many random episodes, judged at this many steps each.
CANDIDATES = JUDGED_STEPS = 16


@record
class Logs(Described):
    """A `World` of recorded episodes, made by `envs.from_logs`. It holds none of their rewards.

    Attributes:
        episodes: with each action as the number of the nearest of `spaces.choices`, and each
            episode's place as its `seed`.
        entries: the actions as they were logged.
        names: those of the user's features, if there are any.
    """

    traced: ClassVar[bool] = False
    live: ClassVar[bool] = False
    bounds: ClassVar[None] = None

    episodes: Trajectory
    entries: Float[np.ndarray, "K H m"]
    spaces: Spaces
    names: tuple[str, ...] = static()

    @property
    def horizon(self) -> int:
        return self.entries.shape[1]

    @functools.cached_property
    def indicators(self) -> Indicators | None:
        return None if self.names or self.continuous else Indicators(self.spaces)

    @property
    def feature_names(self) -> Sequence[str]:
        return self.names if self.indicators is None else self.indicators.names

    @functools.cached_property
    def whole(self) -> Int[np.ndarray, "n"]:
        """The episodes that can be compared. One that was cut short would seem to earn less."""
        return np.flatnonzero(~np.asarray(self.episodes.cut))

    @functools.cached_property
    def by_outcome(self) -> bool:
        """Whether a numbered observation and an action have had different features."""
        logged = jax.device_get(self.episodes)
        if self.continuous:
            return False
        pairs = (logged.states[:, :-1] * self.actions + logged.actions)[logged.active]
        _, firsts, places = np.unique(pairs, return_index=True, return_inverse=True)
        features = logged.features[logged.active]
        return not np.allclose(features, features[firsts[places]])

    def noise(self, key: PRNGKeyArray) -> PRNGKeyArray:
        return key

    def roller(self) -> Roller:
        return single_roller(self)

    def run(self, keys: Key[Array, "R M"], policies: Policy) -> Trajectory:
        steps = dataclasses.replace(self.episodes, features=self.episodes.active, remainder=None)
        return take(
            self.episodes, np.asarray(_likest(keys, policies, self.spaces, steps, self.whole))
        )


@kernel()
def _likest(
    keys: Key[Array, "R M"], policies: Policy, spaces: Spaces, logs: Trajectory, whole: Any
) -> Int[Array, "R M"]:
    """For each key, the candidate whose actions its policy would most likely have taken."""

    def one(key: PRNGKeyArray, policy: Policy) -> Array:
        def chance(row: Array, share: Array) -> Array:
            step = (share * logs.active[row].sum()).astype(int)
            state, action = logs.states[row, step], logs.actions[row, step]
            return policy.distribution(spaces, step, state, None)[action]

        rows = jax.random.choice(key, whole, (CANDIDATES,))
        shares = jnp.arange(JUDGED_STEPS) / JUDGED_STEPS
        return rows[jax.vmap(jax.vmap(chance, (None, 0)), (0, None))(rows, shares).sum(1).argmax()]

    return jax.vmap(jax.vmap(one), (0, None))(keys, policies)


@record
class LoggedRewards:
    """The rewards that were logged, as a function of episodes, for a simulated teacher."""

    rewards: Float[np.ndarray, "K H"] | None

    def __call__(self, episodes: Trajectory) -> Float[np.ndarray, "*batch H"]:
        if self.rewards is None:
            raise ValueError(
                "these logs have no rewards for a simulated teacher to follow. Give rewards, or "
                "ask people: with a study, a Learner or Config(teacher=)"
            )
        return np.asarray(self.rewards)[np.asarray(episodes.seed)]


def lasting(lengths: Int[np.ndarray, "K"], horizon: int) -> Bool[np.ndarray, "K H"]:
    return np.arange(horizon) < lengths[:, None]
