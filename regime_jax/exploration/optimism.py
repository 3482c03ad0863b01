"""Algorithm 4's backward pass: value iteration whose only reward is the uncertainty."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax._core.tracing import record, static
from regime_jax.mdp.policies import choose
from regime_jax.planning.passes import backward_pass

# The default λ, as a share of a feature's squared size. At the paper's 1, a pair that was tried
# once is half forgotten.
RELATIVE_RIDGE = 0.04
# An untried pair's bonus is then 1, so that Q stays under its ceiling and still ranks the actions.
PRACTICAL_BONUS = RELATIVE_RIDGE**0.5


@record
class Optimism:
    """The explorer's settings.

    Attributes:
        bonus: β_ex.
        ridge: λ_ex, or None for one that is small beside the features, whatever their units.
        paper: follow the printed algorithm. It shrinks an untried action's next value towards 0,
            which is pessimistic, and breaks ties by taking the first action.
    """

    bonus: Float[Array, ""]
    ridge: Float[Array, ""] | None
    horizon: int = static()
    paper: bool = static(default=False)

    def scores(self, step: Array, expected: Array, widths: Array) -> Array:
        """Q_h, from the regression's estimate of the next value and its width."""
        ceiling = (self.horizon - step).astype(expected.dtype)
        bonus = jnp.minimum(self.bonus * widths, ceiling)
        return jnp.minimum(jnp.clip(expected + bonus / self.horizon, 0, ceiling) + bonus, ceiling)

    def centre(self, later: Float[Array, "S"]) -> Float[Array, ""]:
        """The next value that an untried action is credited with."""
        return jnp.zeros(()) if self.paper else later.max()

    def probabilities(self, scores: Float[Array, "A"]) -> Float[Array, "A"]:
        greedy = choose(scores)[1]
        return jax.nn.one_hot(jnp.argmax(greedy), len(scores)) if self.paper else greedy

    def plan(
        self, states: int, estimate: Callable[[Array, Array], tuple[Array, Array]]
    ) -> Float[Array, "H A S"]:
        """Q at every step, where `estimate(step, values)` gives a backup and its widths."""

        def update(step: Array, later: Array) -> tuple[Array, Array]:
            centre = self.centre(later)
            expected, widths = estimate(step, later - centre)
            scores = self.scores(step, expected + centre, widths)
            return scores.max(0), scores

        return backward_pass(self.horizon, states, update)[1]
