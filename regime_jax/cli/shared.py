"""What the commands have in common: JSON output and the cache of compiled code."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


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


def reuse_compiled_code() -> None:
    """Keep compiled code on disk between launches, unless the user has set a place for it."""
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "regime_jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
