"""An environment together with the reward that simulated teachers and scores use."""

from typing import Any

from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Int

from regime_jax._core.tracing import record, static
from regime_jax.interfaces import World
from regime_jax.worlds.logs import LoggedRewards
from regime_jax.worlds.rewards import RewardFunction, RewardLog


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

    Attributes:
        theta: weights on the features, `[d]` for one reward at all steps or `[H,d]` for one at
            each. For a simulator it may be a function `(state, action) -> number`. That, and a
            Gymnasium environment's own reward, are kept as a function from episodes to rewards.
        optimal_value: V*, if you know it and it cannot be computed. Without it there is no gap.
        environment: for logs, the real task, if it is at hand. Only the score comes from it.
    """

    mdp: World
    theta: Any
    feature_names: tuple[str, ...] | None = static(default=None)
    action_names: tuple[str, ...] | None = static(default=None)
    grid: Grid | None = None
    optimal_value: ArrayLike | None = None
    environment: "Task | None" = None

    def __post_init__(self) -> None:
        if callable(self.theta) and not isinstance(
            self.theta, RewardFunction | RewardLog | LoggedRewards
        ):
            function = self.theta if isinstance(self.theta, Partial) else Partial(self.theta)
            object.__setattr__(self, "theta", RewardFunction(function))
