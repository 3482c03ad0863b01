"""Newton steps with a line search."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax.reward.likelihood import Objective

SEARCH_LIMIT = 30


def step_length(
    objective: Objective,
    theta: Float[Array, "D"],
    margins: Float[Array, "N"],
    direction: Float[Array, "D"],
    shifts: Float[Array, "N"],
    descent: Float[Array, ""],
) -> Float[Array, ""]:
    """A length at which the slope along `direction` has fallen from −`descent` to a tenth of it."""
    pull = objective.ridge * direction

    def refine(search: tuple[Array, ...]) -> tuple[Array, ...]:
        length, low, high, _, count = search
        moved = margins + length * shifts
        slope = objective.slopes(moved) @ shifts + pull @ (theta + length * direction)
        curvature = objective.curvatures(moved) @ shifts**2 + pull @ direction
        low, high = jnp.where(slope < 0, length, low), jnp.where(slope < 0, high, length)
        guess = jnp.minimum(length - slope / curvature, 4 * length)
        guess = jnp.where((low < guess) & (guess < high), guess, (low + high) / 2)
        searching = jnp.abs(slope) > 0.1 * descent
        return jnp.where(searching, guess, length), low, high, searching, count + 1

    one = jnp.ones_like(descent)
    start = (one, 0 * one, 64 * one, descent > 0, jnp.int32(0))
    return jax.lax.while_loop(lambda s: s[3] & (s[4] < SEARCH_LIMIT), refine, start)[0]
