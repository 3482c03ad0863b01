"""A spec as plain data, by which a folder knows the sweep that it holds."""

import dataclasses
import functools
import hashlib
import inspect
import math
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from regime_jax.envs.loading import from_npz, task_maker
from regime_jax.sweeps.spec import ENV, Spec
from regime_jax.worlds.python import PythonWorld

DATA = (str, int, float, tuple, np.ndarray, np.generic, jax.Array)
# Their code is identified by the versions that each launch records.
LIBRARIES = ("regime_jax", "jax", "numpy")


def describe(spec: Spec) -> dict[str, Any]:
    """`spec`, which reads as a spec again; `contents` for what it only names; and `numerics`."""
    written: dict[str, Any] = {"seeds": spec.seeds}
    named = [(setting, None, value) for setting, value in spec.fixed.items()]
    for setting, value in spec.fixed.items():
        written.setdefault(setting.section, {})[setting.name] = _json(value)
    written["grid"] = {}
    for axis in spec.axes:
        labels = axis.labels.to_pylist()
        written["grid"][axis.column] = list(map(_json, labels))
        named += [(axis.setting, *pair) for pair in zip(labels, axis.values, strict=True)]
    contents = {}
    for setting, label, value in named:
        name = str(setting) if label is None else f"{setting} {label}"
        if setting == ENV and isinstance(value, str) and task_maker(value) is from_npz:
            contents[name] = fingerprint((spec.home / value).read_bytes())
        elif not isinstance(value, str | int | float | None) or label not in (None, value):
            contents[name] = fingerprint(value)
    numerics = {
        "precision": jax.dtypes.canonicalize_dtype(float).name,
        "random": jax.config.jax_default_prng_impl,  # type: ignore[attr-defined]
    }
    return {"spec": written, "contents": contents, "numerics": numerics}


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """How two descriptions differ, apart from their seeds and the order of things."""
    old, new = _entries(stored), _entries(wanted)
    return [
        f"{name} was {old.get(name, 'not set')} and is now {new.get(name, 'not set')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _entries(description: dict[str, Any]) -> dict[str, Any]:
    tables = {name: table for name, table in description["spec"].items() if name != "seeds"}
    entries = {
        f"{section}.{name}": sorted(value, key=_order) if section == "grid" else value
        for section, table in tables.items()
        for name, value in table.items()
    }
    contents = {
        f"the fingerprint of {name}": each for name, each in description["contents"].items()
    }
    return entries | contents | description["numerics"]


def _order(label: Any) -> tuple[str, Any]:
    return type(label).__name__, label


def _json(value: Any) -> Any:
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__name__", type(value).__name__)


def fingerprint(value: Any) -> str:
    """A hash of a task's arrays or of a function's code, the same in every process."""
    digest = hashlib.sha256()
    for part in _parts(value, set()):
        digest.update(part if isinstance(part, bytes) else part.encode() + b"\0")
    return digest.hexdigest()[:16]


def _parts(value: Any, seen: set[int]) -> Iterator[bytes | str]:
    inner: Any = ()
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, str | int | float | None):
        yield repr(value)
    elif isinstance(value, jax.Array | np.ndarray | np.generic):
        yield f"{value.dtype}{value.shape}"
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        yield np.asarray(value).tobytes()
    elif isinstance(value, PythonWorld):
        inner = _environment(value)
    elif isinstance(value, tuple | list):
        inner = value
    elif isinstance(value, dict):
        inner = value.items()
    elif isinstance(value, functools.partial):
        inner = (value.func, value.args, value.keywords)
    elif isinstance(value, types.CodeType):
        inner = (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, types.MethodType):
        inner = (value.__func__, value.__self__)
    elif isinstance(value, type | types.ModuleType):
        yield value.__name__
    elif id(value) not in seen:
        seen.add(id(value))
        yield getattr(value, "__name__", type(value).__name__)
        inner = _held_by(value)
    for each in inner:
        yield from _parts(each, seen)


def _environment(world: PythonWorld) -> list[Any]:
    """What defines a Python environment, without the state that stepping it changes."""
    env, features = world.copies[0], world.featurizer and world.featurizer.function
    parts = [
        world.make.args[0],
        world.spaces,
        world.horizon,
        features,
        env.spec and env.spec.kwargs,
    ]  # type: ignore[attr-defined]
    parts = parts[1:] if parts[0] is env else parts
    while True:
        methods = [*vars(type(env)).values(), *vars(env).values()]
        own = not type(env).__module__.startswith("gymnasium")
        functions = [
            each for each in (methods if own else vars(env).values()) if inspect.isfunction(each)
        ]
        parts += [type(env), functions, getattr(env, "_saved_kwargs", None)]
        if env is env.unwrapped:
            return parts
        env = env.env


def _held_by(value: Any) -> list[Any]:
    if dataclasses.is_dataclass(value):
        # Fields that are unset are left out, so that a later release can add one.
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return [field for field in fields if field is not None]
    function = inspect.unwrap(value)
    if not isinstance(function, types.FunctionType):
        attributes = getattr(value, "__dict__", {}).values()
        return [each for each in attributes if isinstance(each, DATA)]
    if str(function.__module__).partition(".")[0] in LIBRARIES:
        return []
    used = inspect.getclosurevars(function)
    helpers = [
        each
        for each in used.globals.values()
        if isinstance(each, DATA) or getattr(each, "__module__", None) == function.__module__
    ]
    # Lists are left out: a function's lists tend to be logs, which grow as it is used.
    captured = [each for each in used.nonlocals.values() if not isinstance(each, list)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, captured, helpers]
