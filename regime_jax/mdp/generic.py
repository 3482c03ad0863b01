"""Generic features of an observation and an action, for a reward that has no features given."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from regime_jax._core.tracing import record

WAVES = 48
# Each block's size sets its share of the prior. Simple rewards are the likelier ones.
CONSTANT, LINEAR, SQUARE, PRODUCT, WAVY, ACTION = 1.0, 1.0, 0.5, 0.5, 1.0, 0.2
# Up to this many numbers of an observation, each two are multiplied.
MAX_MULTIPLIED = 12
# An ending pays once, so it is worth this share of a whole episode's steps.
ENDING = 0.25


@record
class GenericFeatures:
    """A constant, a quadratic and random Fourier features; the action; and how an episode ends.

    Attributes:
        centre: of the observations that exploration found.
        spread: their standard deviation.
        actions: each action as numbers: scaled to [−1, 1] if it is a quantity, or else one-hot.
    """

    centre: Float[Array, "n"]
    spread: Float[Array, "n"]
    actions: Float[Array, "A m"]
    frequencies: Float[Array, "n+m waves"]
    phases: Float[Array, "waves"]
    ending: Float[Array, ""]

    @staticmethod
    def draw(
        key: PRNGKeyArray, centre: Array, spread: Array, actions: Array, horizon: int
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
        return GenericFeatures(centre, spread, actions, frequencies, phases, ending)

    def __call__(
        self,
        observation: Float[Array, "*batch n"],
        action: Int[Array, "*batch"],
        reached: Float[Array, "*batch n"],
        ended: Float[Array, "*batch"],
    ) -> Float[Array, "*batch d"]:
        """The features of steps. `ended` is the probability that the episode ends at `reached`."""
        here, there = ((point - self.centre) / self.spread for point in (observation, reached))
        control, share = self.actions[action], len(self.centre) ** -0.5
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
