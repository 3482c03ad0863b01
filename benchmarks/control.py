"""Gymnasium's control tasks from simulated labels, each run in a new process with nothing cached.

Run `python -m benchmarks.control`. With `--peer PYTHON SCRIPT`, it also runs a script that trains
`imitation` on Pendulum-v1 in its own environment, takes `--seed`, and prints one line of JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.measure import print_table

LABELS = {"Pendulum-v1": 32, "MountainCar-v0": 32, "CartPole-v1": 64, "Acrobot-v1": 64}
# Tuning used the seeds below 100.
FIRST_SEED = 1000
HEADER = (
    *("Task", "Labels", "Mean return", "Worst seed", "Random actions"),
    *("Most steps", "Mean time", "Longest time", "Peak memory"),
)


def timed(command: list[str]) -> dict:
    """What a command prints as JSON, with its wall time and its peak memory."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as output:
        cold, start = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}, time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL, env=cold)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            raise SystemExit(f"{' '.join(command)} failed")
        output.seek(0)
        found = json.load(output) | {"seconds": seconds, "gigabytes": usage.ru_maxrss / 1e6}
    print(json.dumps(found), file=sys.stderr, flush=True)
    return found


def ours(env: str, seed: int) -> dict:
    command = [sys.executable, "-c", "from regime_jax.cli import main; main()", "run", "--json"]
    return timed([*command, "--env", env, "--labels", str(LABELS[env]), "--seed", str(seed)])


def peer(command: list[str], seed: int) -> dict:
    found = timed([*command, "--seed", str(seed)])
    return found | {"value": found["true_return"], "steps_used": found["env_steps"]}


def row(name: str, runs: list[dict]) -> list[object]:
    def column(key: str) -> np.ndarray:
        return np.array([run.get(key, np.nan) for run in runs], float)

    values, random = column("value"), column("random_value")
    return [
        name,
        runs[0]["labels_used"],
        f"{values.mean():.1f} ± {values.std(ddof=1) / len(runs) ** 0.5:.1f}",
        f"{values.min():.1f}",
        "" if np.isnan(random).any() else f"{random.mean():.0f}",
        f"{column('steps_used').max():,.0f}",
        f"{column('seconds').mean():.0f} s",
        f"{column('seconds').max():.0f} s",
        f"{column('gigabytes').max():.2f} GB",
    ]


def rows(given: argparse.Namespace) -> Iterator[list[object]]:
    for env in given.envs:
        yield row(env, [ours(env, FIRST_SEED + seed) for seed in range(given.seeds)])
    if given.peer:
        runs = [peer(given.peer, FIRST_SEED + seed) for seed in range(given.peer_seeds)]
        yield row("Pendulum-v1, `imitation`", runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="*", default=list(LABELS), choices=list(LABELS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peer", nargs=2, metavar=("PYTHON", "SCRIPT"))
    parser.add_argument("--peer-seeds", type=int, default=3)
    print_table(HEADER, rows(parser.parse_args()))


if __name__ == "__main__":
    main()
