"""Checks the kernels against float64 on CPU, and times the path that accelerators take.

Run `python -m benchmarks.gpu`. Without an accelerator it runs that path on the CPU at a small size,
which checks the code and says nothing about a GPU. It exits with 1 if a kernel is off.
"""

import dataclasses
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import regime_jax as rj
from benchmarks.measure import duration, once, print_table
from regime_jax._core.linalg import quadratic_form, rank_one_update
from regime_jax._core.tracing import kernel
from regime_jax.sweeps.cells import make_cells
from regime_jax.sweeps.devices import Layout, Machine, this_machine
from regime_jax.sweeps.launch import launch
from regime_jax.sweeps.programs import Engine
from regime_jax.sweeps.spec import Spec, read_spec
from regime_jax.sweeps.steps import plant
from regime_jax.sweeps.workers import Workers

TOLERANCE = 1e-4
# The CPU path loops over runs, so more of them would only take longer.
CPU_RUNS = 100
FEW_SEEDS = 2


@dataclasses.dataclass(frozen=True)
class Size:
    """`batches` are numbers of seeds. `grid` is the number of values on each of the wide axes."""

    task: dict[str, int]
    config: dict[str, int]
    batches: tuple[int, ...]
    grid: dict[str, int]

    def spec(self, seeds: int, **grid: Any) -> Spec:
        env = {"name": "random_linear", **self.task}
        return read_spec({"seeds": seeds, "env": env, "config": self.config, "grid": grid})

    def wide(self) -> Spec:
        axes = {name: np.linspace(0.1, 2, count).tolist() for name, count in self.grid.items()}
        return self.spec(FEW_SEEDS, **axes)


FULL = Size(
    {"states": 100, "actions": 5, "dimension": 32, "horizon": 10},
    {"episodes": 2000, "labels": 500},
    (1, 100, 1000, 10_000),
    {"inverse_temperature": 64, "ridge": 16},
)
SMALL = Size(
    {"states": 20, "actions": 3, "dimension": 6, "horizon": 4},
    {"episodes": 100, "labels": 40},
    (100,),
    {"inverse_temperature": 16, "ridge": 4},
)


def kernels(size: Size) -> dict[str, tuple[Callable[..., jax.Array], tuple]]:
    """Each kernel with its inputs. None samples or takes an argmax, which rounding could flip."""
    keys = jax.random.split(jax.random.key(0), 5)
    task = rj.envs.random_linear(keys[0], **size.task)
    mdp, theta = task.mdp, task.theta
    explored = rj.explore(keys[1], mdp, episodes=size.config["episodes"])
    model, episodes = explored.model, explored.trajectories
    queries = rj.collect(
        keys[2], mdp, rj.select_pairs(keys[3], model, pairs=size.config["labels"], per_step=True)
    )
    labels = rj.teachers.bradley_terry(keys[4], queries, theta)
    policy = rj.plan(mdp, theta, temperature=0.5)

    def regression(features: jax.Array, states: jax.Array, actions: jax.Array) -> jax.Array:
        return rj.model_from_trajectories(features, states, actions, linear=True).transitions

    def widths(vectors: jax.Array) -> jax.Array:
        rows = vectors.reshape(len(vectors), -1)
        factor, _ = jax.lax.scan(rank_one_update, jnp.eye(rows.shape[1]), rows)
        return quadratic_form(factor, rows)

    return {
        "optimal value": (lambda m, t: rj.value(m, t, rj.plan(m, t)), (mdp, theta)),
        "soft policy": (lambda m, t: rj.plan(m, t, temperature=0.5).probabilities, (model, theta)),
        "feature expectations": (rj.feature_expectations, (model, policy)),
        "Algorithm 5": (lambda m, p: rj.optimistic_features(m, p, bonus=0.1), (model, policy)),
        "model regression": (regression, (mdp.features, episodes.states, episodes.actions)),
        "covariance updates": (widths, (queries.differences,)),
        "reward fit": (
            lambda x, y: rj.fit_reward(x, y, ridge=1).theta,
            (queries.differences, labels),
        ),
    }


def error(function: Callable[..., jax.Array], inputs: tuple) -> float:
    """The largest difference from float64 on CPU, as a share of the largest entry."""
    inputs = jax.device_get(inputs)
    # In a batch, as a sweep runs it: batched products take other routes on an accelerator.
    pair = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), inputs)
    single = np.asarray(kernel()(jax.vmap(function))(*pair))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda x: x.astype(np.float64) if x.dtype.kind == "f" else x, inputs)
        double = np.asarray(jax.jit(function)(*wide))
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    return float(np.abs(single - double).max() / np.abs(double).max())


def timed(spec: Spec, machine: Machine) -> tuple[str, ...]:
    """The runs, the stages' widths, and the times to compile, to run them all and to run each."""
    jax.clear_caches()
    engine = Engine(spec, plant(make_cells(spec)), machine)
    compiling = once(engine.trace) + once(engine.compile)

    def run() -> None:
        with Workers(engine) as workers:
            while not workers.collect(1)[1]:
                pass

    runs, seconds = spec.cells * spec.seeds, min(once(run), once(run))
    times = map(duration, (compiling, seconds, seconds / runs))
    return f"{runs:,}", " / ".join(map(str, engine.widths)), *times


def batches(size: Size, vectorised: Machine) -> Iterator[tuple[str, ...]]:
    for seeds in size.batches:
        yield "One cell", *timed(size.spec(seeds), vectorised)
    wide = size.wide()
    yield f"{wide.cells:,} cells × {wide.seeds} seeds", *timed(wide, vectorised)
    looped = dataclasses.replace(vectorised, layout=Layout((jax.devices("cpu")[0],), False))
    yield "One cell, looped on the CPU", *timed(size.spec(CPU_RUNS), looped)


def swept(spec: Spec, machine: Machine) -> tuple[float, pd.DataFrame]:
    """The seconds that a whole sweep into a new folder takes, and its rows."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        seconds = once(lambda: rows.append(launch(spec, Path(folder), machine, progress=False)))
    return seconds, rows[0]


def main() -> None:
    machine = this_machine()
    accelerated = machine.layout.vectorised
    size, device = FULL if accelerated else SMALL, "{count} × {kind}".format(**machine.summary())
    print(f"Measured on {device}: random_linear with {size.task | size.config}.")
    if not accelerated:
        print("There is no accelerator, so this is scaled down and holds no GPU figure.")
    vectorised = dataclasses.replace(machine, layout=Layout(machine.layout.devices, True))

    # First, so that the time to compile is that of a first launch.
    spec = size.spec(size.batches[-1])
    (first, rows), (again, rerun) = swept(spec, vectorised), swept(spec, vectorised)
    print(
        f"\nA sweep of {len(rows):,} runs: {duration(again)}, or {duration(first)} with compiling. "
        f"Mean gap {rows.gap.mean():.3f}; {rows.failed.sum()} failed. The second gave "
        f"{'exactly the same' if rows.equals(rerun) else 'different'} rows.\n",
        flush=True,
    )
    errors = {name: error(*case) for name, case in kernels(size).items()}
    print_table(
        ("Kernel", "Error against float64", f"Within {TOLERANCE:g}"),
        ((name, f"{off:.1e}", "yes" if off <= TOLERANCE else "NO") for name, off in errors.items()),
    )
    print()
    header = ("Sweep", "Runs", "Stage widths", "Compiling or loading", "Running", "Each run")
    print_table(header, batches(size, vectorised))
    sys.exit(not all(off <= TOLERANCE for off in errors.values()))


if __name__ == "__main__":
    main()
