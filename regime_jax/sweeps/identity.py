"""What a folder records of its sweep, and whether another launch would give the same rows."""

import ast
import collections
import dataclasses
import functools
import importlib.metadata
import math
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from regime_jax.envs.loading import from_npz, task_maker
from regime_jax.pipeline.task import Task
from regime_jax.sweeps.cells import Cell
from regime_jax.sweeps.fingerprint import fingerprints, joined
from regime_jax.sweeps.programs import Engine
from regime_jax.sweeps.settings import ENV, Setting, is_own
from regime_jax.sweeps.spec import Spec

LIBRARIES = ("regime-jax", "jax", "jaxlib", "optax", "numpy", "pandas", "pyarrow")
# No jaxpr shows what these do: they compile it, and turn its outputs into rows.
DECISIVE = ("regime-jax", "jax", "jaxlib")
# JAX's settings that change random draws.
NUMERICS = {
    "random": "jax_default_prng_impl",
    "threefry_partitionable": "jax_threefry_partitionable",
    "random_seed_offset": "jax_random_seed_offset",
    "high_dynamic_range_gumbel": "jax_high_dynamic_range_gumbel",
}
STAGES = {
    "draw": "the task",
    "explore": "the exploration (the task's dynamics, or the explorer)",
    "label": "the labelling (the method, the teacher, or the task's steps and reward)",
    "finish": "the fit and the score",
}
# The episodes of random actions that show what a Python environment does.
PROBES = 4
SHOWN_CHANGES = 4
# The settings that may be the user's own code, besides the teacher.
OWN = ("method", "explorer", "planner", "reward")

# For each part, its hash in each cell, or None in a cell that does not use it.
Prints = dict[str, list[str | None]]


def describe(spec: Spec) -> dict[str, Any]:
    """`spec`, which reads as a spec again; `contents` for what it only names; and `numerics`."""
    written: dict[str, Any] = {"seeds": spec.seeds}
    for setting, value in spec.fixed.items():
        written.setdefault(setting.section, {})[setting.name] = _json(value)
    written["grid"] = {axis.column: list(map(_json, axis.labels.to_pylist())) for axis in spec.axes}
    numerics = {name: jax.config.values.get(setting) for name, setting in NUMERICS.items()}
    numerics["precision"] = jax.dtypes.canonicalize_dtype(float).name
    return {"spec": written, "contents": list(_only_named(spec)), "numerics": numerics}


def _only_named(spec: Spec) -> Iterator[str]:
    """The settings whose values cannot be made again from what is written."""

    def is_written(setting: Setting, label: Any, value: Any) -> bool:
        if setting == ENV and isinstance(value, str) and task_maker(value) is from_npz:
            return False
        return isinstance(value, str | int | float | None) and label == value

    yield from (str(name) for name, x in spec.fixed.items() if not is_written(name, x, x))
    for _, setting, labels, values in spec.axes:
        if not all(is_written(setting, *x) for x in zip(labels.to_pylist(), values, strict=True)):
            yield str(setting)


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """How two descriptions differ, apart from seeds, the order of things, and added grid values."""
    old, new = _entries(stored), _entries(wanted)
    # An earlier release recorded fewer of them.
    old = wanted["numerics"] | old

    def kept(name: str) -> bool:
        if name.startswith("grid.") and name in old and name in new:
            return all(label in new[name] for label in old[name])
        return old.get(name) == new.get(name)

    return [
        f"{name} was {old.get(name, 'not set')} and is now {new.get(name, 'not set')}"
        for name in old | new
        if not kept(name)
    ]


def _entries(description: dict[str, Any]) -> dict[str, Any]:
    tables = {name: table for name, table in description["spec"].items() if name != "seeds"}
    return description["numerics"] | {
        f"{section}.{name}": value
        for section, table in tables.items()
        for name, value in table.items()
    }


def _json(value: Any) -> Any:
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__name__", type(value).__name__)


def stored_cells(stored: dict[str, Any], wanted: dict[str, Any]) -> Int[np.ndarray, "n"]:
    """Where each cell of the stored grid, in its order, lies in the wanted grid."""
    grid, cells = wanted["spec"]["grid"], np.zeros(1, int)
    sizes = list(map(len, grid.values()))
    for column, labels in stored["spec"]["grid"].items():
        stride = math.prod(sizes[list(grid).index(column) + 1 :])
        cells = np.add.outer(cells, [stride * grid[column].index(x) for x in labels]).ravel()
    return cells


def versions() -> dict[str, str]:
    installed = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return {"python": platform.python_version(), **installed}


def other_release(stored: dict[str, Any]) -> str | None:
    """Name the release that made a folder's rows, unless it is this one."""
    old, new = stored["launches"][-1]["versions"], versions()
    for name in DECISIVE:
        if old[name] != new[name]:
            return f"{name} {old[name]}, and this is {new[name]}"
    return None if "fingerprints" in stored else "an earlier release of regime-jax"


