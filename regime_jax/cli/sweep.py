"""`regime sweep` and `regime plot`."""

import contextlib
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from regime_jax.cli.shared import JsonOption, print_json, reuse_compiled_code

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

SHOWN_CELLS = 60
LOOPBACK = r"(localhost|127(\.\d+){3}|\[::1\]):\d+"
VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def sweep(
    spec: Annotated[Path, typer.Argument(metavar="SPEC.toml", help="The seeds, task and grid.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to fill, or to resume.")],
    memory: Annotated[
        float | None,
        typer.Option(metavar="GB", help="For each device. By default most of what is free."),
    ] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Be one process of a SLURM or Open MPI job.")
    ] = False,
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="With no scheduler: where process 0 listens."),
    ] = None,
    processes: Annotated[int | None, typer.Option(help="With it: how many there are.")] = None,
    process: Annotated[int | None, typer.Option(help="With it: which this is, from 0.")] = None,
    json: JsonOption = False,
) -> None:
    """Run a grid of settings for many seeds, into DIR/results.parquet. Run it again to resume.

    \b
    A spec:
      seeds = 96
      [env]
      name = "garnet"
      [grid]
      method = ["regime", "uniform"]
      labels = [16, 64]
    """
    from regime_jax import sweeps
    from regime_jax.sweeps.cluster import ProcessLost

    try:
        _join_cluster(distributed, coordinator, processes, process)
        reuse_compiled_code()
        with _warnings_as_lines():
            rows = sweeps.sweep(spec, out, memory=memory)
    except KeyboardInterrupt:
        _stop("\nInterrupted. The same command resumes.", 130)
    except ProcessLost as error:
        _stop(f"regime: {error}", 1)
    if rows.empty:
        return
    cells, results = sweeps.summarise(rows), out / "results.parquet"
    if json:
        print_json({"results": str(results)} | _totals(rows) | {"cells": _records(cells)})
        return
    _print_table(cells if cells["gap"].notna().any() else cells.drop(columns="gap"))
    print(f"\n{_totals_line(rows)}")
    print(f"Wrote {results}. Draw it with: regime plot {shlex.quote(str(out))}")


def _stop(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    # An ordinary exit would wait for whatever is being compiled or run, and for every process.
    os._exit(status)


def _join_cluster(
    distributed: bool, coordinator: str | None, processes: int | None, process: int | None
) -> None:
    import jax

    devices = None
    if (coordinator, processes, process) != (None, None, None):
        if coordinator is None or processes is None or process is None:
            raise ValueError("--coordinator, --processes and --process go together")
        if not 0 <= process < processes or not re.fullmatch(r".+:\d+", coordinator):
            raise ValueError(
                "--coordinator is HOST:PORT, and --process is from 0 to --processes - 1"
            )
        devices = _own_gpus(coordinator, processes, process)
    elif not distributed:
        return
    # That service would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            local_device_ids=devices,
            coordinator_bind_address=coordinator,
        )
    except ValueError as error:
        raise ValueError(
            f"cannot find the other processes: {error} Launch it with srun or mpirun, or give "
            "--coordinator, --processes and --process"
        ) from None


def _own_gpus(coordinator: str, processes: int, process: int) -> list[int] | None:
    """One GPU for each process of one machine, where JAX would have each reserve them all."""
    # Only a loopback address shows that the processes share a machine.
    if not re.fullmatch(LOOPBACK, coordinator) or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    # A process that sees too few GPUs for all of them has been given its own.
    visible = [os.environ[name].split(",") for name in VISIBLE_GPUS if name in os.environ]
    return None if processes == 1 or any(len(x) < processes for x in visible) else [process]


