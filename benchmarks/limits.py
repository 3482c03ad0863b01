"""Commands, large inputs and gradients against their limits: `python -m benchmarks.limits`."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import regime_jax as rj
from benchmarks import measure

KEY = jax.random.key(0)


def command(cache: str, *arguments: str) -> tuple[float, float, str]:
    """The seconds, peak gigabytes and output of a whole `regime` process."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [Path(sys.executable).with_name("regime"), *arguments],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    output = process.stdout.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1e6, output


def commands() -> Iterator[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as cache:
        yield "`regime --help`", f"{command(cache, '--help')[0]:.2f} s", "0.3 s"
        yield "`regime run`, cold", f"{command(cache, 'run')[0]:.1f} s", "10 s"
        yield "`regime run`, second time", f"{command(cache, 'run')[0]:.1f} s", "4 s"
        runs = [
            command(cache, "run", "--env", "Taxi-v4", "--json", "--seed", str(seed))
            for seed in range(1, 6)
        ]
        gap = max(json.loads(run[2])["gap"] for run in runs)
        yield (
            "`regime run --env Taxi-v4`, cold",
            f"{runs[0][0]:.1f} s, {runs[0][1]:.2f} GB",
            "60 s, 2 GB",
        )
        yield "Its worst gap over five seeds", f"{gap:.4f}", "0.02"


def continuous() -> dict[str, float]:
    task = rj.envs.continuous_linear(KEY, actions=5, dimension=32, horizon=10)
    start = time.perf_counter()
    model = jax.block_until_ready(rj.explore(KEY, task.mdp, episodes=20_000).model)
    seconds = time.perf_counter() - start
    gap = float(rj.gap(task.mdp, task.theta, rj.plan(model, task.theta)))
    return {"seconds": seconds, "gigabytes": measure.peak_megabytes() / 1000, "gap": gap}


def differentiated() -> dict[str, tuple[Callable[..., jax.Array], tuple]]:
    """Each objective, with the arguments that it is differentiated in."""
    task = rj.envs.random_linear(KEY, states=100, dimension=32, horizon=10, per_step=False)
    mdp, theta, generator = task.mdp, task.theta, np.random.default_rng(0)
    queries = rj.collect(KEY, mdp, rj.select_pairs(KEY, mdp, pairs=500))
    labels = jax.nn.sigmoid(queries.differences @ theta)
    episodes = rj.explore(KEY, mdp, episodes=2000).trajectories
    weights = jnp.asarray(generator.normal(size=(64, 2, 10, 32)))

    def soft_value(model: rj.MDP, theta: jax.Array, temperature: float = 0.1) -> jax.Array:
        return rj.value(model, task.theta, rj.plan(model, theta, temperature=temperature))

    def fitted(rows: jax.Array, labels: jax.Array, **settings: float) -> jax.Array:
        return rj.fit_reward(rows, labels, **settings).theta @ theta

    def tabular(transitions: jax.Array, features: jax.Array) -> jax.Array:
        return soft_value(rj.tabular_mdp(transitions, features, mdp.initial, 10), theta)

    def ridge_model(features: jax.Array, states: jax.Array = episodes.states) -> jax.Array:
        return soft_value(
            rj.model_from_trajectories(features, states, episodes.actions, linear=True), theta
        )

    data = queries.differences, labels
    return {
        "the fit": (lambda *a: fitted(*a[:2], ridge=a[2]), (*data, 1.0)),
        "the fit, on its constraint": (
            lambda *a: fitted(*a[:2], ridge=0, radius=a[2]),
            (*data, 1.0),
        ),
        "soft planning, in θ": (lambda *a: soft_value(mdp, *a), (theta, 0.1)),
        "soft planning, in the tables": (tabular, (mdp.transitions, mdp.features)),
        "the ridge model": (ridge_model, (mdp.features,)),
        "information": (
            lambda weights: rj.information(mdp, rj.LogLinearPolicy(weights)),
            (weights,),
        ),
        "the whole pipeline": (
            lambda features: rj.learned_value(features, task, queries),
            (mdp.features,),
        ),
    }


def gradients() -> Iterator[tuple[str, str, str]]:
    for name, (function, arguments) in differentiated().items():
        forward, both = (
            measure.compiled(functools.partial(jax.jit(f), *arguments))[0]
            for f in (function, jax.value_and_grad(function, range(len(arguments))))
        )
        yield (
            f"Gradient of {name}",
            f"{both / forward:.1f} × {measure.duration(forward)}",
            "4 × the forward pass",
        )


def rows() -> Iterator[tuple[str, str, str]]:
    yield from commands()
    found = measure.in_new_process("benchmarks.limits", "continuous")
    yield (
        "Continuous states, K=20,000, d=32, A=5, H=10, with compilation",
        "{seconds:.1f} s, {gigabytes:.2f} GB; gap {gap:.4f}".format(**found),
        "30 s, 2 GB",
    )
    yield from gradients()


if __name__ == "__main__":
    if sys.argv[1:] == ["continuous"]:
        print(json.dumps(continuous()))
    else:
        measure.print_table(["Work", "Measured", "Limit"], rows())
