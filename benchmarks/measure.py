"""Timing, peak memory and tables, for every benchmark."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import jax
from threadpoolctl import threadpool_limits


def once(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def best(function: Callable[[], object], budget: float = 1.0) -> float:
    """The least time over as many calls as fit in `budget` seconds."""
    times = [once(function)]
    while sum(times) < budget and len(times) < 2000:
        times.append(once(function))
    return min(times)


def compiled(function: Callable[[], object]) -> tuple[float, float]:
    """The time of a call once compiled, and what the first call took beyond that."""
    first = once(function)
    seconds = best(function)
    return seconds, max(0, first - seconds)


def at_its_best(function: Callable[[], object]) -> float:
    """The faster of one BLAS thread and the default."""
    with threadpool_limits(1):
        single = best(function)
    return min(single, best(function))


def peak_megabytes() -> float:
    """This process's peak resident memory. Unlike `ru_maxrss`, it leaves out the parent's."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) / 1000


def in_new_process(module: str, *arguments: str) -> dict:
    """Run a module that prints JSON, so that its compile time and memory are its own."""
    command = [sys.executable, "-m", module, *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A Markdown table, printed as its rows arrive."""
    print(f"{os.cpu_count()} cores ({platform.machine()}), JAX {version('jax')}\n")
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
