"""One measurement for `benchmarks.release`, of whichever `regime_jax` is first on the path.

It uses only names that every release has, and prints JSON.
"""

import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.special import expit

import regime_jax as rj

# No seed from here on was used in tuning.
FIRST_SEED = 100_000


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def prepared(seed: int, env: str, sizes: dict, settings: dict) -> tuple:
    for_task, for_run = jax.random.split(jax.random.key(FIRST_SEED + seed))
    task = getattr(rj.envs, env)(for_task, **sizes)
    return jax.block_until_ready((for_run, task, rj.Config(**settings)))


def runs(env: str, sizes: dict, settings: dict, seeds: int, budget: float) -> dict:
    """Plain calls of `run`, each on a new task, until the seeds or the seconds are used up."""
    times, gaps = [], []
    while len(times) < seeds and sum(times[1:]) < budget:
        arguments = prepared(len(times), env, sizes, settings)
        times.append(seconds(lambda: gaps.append(float(rj.run(*arguments).gap))))  # noqa: B023
    typical = np.median(times[1:])
    return {"seconds": typical, "compiling": times[0] - typical, "gaps": gaps}


def trips(env: str, sizes: dict, settings: dict) -> dict:
    """Count the iterations of one run's rolled loops, on the branches that a GPU takes."""
    count = [0]

    def counted(body: Callable) -> Callable:
        def step(*arguments: Any) -> Any:
            jax.debug.callback(lambda: count.__setitem__(0, count[0] + 1))
            return body(*arguments)

        return step

    def instrumented(loop: Callable, place: int) -> Callable:
        def run(*given: Any, **named: Any) -> Any:
            body = given[place] if named.get("unroll") is True else counted(given[place])
            return loop(*given[:place], body, *given[place + 1 :], **named)

        return run

    arguments = prepared(0, env, sizes, settings)
    jax.clear_caches()
    for name, place in {"scan": 0, "map": 0, "while_loop": 1, "fori_loop": 2}.items():
        setattr(jax.lax, name, instrumented(getattr(jax.lax, name), place))
    jax.lax.platform_dependent = lambda *given, default, **_: default(*given)
    jax.block_until_ready(rj.run(*arguments))
    jax.effects_barrier()
    return {"trips": count[0]}


def labelled(rows: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    """Normal differences in float64, and simulated labels with margins of about 1.5."""
    random = np.random.default_rng(FIRST_SEED)
    differences = random.standard_normal((rows, features))
    margins = differences @ random.standard_normal(features) * 1.5 / features**0.5
    return differences, (random.random(rows) < expit(margins)).astype(float)


def fastest(function: Callable[[], object]) -> float:
    times = [seconds(function), seconds(function)]
    while sum(times[1:]) < 1.5:
        times.append(seconds(function))
    return min(times)


def fits(rows: int, features: int) -> dict:
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    data = labelled(rows, features)
    times = {
        "given": fastest(lambda: rj.fit_reward(*data, ridge=1).theta),
        "chosen": fastest(lambda: rj.fit_reward(*data).theta),
    }
    peer = functools.partial(LogisticRegression(C=1, fit_intercept=False).fit, *data)
    with threadpool_limits(1):
        times["peer"] = fastest(peer)
    exact = LogisticRegression(C=1, fit_intercept=False, solver="newton-cholesky", tol=1e-10)
    exact = exact.fit(*data).coef_[0]
    thetas = {"error": rj.fit_reward(*data, ridge=1).theta, "peer error": peer().coef_[0]}
    errors = {name: np.linalg.norm(x - exact) / np.linalg.norm(exact) for name, x in thetas.items()}
    return times | errors | {"peer": min(times["peer"], fastest(peer))}


def refits(labels: int, features: int, budget: float) -> dict:
    """Fit after each label, for as many as the seconds allow."""
    (differences, answers), done, spent = labelled(labels, features), 0, 0.0
    while done < labels and spent < budget:
        done += 1
        spent += seconds(functools.partial(rj.fit_reward, differences[:done], answers[:done]))
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return {"labels": done, "seconds": spent, "maps": maps, "megabytes": int(peak) / 1000}


def picks(size: int, features: int, counts: list[int]) -> dict:
    pool, key = labelled(size, features)[0], jax.random.key(FIRST_SEED)
    return {
        "times": [fastest(functools.partial(rj.pick_pairs, key, pool, pairs=n)) for n in counts]
    }


if __name__ == "__main__":
    name, arguments = json.loads(sys.argv[1])
    found = {work.__name__: work for work in (runs, trips, fits, refits, picks)}[name](*arguments)
    print(json.dumps(found, default=float))