def plot(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A sweep's folder.")],
    target: Annotated[
        float | None,
        typer.Option(help="The gap whose cost is shown. By default the least that all reach."),
    ] = None,
    lines: Annotated[
        str | None, typer.Option(metavar="AXIS", help="The axis that picks the colour.")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="AXIS=VALUE", help="Draw only these rows. It can be repeated."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Draw a sweep, finished or not, as PNG and PDF files in its folder."""
    from regime_jax import plots, sweeps
    from regime_jax.sweeps import summary

    with _warnings_as_lines():
        rows = _selected(sweeps.load(folder), where or [])
    # Before any file is written, so that a refusal leaves the earlier figures as a set.
    figures = dict(_gap_figures(rows, lines))
    report: dict[str, Any] = _totals(rows)
    costs = None
    if "gap_by_labels" in figures:
        gapped = rows[summary.counted(rows)["gap"].notna().to_numpy()]
        target = summary.common_target(gapped) if target is None else target
        figures["labels_to_target"] = plots.label_cost(gapped, target, lines=lines)
        costs = sweeps.labels_to_reach(gapped, target)
        report |= {"target": target, "labels_to_target": _records(costs)}
    elif target is not None:
        # A missing optimum is the first thing to report.
        summary.with_gaps(rows)
        raise ValueError("--target needs a sweep in which labels is an axis")
    figures |= _grid_figure(folder, rows)
    files = []
    for name, figure in figures.items():
        for kind in ("png", "pdf"):
            files.append(folder / f"{name}.{kind}")
            plots.save(figure, files[-1])
    if json:
        print_json(report | {"files": list(map(str, files))})
        return
    if costs is not None:
        print(f"Labels to reach a mean gap of {target:g}, with 95% intervals:")
        _print_table(costs)
    print(_totals_line(rows), *(f"Wrote {file}" for file in files), sep="\n")


def _gap_figures(rows: "pd.DataFrame", lines: str | None) -> Iterator[tuple[str, "Figure"]]:
    from regime_jax import plots
    from regime_jax.sweeps.summary import axes_of, counted, is_quantity, measure_of

    measure = measure_of(counted(rows))
    numeric = [
        axis
        for axis in axes_of(rows)
        if axis != lines and is_quantity(rows[axis]) and rows[axis].nunique() > 1
    ]
    for axis in [axis for axis in numeric if axis in ("labels", "episodes")] or numeric:
        name = re.sub(r"\W", "_", axis)
        yield f"{measure}_by_{name}", plots.gap_curves(rows, axis, lines=lines)
    if not numeric:
        yield f"{measure}_distribution", plots.gap_distribution(rows, lines=lines)


def _grid_figure(folder: Path, rows: "pd.DataFrame") -> dict[str, "Figure"]:
    """On the gridworld, the first seed of the best cell, run again to see what it learned."""
    from regime_jax import plots, sweeps
    from regime_jax.sweeps.folder import read_manifest
    from regime_jax.sweeps.replay import NotReproduced
    from regime_jax.sweeps.summary import axes_of, counted, groups

    manifest = read_manifest(folder)
    tasks = rows.get("env", rows.get("env.name", manifest["spec"].get("env", {}).get("name")))
    on_grid = rows[rows.assign(env=tasks)["env"] == "gridworld"]
    if manifest["contents"] or on_grid.empty:
        return {}
    reuse_compiled_code()
    cells = [cell for _, cell in groups(on_grid, axes_of(rows))]
    best = min(cells, key=lambda cell: counted(cell)["gap"].mean())
    try:
        return {"run": plots.run_report(*sweeps.replay(folder, _records(best[:1])[0]))}
    except NotReproduced as error:
        print(f"regime: no run is drawn, because {error}", file=sys.stderr)
        return {}


def _selected(rows: "pd.DataFrame", conditions: list[str]) -> "pd.DataFrame":
    from regime_jax._core import checks
    from regime_jax.sweeps.summary import axes_of, shown

    for condition in conditions:
        axis, _, value = (part.strip() for part in condition.partition("="))
        column = rows[checks.choice("axis", axis, axes_of(rows))]
        values = {shown(each): each for each in column.unique().tolist()}
        rows = rows[column.isin([values[checks.choice(f"value of {axis}", value, values)]])]
    return rows


@contextlib.contextmanager
def _warnings_as_lines() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"regime: {message}", file=sys.stderr
        )
        yield


def _totals(rows: "pd.DataFrame") -> dict[str, int]:
    return {"runs": len(rows), "failed": int(rows["failed"].sum())}


def _totals_line(rows: "pd.DataFrame") -> str:
    from regime_jax.sweeps.summary import counted, failures_counted_as

    line = "{runs:,} runs, of which {failed:,} failed.".format(**_totals(rows))
    words = failures_counted_as(counted(rows))
    return f"{line} Each counts as {words}." if words else line


def _records(table: "pd.DataFrame") -> list[Any]:
    return table.to_dict("records")


def _print_table(table: "pd.DataFrame") -> None:
    def number(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    print(table.to_string(index=False, float_format=number, na_rep="-", max_rows=SHOWN_CELLS))
