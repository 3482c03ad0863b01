"""Making Gymnasium environments from ids, classes, functions, instances and their names."""

import functools
import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def resolve(code: Any, *folders: str) -> Any:
    """What "module:attribute" names, looking in `folders` too. Anything else is itself."""
    if not isinstance(code, str):
        return code
    # Modules are found as they would be by a script in those folders.
    sys.path[:0] = [folder for folder in folders or [os.getcwd()] if folder not in sys.path]
    importlib.invalidate_caches()
    try:
        return pkgutil.resolve_name(code)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot load {code!r} as module:attribute: {error}") from None


def is_id(env: Any) -> bool:
    """Gymnasium's own ids may name the module that registers them, as in module:Name-v0."""
    return isinstance(env, str) and not env.partition(":")[2].replace(".", "_").isidentifier()


def maker(env: Any) -> Callable[..., Any]:
    """A function that gives the environment: a new one each time, unless it is an instance."""
    if is_id(env):
        return functools.partial(_from_id, env)
    return functools.partial(_from_code, resolve(env))


def camera(make: Callable[..., Any]) -> Callable[[], Any] | None:
    """A maker of the same environment that draws frames, or None if it cannot."""
    from gymnasium.error import DependencyNotInstalled

    env = make()
    if env.render_mode != "rgb_array" and "rgb_array" in env.metadata.get("render_modes", ()):
        env = (make := functools.partial(make, render_mode="rgb_array"))()
    try:
        env.reset(seed=0)
        return make if env.render_mode == "rgb_array" and env.render() is not None else None
    except DependencyNotInstalled:
        return None


def _from_id(name: str, **settings: Any) -> Any:
    try:
        import gymnasium
    except ImportError:
        raise ValueError(
            f"{name!r} is not built in, and Gymnasium is not installed: pip install gymnasium"
        ) from None
    if ":" in name:
        resolve(name.partition(":")[0])
    try:
        return gymnasium.make(name, **settings)
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}") from None


def _from_code(code: Any, **settings: Any) -> Any:
    env = code
    if callable(code) and (isinstance(code, type) or not hasattr(code, "unwrapped")):
        accepted = inspect.signature(code).parameters if settings else ()
        env = code(**{name: value for name, value in settings.items() if name in accepted})
    if not hasattr(env, "unwrapped"):
        raise ValueError(f"env must give a gymnasium.Env, or be its id, not {type(env).__name__}")
    return env
