"""The calls that users make, beside an earlier commit, each in a new process with no compiled code.

Run `python -m benchmarks.release [PART ...]` in a clone. The parts are runs, trips, fits and picks.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import duration, print_table

ROOT = Path(__file__).parents[1]
LINEAR = {"states": 100, "actions": 5, "dimension": 32, "horizon": 10}
# The environment, its sizes, K and N. Nothing was tuned on the last two.
TASKS = {
    "gridworld": ("gridworld", {}, 2000, 200),
    "garnet": ("garnet", {}, 2000, 200),
    "random_linear": ("random_linear", LINEAR, 2000, 500),
    "garnet, S=300": ("garnet", {"states": 300, "dimension": 14, "horizon": 11}, 5000, 350),
    "random_linear, S=35": (
        "random_linear",
        {"states": 35, "actions": 3, "dimension": 11, "horizon": 9, "per_step": False},
        900,
        120,
    ),
}
METHODS = ("regime", "adaptive")

Measure = Callable[..., dict]


def measure(tree: Path, name: str, *arguments: object) -> dict:
    """Run one of the worker's measurements on the package in `tree`."""
    command = [sys.executable, ROOT / "benchmarks/release_worker.py", json.dumps([name, arguments])]
    variables = os.environ | {"PYTHONPATH": str(tree), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    return json.loads(subprocess.check_output(command, env=variables))


def case(title: str, method: str) -> tuple[str, dict, dict]:
    env, sizes, episodes, labels = TASKS[title]
    return env, sizes, {"method": method, "episodes": episodes, "labels": labels}


def gap_ratio(before: np.ndarray, now: np.ndarray) -> str:
    """The ratio of the mean gaps, with a 95% bootstrap interval over the shared seeds."""
    rows = np.random.default_rng(0).integers(len(now), size=(2000, len(now)))
    low, high = np.quantile(now[rows].mean(1) / before[rows].mean(1), [0.025, 0.975])
    return f"{now.mean() / before.mean():.2f} ({low:.2f}–{high:.2f})"


def runs(before: Measure, now: Measure, budget: float) -> Iterator[list]:
    yield ["Run", "Before", "Now", "Ratio", "Compiling", "Seeds", "Mean gap", "Over before"]
    for method in METHODS:
        for title in TASKS:
            old = before("runs", *case(title, method), 10**6, budget)
            new = now("runs", *case(title, method), len(old["gaps"]), np.inf)
            yield [
                f"`{method}`, {title}",
                duration(old["seconds"]),
                duration(new["seconds"]),
                f"{old['seconds'] / new['seconds']:.1f}",
                f"{old['compiling']:.1f} → {new['compiling']:.1f} s",
                len(new["gaps"]),
                f"{np.mean(new['gaps']):.4f}",
                gap_ratio(np.array(old["gaps"]), np.array(new["gaps"])),
            ]


def trips(before: Measure, now: Measure, budget: float) -> Iterator[list]:
    yield ["Loop trips of `regime`", "Before", "Now"]
    for title in list(TASKS)[:3]:
        counts = (tree("trips", *case(title, "regime"))["trips"] for tree in (before, now))
        yield [title, *(f"{count:,}" for count in counts)]


def fits(before: Measure, now: Measure, budget: float) -> Iterator[list]:
    yield ["`fit_reward`", "Before", "Now", "scikit-learn"]
    for rows, features in ((10_000, 100), (100_000, 200), (33_000, 37)):
        old, new = (tree("fits", rows, features) for tree in (before, now))
        size = f"{rows:,}×{features}"
        yield [f"θ, {size}, `ridge=1`", *map(duration, (old["given"], new["given"], new["peer"]))]
        yield ["Its error", *(f"{x:.0e}" for x in (old["error"], new["error"], new["peer error"]))]
        yield [f"θ, {size}, the chosen ridge", *map(duration, (old["chosen"], new["chosen"])), ""]
    text = "{labels:,} in {seconds:.0f} s; {maps:,} maps, {megabytes:,.0f} MB"
    found = before("refits", 1000, 20, budget), now("refits", 1000, 20, np.inf)
    yield ["All fields after each label, 20 features", *(text.format(**x) for x in found), ""]


def picks(before: Measure, now: Measure, budget: float) -> Iterator[list]:
    counts = [100, 1000, 10_000]
    yield ["`pick_pairs`", *(f"{count:,} pairs" for count in counts)]
    for size, features in ((500, 6), (5000, 24)):
        for name, tree in (("before", before), ("now", now)):
            times = tree("picks", size, features, counts)["times"]
            yield [f"{size:,}×{features}, {name}", *map(duration, times)]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (runs, trips, fits, picks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--against", default="ffb14e8", help="the earlier commit: release 0.1.0")
    parser.add_argument("--seconds", type=float, default=20, help="its time for each row's seeds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.against], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        trees = functools.partial(measure, Path(folder)), functools.partial(measure, ROOT)
        for name in options.parts:
            table = parts[name](*trees, options.seconds)
            print_table(next(table), table)
            print()
