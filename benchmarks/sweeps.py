"""A sweep's speed beside a compiled loop, its peak memory, and its reuse of compiled code.

Run `python -m benchmarks.sweeps`.
"""

import contextlib
import io
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import regime_jax as rj
from benchmarks.measure import duration, in_new_process, once, peak_megabytes, print_table
from regime_jax.cli import app

SPEEDUP = 1.7
MEMORY_RATIO = 1.2
REPEATS = 3

GRID = {"method": ["regime", "uniform"], "labels": [16, 64], "episodes": [100, 300]}
# With one cell there is no work to share, so the gain is the cores' alone.
ONE_CELL = {"method": ["regime"], "labels": [64], "episodes": [300]}
SMALL = """
seeds = {seeds}
env = {{name = "garnet", states = 6, dimension = 3, horizon = 3}}
config = {{method = "uniform", labels = 16, episodes = 10}}
"""

Row = tuple[str, str, str, str]


@jax.jit
def loop(seeds: jax.Array, config: rj.Config) -> jax.Array:
    def one(seed: jax.Array) -> jax.Array:
        for_task, for_run = jax.random.split(jax.random.key(seed))
        return rj.run(for_run, rj.envs.garnet(for_task), config).gap

    return jax.lax.map(one, seeds)


def speed(name: str, grid: dict[str, list], seeds: int) -> Row:
    """Both are compiled first. The sweep's time includes writing its folder."""
    configs = [
        rj.Config(**dict(zip(grid, values, strict=True)))
        for values in itertools.product(*grid.values())
    ]

    def looped() -> np.ndarray:
        batches = jnp.arange(seeds).reshape(-1, 96)
        return np.concatenate([loop(batch, config) for config in configs for batch in batches])

    def swept() -> np.ndarray:
        return rj.sweep(seeds=seeds, env="garnet", grid=grid, progress=False).gap.to_numpy()

    equal = np.isclose(looped(), swept(), atol=1e-4).mean()
    slow, fast = np.min([(once(looped), once(swept)) for _ in range(REPEATS)], 0)
    figure = (
        f"{slow / fast:.2f}× ({duration(fast)} against {duration(slow)}; {equal:.1%} of gaps equal)"
    )
    what = f"Speed over a compiled loop: {name}, {len(configs) * seeds:,} runs"
    return what, f"at least {SPEEDUP}×", figure, verdict(slow / fast >= SPEEDUP)


def launches() -> Iterator[Row]:
    """The command, in new processes that share only a cache of compiled code, at first empty."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        cold, warm, large = (
            in_new_process("benchmarks.sweeps", str(seeds)) for seeds in (10_000, 10_000, 100_000)
        )
    ratio = large["megabytes"] / warm["megabytes"]
    yield (
        "Peak memory of 100,000 small runs over 10,000",
        f"at most {MEMORY_RATIO}×",
        f"{ratio:.2f}× ({large['megabytes']:.0f} MB against {warm['megabytes']:.0f} MB)",
        verdict(ratio <= MEMORY_RATIO),
    )
    yield (
        "Programs that a second launch compiles",
        "none",
        f"{warm['compiled']} in {duration(warm['seconds'])} "
        f"(the first: {cold['compiled']} in {duration(cold['seconds'])})",
        verdict(warm["compiled"] == 0 < cold["compiled"]),
    )


def launch(seeds: int) -> dict[str, float]:
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "spec.toml")
        spec.write_text(SMALL.format(seeds=seeds))
        arguments = ["sweep", str(spec), "--out", f"{folder}/out"]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            seconds = once(lambda: app(arguments, standalone_mode=False))
    compiled = events.count("/jax/compilation_cache/cache_misses")
    return {"seconds": seconds, "megabytes": peak_megabytes(), "compiled": compiled}


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def measurements() -> Iterator[Row]:
    yield speed("8 cells", GRID, 96)
    yield speed("1 cell", ONE_CELL, 960)
    yield from launches()


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(launch(int(sys.argv[1]))))
    else:
        print_table(("What", "Target", "Measured", ""), measurements())
