"""What the commands have in common: JSON output, progress and the cache of compiled code."""

import contextlib
import json
import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

LINE_SECONDS = 5

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
PlannerOption = Annotated[
    str | None,
    typer.Option(
        help="counts, ridge, landmarks, search, or your own as module:attribute. By default as "
        "suits the environment."
    ),
]
RewardOption = Annotated[
    str | None,
    typer.Option(
        help="linear, neural, or your NeuralReward as module:attribute. By default linear."
    ),
]


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(_plain(result), indent=2))


def _plain(value: Any) -> Any:
    """Arrays become lists, and NaN and infinity, which JSON lacks, become null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def progress() -> Iterator[None]:
    """Show the library's progress on standard error: a live line on a terminal, or else a log."""
    from rich.console import Console

    console, logger, stage, due = Console(stderr=True), logging.getLogger("regime_jax"), "", 0.0

    def show(record: logging.LogRecord) -> bool:
        nonlocal stage, due
        text = record.getMessage()
        if record.levelno >= logging.WARNING:
            console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)
        elif status is not None:
            status.update(text)
        elif text.partition(":")[0] != stage or time.monotonic() > due:
            stage, due = text.partition(":")[0], time.monotonic() + LINE_SECONDS
            print(text, file=sys.stderr, flush=True)
        return False

    level = logger.level
    with console.status("Starting") if console.is_terminal else contextlib.nullcontext() as status:
        logger.setLevel(logging.INFO)
        logger.addFilter(show)
        try:
            yield
        finally:
            logger.removeFilter(show)
            logger.setLevel(level)


def reuse_compiled_code() -> None:
    """Keep compiled code on disk between launches, unless the user has set a place for it."""
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "regime_jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
