"""How many episodes a stage runs, and which of them are kept."""

from typing import TypeVar

from regime_jax._core.tracing import concatenated, leading, take

T = TypeVar("T")

# Of the episodes that are kept, this many stay those of exploration, for their variety.
KEPT_EXPLORED = 48


def episodes_within(budget: tuple[int, int, int], horizon: int) -> int:
    """The episodes that take a number of steps, held between the fewest and the most."""
    steps, fewest, most = budget
    return min(max(steps // horizon, fewest), most)


def renewed(kept: T, new: T) -> T:
    """Put new rows last, in the place of the oldest that did not come from exploration."""
    recent = take(concatenated(kept, new), slice(KEPT_EXPLORED - leading(kept), None))
    return concatenated(take(kept, slice(KEPT_EXPLORED)), recent)
