"""The names that a sweep can set or vary, and the kind of value that each takes."""

import dataclasses
import inspect
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from regime_jax._core import checks
from regime_jax.design.methods import METHODS
from regime_jax.envs.loading import task_maker
from regime_jax.feedback.teachers import Teacher
from regime_jax.interfaces import Method
from regime_jax.pipeline.config import METHOD_NAMES, REAL_SETTINGS, Config
from regime_jax.pipeline.task import Task

SECTIONS = ("env", "config", "teacher", "options")
# TOML has no None, and JSON has no infinity.
INFINITIES = {"inf": math.inf, "-inf": -math.inf}
UNSET = "default"


class Setting(NamedTuple):
    section: str
    name: str

    def __str__(self) -> str:
        return f"{self.section}.{self.name}"


def is_object(value: Any) -> bool:
    """Whether it is one of the user's own tasks, methods, explorers or teachers."""
    return callable(value) or isinstance(value, Task | Method)


def plain_value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "ndim", None) == 0 else value


def declared_options(method: Any) -> dict[str, float]:
    method = METHODS.get(method) if isinstance(method, str) else method
    return dict(method.options) if isinstance(method, Method) else {}


class Vocabulary:
    """Every setting that the sweep's tasks and methods have, with its default."""

    def __init__(self, tasks: Sequence[Any], methods: Sequence[Any]) -> None:
        for method in methods:
            if not is_object(method):
                checks.choice("method", method, METHOD_NAMES)
        # The user's own method may read an option that it does not declare.
        self.any_option = any(map(is_object, methods))
        first, *others = map(_task_settings, tasks)
        shared = {name: first[name] for name in first if all(name in each for each in others)}
        sections = {
            "env": {"name": "", **shared},
            "config": _defaults(Config),
            "teacher": _defaults(Teacher),
            "options": {name: 0.0 for method in methods for name in declared_options(method)},
        }
        del sections["config"]["options"]
        self.defaults = {
            Setting(section, name): default
            for section, defaults in sections.items()
            for name, default in defaults.items()
        }

    def in_section(self, section: str, name: str) -> Setting:
        setting = Setting(checks.choice("section", section, SECTIONS), name)
        if setting in self.defaults or (section == "options" and self.any_option):
            return setting
        if name == "seeds":
            raise ValueError("seeds belongs on the first line, above every [table]")
        for other in self.defaults:
            if other.name == name:
                raise ValueError(f"{name} belongs under [{other.section}], not [{section}]")
        names = [each.name for each in self.defaults if each.section == section]
        return Setting(section, checks.choice(f"key under [{section}]", name, names))

    def anywhere(self, column: str) -> Setting:
        """The setting that a key of the grid means. Its section is needed only if it is in two."""
        section, dot, name = str(column).partition(".")
        if dot or column == "seeds":
            return self.in_section(*((section, name) if dot else ("config", column)))
        if column == "env":
            return Setting("env", "name")
        checks.choice("axis", column, dict.fromkeys(["env", *(s.name for s in self.defaults)]))
        found = [setting for setting in self.defaults if setting.name == column]
        if len(found) > 1 or column == "name":
            raise ValueError(f"{column} is ambiguous. Write {' or '.join(map(str, found))}")
        return found[0]

    def checked(self, setting: Setting, value: Any) -> Any:
        """Catch the values that Python would quietly convert, such as "no" and "0.1"."""
        default = self.defaults.get(setting, 0.0)
        if default is None and (value is None or (isinstance(value, str) and value == UNSET)):
            return None
        if isinstance(default, float) or (
            setting.section == "config" and setting.name in REAL_SETTINGS
        ):
            value = INFINITIES.get(value, value) if isinstance(value, str) else value
            if type(value) not in (int, float) or math.isnan(value):
                raise ValueError(f"{setting.name} must be a number, not {value!r}")
            return float(value)
        if isinstance(default, bool) and not isinstance(value, bool):
            raise ValueError(f"{setting.name} must be true or false, not {value!r}")
        if type(default) is int and setting.section == "config":
            return checks.count(setting.name, value, least=0)
        if isinstance(value, list | dict):
            raise ValueError(f"{setting.name} must be a single value, not {value!r}")
        return value


def _defaults(record: type) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(record)}


def _task_settings(task: Any) -> dict[str, Any]:
    if isinstance(task, Task):
        return {}
    if not isinstance(task, str) and not callable(task):
        raise ValueError(f"env must be a name, a Task or a function of a key, not {task!r}")
    maker = task_maker(task) if isinstance(task, str) else task
    parameters = list(inspect.signature(maker).parameters.values())[1:]
    return {parameter.name: parameter.default for parameter in parameters}
