"""Checks the kernels against float64 on CPU, and times the path that accelerators take.

Run `python -m benchmarks.gpu`. Without an accelerator it runs that path on the CPU at a small size,
which checks the code and says nothing about a GPU. It exits with 1 if a kernel is off.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import regime_jax as rj
from benchmarks.measure import duration, once, print_table
from regime_jax._core.linalg import quadratic_form, rank_one_update
from regime_jax._core.tracing import kernel
from regime_jax.sweeps.cells import make_cells
from regime_jax.sweeps.devices import Layout, Machine, this_machine
from regime_jax.sweeps.programs import Engine
from regime_jax.sweeps.spec import read_spec
from regime_jax.sweeps.steps import plant
from regime_jax.sweeps.workers import Workers

TOLERANCE = 1e-4
GOAL_SECONDS = 60
# The CPU path loops over seeds, so more of them would only take longer.
MOST_CPU_RUNS = 100


@dataclasses.dataclass(frozen=True)
class Size:
    task: dict[str, int]
    config: dict[str, int]
    batches: tuple[int, ...]

    def spec(self, seeds: int) -> dict[str, Any]:
        return {
            "seeds": seeds,
            "env": {"name": "random_linear", **self.task},
            "config": self.config,
        }


FULL = Size(
    {"states": 100, "actions": 5, "dimension": 32, "horizon": 10},
    {"episodes": 2000, "labels": 500},
    (1, 10, 100, 1000, 10_000),
)
SMALL = Size(
    {"states": 20, "actions": 3, "dimension": 6, "horizon": 4},
    {"episodes": 100, "labels": 40},
    (1, 100),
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


def timed(size: Size, runs: int, machine: Machine) -> tuple[float, float]:
    """The seconds to compile, and then to run this many seeds."""
    spec = read_spec(size.spec(runs))
    engine = Engine(spec, plant(make_cells(spec)), machine)
    compiling = once(engine.trace) + once(engine.compile)

    def run() -> None:
        with Workers(engine, dict.fromkeys(engine.trees, np.arange(runs))) as workers:
            while not workers.collect(1)[1]:
                pass

    return compiling, min(once(run), once(run))


def batches(size: Size, machine: Machine) -> Iterator[tuple[str, ...]]:
    vectorised = dataclasses.replace(machine, layout=Layout(machine.layout.devices, True))
    looped = dataclasses.replace(machine, layout=Layout((jax.devices("cpu")[0],), False))
    for runs in size.batches:
        compiling, seconds = timed(size, runs, vectorised)
        few = min(runs, MOST_CPU_RUNS)
        each = timed(size, few, looped)[1] / few
        yield (
            *(f"{runs:,}", duration(compiling), duration(seconds), duration(seconds / runs)),
            f"{duration(each)} (over {few})",
        )


def main() -> None:
    machine = this_machine()
    accelerated = machine.layout.vectorised
    size, device = FULL if accelerated else SMALL, "{count} × {kind}".format(**machine.summary())
    print(f"Measured on {device}: random_linear with {size.task | size.config}.")
    if not accelerated:
        print("There is no accelerator, so this is scaled down and holds no GPU figure.")
    print()

    # First, so that the time to compile is that of a first launch.
    runs, rows = size.batches[-1], []
    first, again = (
        once(lambda: rows.append(rj.sweep(size.spec(runs), progress=False))) for _ in range(2)
    )
    errors = {name: error(*case) for name, case in kernels(size).items()}
    print_table(
        ("Kernel", "Error against float64", f"Within {TOLERANCE:g}"),
        ((name, f"{off:.1e}", "yes" if off <= TOLERANCE else "NO") for name, off in errors.items()),
    )
    print()
    header = ("Runs", "Compiling", f"Vectorised on {device}", "Each run", "Each run, CPU path")
    print_table(header, batches(size, machine))
    print(
        f"\nA sweep of {runs:,} runs on {device}: {duration(again)}, or {duration(first)} with "
        f"compiling. Mean gap {rows[0].gap.mean():.3f}; {rows[0].failed.sum()} failed."
    )
    outcome = ("met" if again <= GOAL_SECONDS else "MISSED") if accelerated else "not measured"
    print(f"The goal of {FULL.batches[-1]:,} full-size runs in {GOAL_SECONDS} s: {outcome}.")
    sys.exit(not all(off <= TOLERANCE for off in errors.values()))


if __name__ == "__main__":
    main()
