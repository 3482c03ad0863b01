"""Algorithm 4's backward pass: value iteration whose only reward is the uncertainty."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from regime_jax._core.tracing import numbered_keys, record, static
from regime_jax.mdp.passes import backward_pass
from regime_jax.mdp.policies import choose, restricted

# The default λ, as a share of a feature's squared size. At the paper's 1, a pair that was tried
# once is half forgotten.
RELATIVE_RIDGE = 0.04
# An untried pair's bonus is then 1, so that Q stays under its ceiling and still ranks the actions.
PRACTICAL_BONUS = RELATIVE_RIDGE**0.5
REPLAN_GROWTH = 2.0


@record
class Optimism:
    """The explorer's settings.

    Attributes:
        bonus: β_ex.
        ridge: λ_ex, or None for one that is small beside the features, whatever their units.
        paper: follow the printed algorithm. It shrinks an untried action's next value towards 0,
            which is pessimistic, and breaks ties by taking the first action.
        growth: on continuous states, the growth of det Λ that calls for a new plan.
    """

    bonus: Float[Array, ""]
    ridge: Float[Array, ""] | None
    horizon: int = static()
    paper: bool = static(default=False)
    growth: Float[Array, ""] | None = None

    @staticmethod
    def practical(horizon: int, ridge: Array | None = None) -> "Optimism":
        return Optimism(jnp.asarray(PRACTICAL_BONUS, float), ridge, horizon)

    def scores(self, step: Array, expected: Array, widths: Array) -> Array:
        """Q_h, from the regression's estimate of the next value and its width."""
        ceiling = (self.horizon - step).astype(expected.dtype)
        bonus = jnp.minimum(self.bonus * widths, ceiling)
        return jnp.minimum(jnp.clip(expected + bonus / self.horizon, 0, ceiling) + bonus, ceiling)

    def centre(self, later: Float[Array, "S"]) -> Float[Array, ""]:
        """The next value that an untried action is credited with."""
        return jnp.zeros(()) if self.paper else later.max()

    def probabilities(self, scores: Float[Array, "A *states"], allowed: Array | None) -> Array:
        greedy = choose(scores, None, allowed)[1]
        return jax.nn.one_hot(greedy.argmax(0), len(scores), axis=0) if self.paper else greedy

    def plan(
        self,
        states: int,
        estimate: Callable[[Array, Array], tuple[Array, Array]],
        terminal: Bool[Array, "S"] | None = None,
        allowed: Bool[Array, "A S"] | None = None,
    ) -> "Optimist":
        """Q at every step, where `estimate(step, values)` gives a backup and its widths."""

        def update(step: Array, later: Array) -> tuple[Array, Array]:
            centre = self.centre(later)
            expected, widths = estimate(step, later - centre)
            scores = self.scores(step, expected + centre, widths)
            values = restricted(scores, allowed).max(0)
            # There is nothing to find once an episode is over, however few have ended there.
            return values if terminal is None else jnp.where(terminal, 0, values), scores

        return Optimist(backward_pass(self.horizon, states, update)[1], self)


@record
class Optimist:
    """The policy that is greedy in Algorithm 4's Q."""

    scores: Float[Array, "H A S"]
    optimism: Optimism

    def distribution(self, world: Any, step: Array, state: Any, allowed: Array | None) -> Array:
        allowed = world.allowed_at(state) if allowed is None else allowed
        return self.optimism.probabilities(self.scores[step, :, state], allowed)


def episode_noise(key: Array, world: Any, numbers: range) -> Any:
    """Episode k draws from `fold_in(key, k)`, so a longer exploration begins with a shorter one."""
    return jax.vmap(world.noise)(numbered_keys(key, len(numbers), numbers.start))
