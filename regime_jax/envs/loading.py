"""Finding a task by its name."""

import difflib
import inspect
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from regime_jax._core import checks
from regime_jax.envs.continuous import continuous_linear, puddle_world
from regime_jax.envs.driver import driver
from regime_jax.envs.finite import combination_lock, garnet, gridworld, random_linear, river_swim
from regime_jax.envs.gym import from_gymnasium
from regime_jax.envs.logs import MINARI, from_logs, from_minari
from regime_jax.io.files import read_arrays
from regime_jax.mdp.constructors import linear_mdp, sparse_mdp, tabular_mdp
from regime_jax.pipeline.task import Task

BUILT_IN: dict[str, Callable[..., Task]] = {
    "gridworld": gridworld,
    "garnet": garnet,
    "random_linear": random_linear,
    "river_swim": river_swim,
    "combination_lock": combination_lock,
    "continuous_linear": continuous_linear,
    "puddle_world": puddle_world,
    "driver": driver,
}

ARRAYS = (
    *("transitions", "successors", "probabilities", "measures", "features", "initial", "horizon"),
    *("theta", "terminal", "per_outcome", "action_mask", "feature_names"),
)
LOGS = ("observations", "actions", "rewards", "terminated", "features", "lengths")


def load(name: str, key: PRNGKeyArray, *, horizon: int | None = None, **settings: Any) -> Task:
    """A built-in task drawn with `key`, a Gymnasium id, minari:ID, or the path of an .npz file."""
    if horizon is not None:
        settings["horizon"] = horizon
    maker = task_maker(name)
    for setting in settings:
        checks.choice(f"setting of {name}", setting, list(inspect.signature(maker).parameters)[1:])
    return maker(key if name in BUILT_IN else name, **settings)


def task_maker(name: str) -> Callable[..., Task]:
    """The function that makes a named task: from a key if it is built in, or else from the name."""
    if name.lower().endswith(".npz") or (name not in BUILT_IN and os.path.isfile(name)):
        return from_npz
    if name.startswith(MINARI):
        return from_minari
    if re.fullmatch(r".+-v\d+|[A-Z].*|[\w.]+:.+", name) and name.lower() not in BUILT_IN:
        return from_gymnasium
    return BUILT_IN[checks.choice("task", name, BUILT_IN)]


def names_logs(name: str) -> bool:
    if name.startswith(MINARI) or not os.path.isfile(name):
        return name.startswith(MINARI)
    return "observations" in read_arrays(name, "observations")


def from_npz(
    path: str | os.PathLike[str],
    *,
    horizon: int | None = None,
    needs_theta: bool = True,
    features: Any = None,
    score_on: Any = None,
) -> Task:
    """A task from a file whose arrays are named as the constructors' arguments, plus `theta`.

    It holds `features`, `initial`, `horizon`, `theta`, and one of: `transitions`; `successors`
    (with `probabilities`, unless each pair has one successor); `measures`. `terminal`,
    `per_outcome`, `action_mask` and `feature_names` are optional.
    Without `needs_theta`, a missing θ is zero.

    A file with `observations` holds logs instead, named as `from_logs`' arguments, which also
    takes `features` and `score_on`. If they are padded, `lengths` gives each episode's steps.
    """
    arrays = read_arrays(path)
    if "regime_jax" in arrays:
        raise ValueError(f"{path} is for regime_jax.load. Write a task's arrays with numpy.savez")

    def array(name: str) -> Any:
        if name not in arrays:
            raise ValueError(f"{path} has no array named {name!r}. It has: {', '.join(arrays)}")
        return arrays[name]

    # Other libraries' names for ends are less like ours than a misspelling is.
    known, likeness = (set(LOGS), 0.7) if "observations" in arrays else (set(ARRAYS), 0.8)
    for name in arrays.keys() - known - {"truncated", "truncations", "next_observations"}:
        # Extra arrays are harmless, but a misspelt optional one would silently change the task.
        for meant in difflib.get_close_matches(name.lower(), known - arrays.keys(), 1, likeness):
            raise ValueError(f"{path} has an array named {name!r}. Did you mean {meant!r}?")
    if "observations" in arrays:
        array("actions")
        columns = _unpadded(arrays) | ({} if features is None else {"features": features})
        return from_logs(**columns, horizon=horizon, score_on=score_on)
    if features is not None or score_on is not None:
        raise ValueError(f"{path} holds a table and not logs, so it takes no features or score_on")
    if horizon is None:
        stored = array("horizon")
        whole = stored.size == 1 and stored.dtype.kind in "iuf" and stored.item() % 1 == 0
        horizon = checks.count("horizon", int(stored.item()) if whole else stored.tolist())
    common = array("features"), array("initial"), horizon
    extras: dict[str, Any] = {
        name: arrays[name] for name in ("terminal", "per_outcome", "action_mask") if name in arrays
    }
    kinds = [name for name in ("transitions", "successors", "measures") if name in arrays]
    if len(kinds) != 1:
        raise ValueError(
            f"{path} must have exactly one of 'transitions', 'successors' and 'measures'. "
            f"It has: {', '.join(arrays)}"
        )
    if kinds == ["transitions"]:
        mdp = tabular_mdp(arrays["transitions"], *common, **extras)
    elif kinds == ["measures"]:
        if extras:
            raise ValueError(f"{path} has {min(extras)!r}, which a linear MDP cannot have")
        mdp = linear_mdp(common[0], arrays["measures"], *common[1:])
    elif arrays["successors"].ndim == 2:
        lists = arrays["successors"][..., None]
        mdp = sparse_mdp(lists, np.ones(lists.shape), *common, **extras)
    else:
        mdp = sparse_mdp(arrays["successors"], array("probabilities"), *common, **extras)
    theta = array("theta") if needs_theta else arrays.get("theta", np.zeros(mdp.dimension))
    names = None
    if "feature_names" in arrays:
        checks.shape("feature_names", arrays["feature_names"], {"[d]": (mdp.dimension,)})
        names = tuple(arrays["feature_names"].astype(str).tolist())
    return Task(mdp, checks.theta(theta, horizon, mdp.dimension), names)


def _unpadded(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """The logs' arrays, each cut to its episode's length."""
    columns: dict[str, Any] = {name: arrays[name] for name in LOGS[:-1] if name in arrays}
    if "lengths" not in arrays:
        return columns
    checks.shape("lengths", arrays["lengths"], {"[K]": arrays["actions"].shape[:1]})
    lengths = np.asarray(checks.indices("lengths", arrays["lengths"], 2**31 - 1))
    for name, column in columns.items():
        if column.ndim > 1 and len(column) == len(lengths):
            ends = lengths + (name == "observations")
            columns[name] = [rows[:end] for rows, end in zip(column, ends, strict=True)]
    return columns
