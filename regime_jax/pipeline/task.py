"""An environment together with the reward that simulated teachers and scores use."""

from jaxtyping import Array, Float, Int

from regime_jax._core.tracing import record, static
from regime_jax.mdp.simulator import Environment


@record
class Grid:
    """How to draw a task whose state s is the cell (s // columns, s % columns).

    Attributes:
        terrain: for each cell, the index of the feature that it shows.
        moves: each action's change of (row, column).
    """

    terrain: Int[Array, "rows columns"]
    moves: tuple[tuple[int, int], ...] = static()


@record
class Task:
    """An environment and its true reward, which the learner never sees.

    `theta` is `[d]` for one reward at all steps, or `[H,d]` for one at each.
    """

    mdp: Environment
    theta: Float[Array, "*H d"]
    feature_names: tuple[str, ...] | None = static(default=None)
    action_names: tuple[str, ...] | None = static(default=None)
    grid: Grid | None = None
