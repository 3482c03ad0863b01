"""Generic features of an observation and an action, for a reward that has no features given."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from regime_jax._core.linalg import safe_divide
from regime_jax._core.tracing import kernel, merged, record
from regime_jax._core.units import episode_factor, value_units
from regime_jax.interfaces import Trajectory, Visited

WAVES = 48
# Each block's size sets its share of the prior. Simple rewards are the likelier ones.
CONSTANT, LINEAR, SQUARE, PRODUCT, WAVY, ACTION = 1.0, 1.0, 0.5, 0.5, 1.0, 0.2
# Up to this many numbers of an observation, each two are multiplied.
MAX_MULTIPLIED = 12
# An ending pays once, so it is worth this share of a whole episode's steps.
ENDING = 0.25
# Generic features are sized already, and share the range of a standardised quantity.
GENERIC_RANGE = 3


@record
class GenericFeatures:
    """A constant, a quadratic and random Fourier features; the action; and how an episode ends.

    Attributes:
        centre: of the observations that exploration found.
        spread: their standard deviation.
        actions: each action as numbers: scaled to [−1, 1] if it is a quantity, or else one-hot.
        bounds: those of a continuous action's entries, which are scaled in the same way.
    """

    centre: Float[Array, "n"]
    spread: Float[Array, "n"]
    actions: Float[Array, "A m"]
    frequencies: Float[Array, "n+m waves"]
    phases: Float[Array, "waves"]
    ending: Float[Array, ""]
    bounds: Float[Array, "2 m"] | None = None

    @staticmethod
    def draw(
        key: PRNGKeyArray,
        centre: Array,
        spread: Array,
        actions: Array,
        horizon: int,
        bounds: Any = None,
    ) -> "GenericFeatures":
        for_frequencies, for_phases = jax.random.split(key)
        widths = jnp.concatenate(
            [jnp.full(len(centre), len(centre) ** -0.5), jnp.full(actions.shape[1], ACTION)]
        )
        # Several length scales, around the typical distance between two observations.
        scales = widths[:, None] * jnp.geomspace(0.7, 2, WAVES)
        frequencies = scales * jax.random.normal(for_frequencies, scales.shape)
        phases = jax.random.uniform(for_phases, (WAVES,), maxval=2 * jnp.pi)
        ending = jnp.asarray(max(1.0, ENDING * horizon))
        bounds = None if bounds is None else jnp.asarray(bounds, float)
        return GenericFeatures(centre, spread, actions, frequencies, phases, ending, bounds)

    def __call__(
        self,
        observation: Float[Array, "*batch n"],
        action: Int[Array, "*batch"] | Float[Array, "*batch m"],
        reached: Float[Array, "*batch n"],
        ended: Float[Array, "*batch"],
    ) -> Float[Array, "*batch d"]:
        """The features of steps. `ended` is the probability that the episode ends at `reached`."""
        here, there = ((point - self.centre) / self.spread for point in (observation, reached))
        control, share = self._control(action), len(self.centre) ** -0.5
        one = jnp.ones_like(here[..., :1])
        rows, columns = np.triu_indices(len(self.centre) * (len(self.centre) <= MAX_MULTIPLIED), 1)
        angles = jnp.concatenate([here, control], -1) @ self.frequencies + self.phases
        blocks = [
            CONSTANT * one,
            LINEAR * share * here,
            SQUARE * share * (here**2 - 1),
            PRODUCT * share * here[..., rows] * here[..., columns],
            WAVY * (2 / len(self.phases)) ** 0.5 * jnp.cos(angles),
            ACTION * jnp.concatenate([control, control**2], -1),
            self.ending * ended[..., None] * jnp.concatenate([one, share * there / 2], -1),
        ]
        return jnp.concatenate(blocks, -1)

    def plain(self, features: Float[Array, "*batch d"]) -> Float[Array, "*batch n+m+1"]:
        """What features were made of: the observation, the action as numbers, and the ending."""
        size, entries = len(self.centre), self.actions.shape[1]
        end = features.shape[-1] - size - 1
        here = features[..., 1 : size + 1] * size**0.5 / LINEAR
        control = features[..., end - 2 * entries : end - entries] / ACTION
        ended = features[..., end, None] / self.ending
        return jnp.concatenate([self.centre + self.spread * here, control, ended], -1)

    def _control(self, action: Array) -> Float[Array, "*batch m"]:
        if jnp.issubdtype(action.dtype, jnp.integer):
            return self.actions[action]
        assert self.bounds is not None
        return safe_divide(2 * action - self.bounds.sum(0), self.bounds[1] - self.bounds[0])


def action_codes(world: Any) -> Float[Array, "A m"]:
    """A world's listed actions as numbers."""
    if world.spaces is not None:
        return jnp.asarray(world.spaces.action_codes(), float)
    return jnp.eye(world.actions) if world.bounds is None else world.bounds[:0]


def observed(world: Any, episodes: Trajectory) -> Trajectory:
    """A batch with its observations as its states. With no world, they are so already."""
    if world is None or world.spaces is not None:
        return episodes
    return dataclasses.replace(episodes, states=jax.vmap(jax.vmap(world.observe))(episodes.states))


def endings(episodes: Trajectory) -> Bool[Array, "K H"]:
    """The steps that end a batch's episodes. The horizon is no ending, nor is that of a log."""
    going_on = jnp.concatenate([episodes.active[:, 1:], episodes.active[:, -1:]], 1)
    ended = episodes.active & ~going_on
    return ended if episodes.cut is None else ended & ~episodes.cut[:, None]


def described(generic: GenericFeatures | None, world: Any, episodes: Trajectory) -> Trajectory:
    """A batch with generic features, or as it is if the world has its own."""
    if generic is None:
        return episodes
    return dataclasses.replace(episodes, features=_along(generic, observed(world, episodes)))


@kernel()
def _along(generic: GenericFeatures, seen: Trajectory) -> Float[Array, "K H d"]:
    features = generic(seen.states[:, :-1], seen.actions, seen.states[:, 1:], endings(seen))
    return jnp.where(seen.active[..., None], features, 0)


def step_units(
    generic: GenericFeatures | None, visited: Visited, horizon: int
) -> Float[Array, "d"]:
    """The units of the features of a continuous world's steps."""
    if generic is not None:
        return jnp.full(visited.features.shape[-1], GENERIC_RANGE * episode_factor(horizon), float)
    return value_units(*merged((visited.features, visited.seen))) * episode_factor(horizon)
