"""The names that a sweep can set or vary, and the kind of value that each takes."""

import inspect
import math
import os
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from regime_jax._core import checks
from regime_jax.envs.loading import BUILT_IN, task_maker
from regime_jax.exploration.search import PolicySearch
from regime_jax.feedback.teachers import Teacher
from regime_jax.interfaces import Method, Planner
from regime_jax.pipeline.config import Config
from regime_jax.pipeline.methods import METHODS
from regime_jax.pipeline.task import Task
from regime_jax.reward.neural import NeuralReward

SECTIONS = ("env", "config", "teacher", "options")
# TOML has no None, and JSON has no infinity.
UNSET, INFINITIES = "default", ("inf", "-inf")


class Setting(NamedTuple):
    section: str
    name: str

    def __str__(self) -> str:
        return f"{self.section}.{self.name}"


ENV, METHOD = Setting("env", "name"), Setting("config", "method")


def is_object(value: Any) -> bool:
    """Whether it is the user's own task, method, planner, reward, explorer or teacher."""
    return callable(value) or isinstance(
        value, Task | Method | PolicySearch | NeuralReward | Planner
    )


def is_own(setting: Setting, value: Any) -> bool:
    """Whether a setting's value is an object, a file or an environment from outside the library."""
    if setting == ENV and isinstance(value, str):
        return value not in BUILT_IN
    return not isinstance(value, str | int | float | None)


def plain_value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "ndim", None) == 0 else value


def declared_options(method: Any) -> dict[str, float]:
    method = METHODS.get(method) if isinstance(method, str) else method
    return dict(method.options) if isinstance(method, Method) else {}


class Vocabulary:
    """Every setting that the sweep's tasks and methods have, with the types that it takes."""

    def __init__(self, tasks: Sequence[Any], methods: Sequence[Any]) -> None:
        first, *others = map(_task_settings, tasks)
        self.types = {ENV: ()} | {s: first[s] for s in first if all(s in each for each in others)}
        for section, record in ("config", Config), ("teacher", Teacher):
            for name, hint in get_type_hints(record).items():
                union = get_origin(hint) in (Union, UnionType)
                self.types[Setting(section, name)] = get_args(hint) if union else (hint,)
        del self.types[Setting("config", "options")]
        for method in methods:
            if not is_object(method) and self.checked(METHOD, method) is not None:
                checks.choice("method", method, METHODS)
            self.types |= {Setting("options", name): (float,) for name in declared_options(method)}
        # The user's own method may read an option that it does not declare.
        self.any_option = any(map(is_object, methods))

    def in_section(self, section: str, name: str) -> Setting:
        setting = Setting(checks.choice("section", section, SECTIONS), name)
        if setting in self.types or (section == "options" and self.any_option):
            return setting
        if name == "seeds":
            raise ValueError("seeds belongs on the first line, above every [table]")
        for other in self.types:
            if other.name == name:
                raise ValueError(f"{name} belongs under [{other.section}], not [{section}]")
        names = [each.name for each in self.types if each.section == section]
        return Setting(section, checks.choice(f"key under [{section}]", name, names))

    def anywhere(self, column: str) -> Setting:
        """The setting that a key of the grid means. Its section is needed only if it is in two."""
        section, dot, name = str(column).partition(".")
        if dot or column == "seeds":
            return self.in_section(*((section, name) if dot else ("config", column)))
        if column == "env":
            return ENV
        checks.choice("axis", column, dict.fromkeys(["env", *(s.name for s in self.types)]))
        found = [setting for setting in self.types if setting.name == column]
        if len(found) > 1 or column == "name":
            raise ValueError(f"{column} is ambiguous. Write {' or '.join(map(str, found))}")
        return found[0]

    def checked(self, setting: Setting, value: Any) -> Any:
        """Catch the values that Python would quietly convert, such as "no" and "0.1"."""
        types, word = self.types.get(setting, (float,)), value if isinstance(value, str) else None
        if NoneType in types and (value is None or word == UNSET):
            return None
        # First, because ArrayLike also has bool and int.
        if float in types:
            if word not in INFINITIES and (type(value) not in (int, float) or math.isnan(value)):
                raise ValueError(f"{setting.name} must be a number, not {value!r}")
            return float(value)
        if bool in types and not isinstance(value, bool):
            raise ValueError(f"{setting.name} must be true or false, not {value!r}")
        if int in types and setting.section == "config":
            return checks.count(setting.name, value, least=0)
        if isinstance(value, list | dict):
            raise ValueError(f"{setting.name} must be a single value, not {value!r}")
        return value


def _task_settings(task: Any) -> dict[Setting, tuple[Any, ...]]:
    """List a task's settings. A user's function may have no annotations, so defaults give types."""
    if isinstance(task, Task):
        return {}
    if not isinstance(task, str) and not callable(task):
        raise ValueError(f"env must be a name, a Task or a function of a key, not {task!r}")
    maker = task_maker(task) if isinstance(task, str) else task
    parameters = list(inspect.signature(maker).parameters.values())[1:]
    # With its base classes, so that NumPy's float64 counts as a float.
    return {Setting("env", each.name): type(each.default).__mro__ for each in parameters}
