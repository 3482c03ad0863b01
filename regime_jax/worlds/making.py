"""Making Gymnasium environments from ids, classes, functions, instances and their names."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import os
import pkgutil
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

# The packages that the user has named code in. They count as the user's own even if installed.
NAMED: set[str] = set()
# cloudpickle's list of modules to pickle by value is global.
PICKLING = threading.Lock()


def is_users(module: dict[str, Any]) -> bool:
    """Whether a module's globals are the user's: not Python's, ours or an installed package's."""
    package, file = str(module.get("__name__")).partition(".")[0], module.get("__file__")
    if package in ("regime_jax", "gymnasium"):
        return False
    if package in NAMED or file is None:
        return package not in sys.stdlib_module_names and "__name__" in module
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not installed and not Path(file).is_relative_to(sysconfig.get_path("stdlib"))


def resolve(code: Any, *folders: str) -> Any:
    """What "module:attribute" names, looking in `folders` too. Anything else is itself."""
    if not isinstance(code, str):
        return code
    # Modules are found as they would be by a script in those folders.
    sys.path[:0] = [folder for folder in folders or [os.getcwd()] if folder not in sys.path]
    importlib.invalidate_caches()
    NAMED.add(code.replace(":", ".").partition(".")[0])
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


def pickled(value: Any) -> bytes:
    """Pickle with the user's modules by value, so that what has been set in them goes along."""
    with PICKLING:
        own = [x for x in list(sys.modules.values()) if is_users(getattr(x, "__dict__", {}))]
        own = {
            x
            for x in own
            if sys.modules.get(x.__name__) is x
            and x.__name__ not in cloudpickle.list_registry_pickle_by_value()
        }  # type: ignore[assignment]
        with contextlib.ExitStack() as stack:
            for module in own:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            return cloudpickle.dumps(value)


def portable(make: Callable[..., Any], env: Any) -> Callable[..., Any]:
    """A maker for another process, which has not seen what was registered in this one."""
    if getattr(make, "func", None) is not _from_id:
        return make
    from gymnasium.envs import registration

    entry = env.spec.entry_point
    entry = registration.load_env_creator(entry) if isinstance(entry, str) else entry
    return functools.partial(registration.make, dataclasses.replace(env.spec, entry_point=entry))


def layers(env: Any) -> Iterator[Any]:
    """An environment's wrappers from the outermost in, and then the environment itself."""
    while env is not env.unwrapped:
        yield env
        env = env.env
    yield env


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
