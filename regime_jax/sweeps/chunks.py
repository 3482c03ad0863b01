"""Running a chunk: some seeds of a family's trees, stage by stage, with shared steps made once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa
from jaxtyping import Int

from regime_jax._core.tracing import take
from regime_jax.sweeps.cells import blamed_on
from regime_jax.sweeps.devices import Lanes
from regime_jax.sweeps.exhaustion import watching_memory
from regime_jax.sweeps.families import Family, Group
from regime_jax.sweeps.programs import EDITION, Engine
from regime_jax.sweeps.steps import Step


class Runs(NamedTuple):
    """A chunk's runs, in the order of the devices.

    Attributes:
        root: numbers the pairs of a tree and a seed. The runs of one are on one device.
        group: as in `Family`, and so is `row`.
        slots: for each stage so far, where on its device the run's output is.
    """

    cell: Int[np.ndarray, "n"]
    seed: Int[np.ndarray, "n"]
    root: Int[np.ndarray, "n"]
    device: Int[np.ndarray, "n"]
    group: Int[np.ndarray, "n stages"]
    row: Int[np.ndarray, "n stages"]
    slots: tuple[Int[np.ndarray, "n"], ...]


def run_chunk(
    engine: Engine, family: Family, trees: Int[np.ndarray, "n"], seeds: Int[np.ndarray, "n"]
) -> Iterator[pa.Table]:
    """The missing rows of each pair of a tree, given by its place in the family, and a seed."""
    if not family.groups:
        return (row for seed in seeds for row in _in_python(engine, family.trees[0], seed, ()))
    cells = family.cells[trees]
    root, place = np.nonzero((cells >= 0) & ~engine.done[cells, seeds[:, None]])
    device = root * len(engine.layout.devices) // len(trees)
    group, row = family.group[trees[root], place], family.row[trees[root], place]
    runs = Runs(cells[root, place], seeds[root], root, device, group, row, ())
    return _descend(engine, family, runs, ())


def _descend(
    engine: Engine, family: Family, runs: Runs, above: tuple[Any, ...]
) -> Iterator[pa.Table]:
    """Take the runs through the next stage a call at a time, and each call's through the rest."""
    depth = len(above)
    width = engine.widths[depth]
    for number in np.unique(runs.group[:, depth]):
        group, alike = family.groups[number], take(runs, runs.group[:, depth] == number)
        # Runs that share this step and their seed are one lane.
        names = alike.root * len(group.steps) + alike.row[:, depth]
        _, first, lane = np.unique(names, return_index=True, return_inverse=True)
        devices = alike.device[first]
        calls, slots = np.divmod(np.arange(len(first)) - np.searchsorted(devices, devices), width)
        alike = alike._replace(slots=(*alike.slots, slots[lane]))
        for call in range(calls.max() + 1):
            output = _call(engine, group, take(alike, first[calls == call]), above)
            served = take(alike, calls[lane] == call)
            if group.steps[0].below:
                yield from _descend(engine, family, served, (*above, output))
            else:
                columns = take(output, served.device * width + served.slots[-1])
                yield pa.table({"cell": served.cell, "seed": served.seed} | columns)
            # Otherwise it stays on the devices while the next call runs.
            del output


def _call(engine: Engine, group: Group, runs: Runs, above: tuple[Any, ...]) -> Any:
    """Run one lane for each of the runs. The last stage's output comes back to the host."""
    step, devices = group.steps[0], len(engine.layout.devices)
    width = engine.widths[step.depth]
    # Padding repeats the first lane. Every slot of a vectorised call holds a real output.
    order = np.zeros(devices * width, int)
    order[runs.device * width + runs.slots[-1]] = np.arange(len(runs.cell))
    lanes = Lanes(
        runs.seed[order].astype(np.uint32),
        take(group.tables, runs.row[order, step.depth]),
        tuple(slots[order].astype(np.int32) for slots in runs.slots[:-1]),
    )
    counts = np.bincount(runs.device, minlength=devices).astype(np.int32)
    with watching_memory(step, width):
        batch = jax.device_put((lanes, counts), engine.layout.sharding("lanes"))
        # A failure can show only once the output is awaited or fetched.
        output = jax.block_until_ready(engine.bound[step].compiled(*batch, group.shared, above))
        return output if step.below else jax.device_get(output)


def _in_python(
    engine: Engine, step: Step, seed: np.integer, above: tuple[Any, ...]
) -> Iterator[pa.Table]:
    if engine.done[step.cells, seed].all():
        return
    edition = engine.python_code if engine.editable else None
    with blamed_on(engine.spec, step.cells[0]), EDITION(edition), watching_memory(step, 1):
        output = step.stage(np.uint32(seed), step.settings, *above)
        if not step.below:
            output = {name: np.asarray(number)[None] for name, number in output.items()}
    for later in step.below:
        yield from _in_python(engine, later, seed, (*above, output))
    if not step.below:
        yield pa.table({"cell": step.cells[:1], "seed": [seed]} | output)
