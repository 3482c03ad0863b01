"""`sweep`: from a description to a table, through a folder from which it can always resume."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from regime_jax._core import checks
from regime_jax.pipeline.config import Config
from regime_jax.sweeps.cells import Cell, make_cells
from regime_jax.sweeps.cluster import from_leader, is_leader, obey_sigterm, together
from regime_jax.sweeps.devices import Machine, this_machine
from regime_jax.sweeps.folder import Folder
from regime_jax.sweeps.identity import Prints, cell_prints, changed
from regime_jax.sweeps.programs import Engine
from regime_jax.sweeps.progress import Meter
from regime_jax.sweeps.resuming import checked_prints, only_to_be_read
from regime_jax.sweeps.spec import Spec, read_spec
from regime_jax.sweeps.steps import plant
from regime_jax.sweeps.workers import Workers

# Chunks that finish within one wait share a file. It grows with the time spent, between these.
WAIT_SECONDS = (0.25, 30)


def sweep(
    spec: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    seeds: int | None = None,
    env: Any = None,
    grid: Mapping[str, Any] | None = None,
    config: Config | Mapping[str, Any] | None = None,
    memory: float | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Run every cell of a grid for every seed, and give one row for each run.

    A seed's row is `run(run_key, task, config)` for the task that `task_key` draws, where
    `task_key, run_key = jax.random.split(jax.random.key(seed))`.

    Args:
        spec: a TOML file, or a dict of the same form. The keywords take the place of its entries.
        out: the folder for results.parquet, from which the same call resumes. By default none.
        seeds: how many, from 0.
        env: a task's name, a `Task`, a function `(key, **settings) -> Task` that JAX can trace
            or that gives a Python environment, or
            a dict with one of these as "name" and its settings.
        grid: for each axis, a list of values, or a dict from the names to show to the values.
        config: the settings that do not vary.
        memory: the gigabytes to use on each device. By default most of what is free.
        progress: report on standard error.

    Under `jax.distributed` every process makes the same call. Process 0 alone writes the folder
    and gets the rows; the others get an empty table.
    """
    if memory is not None:
        checks.scalar("memory", memory, positive=True)
    described = read_spec(spec, seeds=seeds, env=env, grid=grid, config=config)
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        return launch(described, Path(path), this_machine(memory), progress)


def launch(spec: Spec, path: Path, machine: Machine, progress: bool) -> pd.DataFrame:
    obey_sigterm()
    cells = make_cells(spec)
    with Folder(path, spec) as folder:
        if any(each != folder.description for each in together(lambda: folder.description)):
            raise ValueError("the processes were given different sweeps")
        stored, done = from_leader(folder.claim)
        if not (stored and only_to_be_read(folder, stored, done)):
            engine = Engine(spec, plant(cells), machine)
            prints = checked_prints(folder, stored, done, engine, cells)
            if not done.all():
                engine.done = done
                with Meter(int(done.sum()), done.size, progress and is_leader()) as meter:
                    _fill(engine, cells, prints, folder, meter)
        return folder.finish() if is_leader() else pd.DataFrame()


def _fill(engine: Engine, cells: list[Cell], prints: Prints, folder: Folder, meter: Meter) -> None:
    """Run what is missing. The processes share it out, and send their rows to one."""

    def get_ready() -> dict[str, Any]:
        meter.compiling(len(engine.programs))
        engine.compile()
        return engine.machine.summary() | {"widths": engine.widths, "workers": engine.workers}

    def note_state() -> None:
        if is_leader() and engine.spec.own:
            folder.note_state(changed(prints, cell_prints(engine, cells, probe=False)))

    from_leader(folder.begin, prints, together(get_ready))
    meter.running()
    with contextlib.ExitStack() as stack:
        stack.callback(note_state)
        workers, ended = stack.enter_context(Workers(engine)), False
        while not ended:
            reports = together(lambda: workers.collect(np.clip(meter.elapsed / 100, *WAIT_SECONDS)))
            ended = all(last for _, last in reports)
            if tables := [table for tables, _ in reports for table in tables]:
                if meter.done == meter.before:
                    # Before the first rows too, since a killed process records nothing.
                    together(note_state)
                rows = pa.concat_tables(tables, promote_options="default")
                from_leader(folder.add, rows)
                meter.advance(len(rows), int(rows["failed"].to_numpy().sum()))
