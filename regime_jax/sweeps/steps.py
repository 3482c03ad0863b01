"""The work for one seed as trees of steps, in which cells share all that they have in common.

A tree draws a task, explores it, gathers labels in several ways, and finishes each cell. Every
step is given only the settings that it reads, so steps that differ in no size share their code.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from regime_jax._core.tracing import is_traced, record, static
from regime_jax.interfaces import Teach
from regime_jax.pipeline.config import Asking, Exploring, Fitting
from regime_jax.pipeline.dynamics import Dynamics
from regime_jax.pipeline.learner import explore_stage
from regime_jax.pipeline.run import checked_task, finish_stage, is_compiled, label_stage
from regime_jax.pipeline.state import State
from regime_jax.pipeline.task import Task
from regime_jax.sweeps.cells import Cell, Recipe, draw_task, seed_keys

# A larger tree is cut, so that a wide grid with few seeds still has work for every core.
TREE_CELLS = 64

T = TypeVar("T")


@record
class Finishing:
    """`labels` may be fewer than a nested design has gathered."""

    fitting: Fitting
    labels: int = static()


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """`stage(seed, settings, *the outputs of the steps above it)`, which `cells` depend on."""

    stage: Callable[..., Any]
    settings: Any
    cells: list[int]
    below: list["Step"]
    traced: bool = True

    @property
    def depth(self) -> int:
        """How many steps are above it."""
        return STAGES.index(self.stage)

    def walk(self) -> Iterator["Step"]:
        """This step and all those below it."""
        yield self
        for later in self.below:
            yield from later.walk()


def plant(cells: Iterable[Cell]) -> list[Step]:
    trees = []
    for explored in grouped(cells, lambda cell: (cell.task, _key(cell.config.stage(Exploring)))):
        ordered = [cell for group in grouped(explored, _labelling_key) for cell in group]
        for start in range(0, len(ordered), TREE_CELLS):
            trees.append(_tree(ordered[start : start + TREE_CELLS]))
    return trees


def _tree(cells: list[Cell]) -> Step:
    def step(stage: Callable[..., Any], settings: Any, served: list[Cell], below: list) -> Step:
        indices = [cell.index for cell in served]
        return Step(stage, settings, indices, below, is_compiled(cells[0].sketch, cells[0].config))

    labelling = []
    for group in grouped(cells, _labelling_key):
        most = max((cell.config for cell in group), key=lambda config: config.labels)
        finishing = [
            step(finish, Finishing(cell.config.stage(Fitting), cell.config.labels), [cell], [])
            for cell in group
        ]
        labelling.append(step(label, (most.stage(Asking), most.teacher), group, finishing))
    exploring = step(explore, cells[0].config.stage(Exploring), cells, labelling)
    return step(draw, cells[0].task, cells, [exploring])


def draw(seed: Array, task: Recipe | Task) -> Task:
    return checked_task(draw_task(seed, task))


def explore(seed: Array, settings: Exploring, task: Task) -> Dynamics:
    return explore_stage(seed_keys(seed)[1], task.mdp, settings)


def label(seed: Array, settings: tuple[Asking, Teach], task: Task, dynamics: Dynamics) -> State:
    return label_stage(seed_keys(seed)[1], task, dynamics, *settings, traced=is_traced(seed))


def finish(
    seed: Array, settings: Finishing, task: Task, _: Dynamics, state: State
) -> collections.OrderedDict[str, Array]:
    """A row: every single number in the result."""
    state = state.prefix(settings.labels)
    result = finish_stage(seed_keys(seed)[1], task, state, settings.fitting)
    # Logs give no value, unless their environment is at hand.
    outcome = result.value if (task.environment or task).mdp.live else result.theta
    return collections.OrderedDict(result.numbers(), failed=~jnp.isfinite(outcome).all())


STAGES = (draw, explore, label, finish)


def _labelling_key(cell: Cell) -> Hashable:
    asking = cell.config.stage(Asking)
    shared = dataclasses.replace(asking, labels=1) if asking.nested else asking
    return _key((shared, cell.config.teacher))


def _key(settings: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(settings)
    return structure, tuple(np.asarray(leaf).tobytes() for leaf in leaves)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()