def cell_prints(engine: Engine, cells: Sequence[Cell], probe: bool = True) -> Prints:
    """Hash what decides the rows of a traced engine's cells. With `probe`, environments step."""
    found: dict[int, list[dict[str, str]]] = {cell.index: [] for cell in cells}
    code = {program: fingerprints({"": program.code}) for program in engine.programs.values()}
    for tree in engine.trees:
        for step in () if tree in engine.in_python else tree.walk():
            read = dict(code[engine.bound[step]])
            leaves = fingerprints({"": jax.tree.leaves(step.settings)})[""]
            read[STAGES[step.stage.__name__]] = joined(read.pop(""), leaves)
            for index in step.cells:
                found[index].append(read)
    in_python, tasks = {index for tree in engine.in_python for index in tree.cells}, {}
    for cell in (cell for cell in cells if cell.index in in_python):
        if cell.task not in tasks:
            tasks[cell.task] = _python_task(cell, probe)
        settings = {f"the {name}": getattr(cell.config, name) for name in OWN}
        settings["the teacher"] = cell.config.teacher
        found[cell.index] += [tasks[cell.task], fingerprints(settings)]
    prints: Prints = collections.defaultdict(lambda: [None] * len(cells))
    for at, cell in enumerate(cells):
        prints["what JAX can trace"][at] = joined(cell.index in in_python)
        for read in found[cell.index]:
            for name, digest in read.items():
                prints[name][at] = joined(prints[name][at], digest)
    return dict(prints)


def _python_task(cell: Cell, probe: bool) -> dict[str, str]:
    world: Any = cell.sketch.mdp
    roots = {
        "the version of Python": platform.python_version_tuple()[:2],
        "regime-jax's code": _library_code(),
        "the task": [cell.task, None if world.traced or isinstance(cell.task, Task) else world],
    }
    if world.traced or not world.live:
        return fingerprints(roots)
    with world.lock:
        first, second = fingerprints(roots), fingerprints(roots)
    # Each made a new environment. What differs, such as the time, says nothing about an edit.
    found = dict(sorted(first.items() & second.items()))
    # Episodes show what no reading of Python can, unless the environment ignores its seed.
    if probe and (episodes := _episodes(world)) == _episodes(world):
        found["what the environment does"] = episodes
    return found


def _episodes(world: Any) -> str:
    seen: list[Any] = []

    def note(episode: Any, rewards: list[Any], frames: list[Any]) -> None:
        parts = (episode.states, episode.features, episode.active, np.hstack(rewards))
        seen.extend(np.asarray(part, np.float32) for part in parts)

    fresh = dataclasses.replace(world, listener=note, copies=[world.make()])
    for seed in range(PROBES):
        fresh.play_at_random(seed)
    return fingerprints({"": seen})[""]


@functools.cache
def _library_code() -> str:
    """A hash of the code that a run goes through, without its comments."""
    root = Path(__file__).parents[1]
    files = sorted(path.relative_to(root) for path in root.rglob("*.py"))
    used = [root / file for file in files if file.parts[0] not in ("cli", "plots", "study")]
    return joined(*(ast.unparse(ast.parse(file.read_bytes())) for file in used))


def changed(old: Prints, new: Prints) -> dict[str, list[int]]:
    """The parts whose hashes differ, each with the places of the cells in which they do."""
    # A part that comes or goes also changes the part that reads it.
    places = {
        name: [
            at
            for at, pair in enumerate(zip(old[name], new[name], strict=True))
            if all(pair) and pair[0] != pair[1]
        ]
        for name in new
        if name in old
    }
    return {name: cells for name, cells in places.items() if cells}


def explain(changes: dict[str, list[int]], spec: Spec) -> str:
    """Say what has changed, given the cells in which each part has."""
    cell = min(map(min, changes.values()))
    names = [name for name, cells in changes.items() if cell in cells]
    if stages := [name for name in STAGES.values() if name in names]:
        # A later stage changes with an earlier one.
        names = [name for name in names if name not in stages[1:]]
    more = f" and {len(names) - SHOWN_CHANGES} more" if len(names) > SHOWN_CHANGES else ""
    where = f", where {spec.name(cell)}" if spec.axes else ""
    own = [_json(value) for name, value in spec.settings(cell).items() if is_own(name, value)]
    suspects = f"{', '.join(map(str, own))}, what that reads, or " if own else ""
    hint = f". The edit is in {suspects}regime-jax's own code" if set(names) <= {*stages} else ""
    return f"there is a change in {', '.join(names[:SHOWN_CHANGES])}{more}{where}{hint}"
