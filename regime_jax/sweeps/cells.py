"""From a cell's settings to the task and the config that `run` takes."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Key

from regime_jax._core.tracing import record, static
from regime_jax.envs.loading import BUILT_IN, from_npz, task_maker
from regime_jax.feedback.teachers import Teacher
from regime_jax.pipeline.config import Config
from regime_jax.pipeline.run import checked_task, settled_for
from regime_jax.pipeline.task import Task
from regime_jax.sweeps.settings import SECTIONS, declared_options
from regime_jax.sweeps.spec import Spec


@record
class Recipe:
    """How each seed draws its task. The real-valued settings are leaves, so they share code."""

    maker: Callable[..., Task] = static()
    sizes: tuple[tuple[str, Any], ...] = static()
    reals: dict[str, ArrayLike]

    def draw(self, key: Key[Array, ""]) -> Task:
        task = self.maker(key, **dict(self.sizes), **self.reals)
        if not isinstance(task, Task):
            raise ValueError(f"env must return a Task(mdp, theta), not {type(task).__name__}")
        return task


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """One point of the grid, with its config settled. Cells with the same task share the object.

    `sketch` is a task of the same shapes.
    """

    index: int
    task: Recipe | Task
    config: Config
    sketch: Task


def seed_keys(seed: ArrayLike) -> Key[Array, "2"]:
    """The key that draws a seed's task, and the key of its runs."""
    return jax.random.split(jax.random.key(seed))


def draw_task(seed: ArrayLike, task: Recipe | Task) -> Task:
    return task.draw(seed_keys(seed)[0]) if isinstance(task, Recipe) else task


def make_cells(spec: Spec) -> list[Cell]:
    tasks: dict[Any, Recipe | Task] = {}
    sketches: dict[Any, Task] = {}
    cells = []
    for index in range(spec.cells):
        sections: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
        for (section, name), value in spec.settings(index).items():
            sections[section][name] = value
        place = tuple(at for axis, at in spec.positions(index) if axis.setting.section == "env")
        with blamed_on(spec, index):
            if place not in tasks:
                tasks[place] = _task(spec, **sections["env"])
            task = tasks[place]
            shape = (task.maker, task.sizes) if isinstance(task, Recipe) else task
            if shape not in sketches:
                sketches[shape] = _sketch(task)
            config = settled_for(sketches[shape], _config(sections))
            cells.append(Cell(index, task, config, sketches[shape]))
    return cells


def _sketch(task: Recipe | Task) -> Task:
    """A task's shapes, found without drawing it unless it is a Python environment."""
    if isinstance(task, Task):
        return checked_task(task)
    try:
        return jax.eval_shape(lambda seed: checked_task(draw_task(seed, task)), np.uint32(0))
    except (TypeError, jax.errors.JAXIndexError):
        if (drawn := checked_task(draw_task(0, task))).mdp.traced:
            raise
        return drawn


@contextlib.contextmanager
def blamed_on(spec: Spec, cell: int) -> Iterator[None]:
    """Say which cell a refusal is about."""
    where = f" (where {spec.name(cell)})" if spec.axes else ""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{error}{where}") from error
    except (MemoryError, OverflowError) as error:
        raise ValueError(f"one run is too large for memory: {error}{where}") from None


def _task(spec: Spec, name: Any, **settings: Any) -> Recipe | Task:
    if isinstance(name, Task):
        return name
    maker = task_maker(name) if isinstance(name, str) else name
    if isinstance(name, str) and name not in BUILT_IN:
        return maker(spec.home / name if maker is from_npz else name, **settings)
    defaults = inspect.signature(maker).parameters
    reals: dict[str, Any] = {
        setting: np.asarray(value, jax.dtypes.canonicalize_dtype(float))
        for setting, value in settings.items()
        if isinstance(value, np.ndarray | jax.Array)
        or (isinstance(value, float) and type(defaults[setting].default) is not int)
    }
    sizes = sorted((setting, settings[setting]) for setting in settings.keys() - reals.keys())
    return Recipe(maker, tuple(sizes), reals)


def _config(sections: dict[str, dict[str, Any]]) -> Config:
    config = Config(**sections["config"])
    teacher = config.teacher
    if sections["teacher"]:
        if not isinstance(teacher, Teacher):
            raise ValueError(f"{', '.join(sections['teacher'])} cannot be set on your own teacher")
        teacher = dataclasses.replace(teacher, **sections["teacher"])
    read = declared_options(config.method)
    return config.replace(
        teacher=teacher,
        options={
            name: value
            for name, value in sections["options"].items()
            if name in read or not isinstance(config.method, str | None)
        },
    )
