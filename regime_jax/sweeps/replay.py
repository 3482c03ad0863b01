"""One row of a sweep in full: its task, its learned reward and its policy."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from regime_jax.pipeline.run import Result, run
from regime_jax.pipeline.task import Task
from regime_jax.sweeps.cells import draw_task, make_cells, seed_keys
from regime_jax.sweeps.folder import read_manifest
from regime_jax.sweeps.spec import read_spec


def replay(
    folder: str | os.PathLike[str], row: pd.Series | Mapping[str, Any]
) -> tuple[Task, Result]:
    """Run a row again. It needs its axes and its seed, and a sweep of built-in parts alone."""
    manifest = read_manifest(Path(folder))
    if manifest["contents"]:
        raise ValueError(
            f"{folder} does not hold your own {', '.join(manifest['contents'])}. Call run with "
            "task_key, run_key = jax.random.split(jax.random.key(seed))"
        )
    written = manifest["spec"]
    if missing := [name for name in (*written["grid"], "seed") if name not in row]:
        raise ValueError(f"the row has no {', '.join(missing)}")
    spec = read_spec(written)
    labels = {axis.column: [row[axis.column]] for axis in spec.axes}
    one = pa.Table.from_pandas(pd.DataFrame(labels | {"seed": [row["seed"]]}))
    cell, seed = make_cells(spec)[spec.cells_of(one)[0]], int(row["seed"])
    task = draw_task(seed, cell.task)
    return task, run(seed_keys(seed)[1], task, cell.config)
