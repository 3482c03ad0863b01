"""Checking logged episodes as people save them. A refusal names the episode."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.cluster import vq

from regime_jax._core import checks
from regime_jax.worlds.features import Featurizer, sees_outcome
from regime_jax.worlds.spaces import (
    Layout,
    Spaces,
    is_nested,
    rebuilt,
)


class Episode(NamedTuple):
    """One checked episode, with its observations and its actions as rows of numbers."""

    observations: Float[np.ndarray, "T+1 n"]
    actions: Float[np.ndarray, "T m"]
    features: Float[np.ndarray, "T d"]
    rewards: Float[np.ndarray, "T 1"]
    terminated: bool


def refuse_flat(observations: Any, actions: Any) -> None:
    """Refuse a table with a row for each step, which could pass for short episodes."""
    shapes: Any = getattr(observations, "shape", ()), getattr(actions, "shape", ())
    if len(shapes[0]) != 2 or not shapes[1]:
        return
    steps = shapes[1][1] if len(shapes[1]) > 1 else 1
    if steps == 1 or shapes[0][1] not in (steps, steps + 1):
        raise ValueError(
            f"episode 0 would have {steps:,} actions and {shapes[0][1]:,} observations. If each "
            "row is one step, split the rows into a list of episodes, each with its last "
            "observation"
        )


def listed(name: str, episodes: Any) -> list[Any]:
    if isinstance(episodes, str | Mapping) or not hasattr(episodes, "__len__"):
        raise ValueError(
            f"{name} must have an entry for each episode, not be a {type(episodes).__name__}"
        )
    return list(np.asarray(episodes) if isinstance(episodes, jax.Array) else episodes)


def stacked(name: str, episodes: list[Any]) -> np.ndarray:
    """All the episodes' steps in one array, from which their space is read."""
    checks.count("the number of episodes", len(episodes))
    arrays = [checks.episode_steps(name, *numbered) for numbered in enumerate(episodes)]
    for number, array in enumerate(arrays):
        if array.shape[1:] != arrays[0].shape[1:]:
            raise ValueError(
                f"episode {number} has {name} of shape {array.shape[1:]}, but episode 0's have "
                f"{arrays[0].shape[1:]}"
            )
    rows = np.concatenate(arrays)
    # Tables often hold states' and actions' numbers as floats.
    return rows.astype(int) if rows.ndim == 1 and not np.any(rows % 1) else rows


def _rows(name: str, number: int, layout: Layout, steps: Any) -> Float[np.ndarray, "T n"]:
    """An episode's values as rows. Nested ones have an array at each leaf, as in Minari."""
    kind, names, parts = layout
    if is_nested(layout):
        if not isinstance(steps, Mapping if kind == "dict" else tuple):
            raise ValueError(
                f"episode {number}'s {name} must be a {kind} of arrays, as its space is"
            )
        values = [steps[key] for key in names] if kind == "dict" else steps
        return np.hstack([_rows(name, number, *x) for x in zip(parts, values, strict=True)])
    array = checks.episode_steps(name, number, steps)
    if array[0].size != np.prod(names):
        raise ValueError(f"episode {number} has {name} of shape {array.shape[1:]}, not {names}")
    return array.reshape(len(array), -1).astype(float)


def checked_episode(
    number: int, spaces: Spaces, featurizer: Featurizer | None, parts: dict[str, Any]
) -> Episode:
    observations = _rows("observations", number, spaces.observations, parts["observations"])
    actions = _rows("actions", number, spaces.actions, parts["actions"])
    checks.episode_length(number, len(observations), len(actions))
    columns = {"features": np.zeros((len(actions), 0)), "rewards": np.zeros((len(actions), 1))}
    for name in columns.keys() & parts.keys():
        array = checks.episode_steps(name, number, parts[name])
        if len(array) != len(actions) or (name == "rewards" and array.size != len(actions)):
            raise ValueError(
                f"episode {number} has {len(actions):,} actions, but {name} of shape {array.shape}"
            )
        columns[name] = array.reshape(len(array), -1).astype(float)
    if featurizer is not None:
        function: Callable[..., Any] = featurizer.function  # type: ignore[assignment]
        seen = [rebuilt(spaces.observations, row) for row in observations]
        taken = [rebuilt(spaces.actions, row) for row in actions]
        steps = zip(*(seen, taken, seen[1:])[: 2 + sees_outcome(function)], strict=False)
        columns["features"] = np.array([featurizer.vector(function, *step) for step in steps])
    flags = np.ravel(parts.get("terminated", False))
    if flags.size not in (1, len(actions)) or not np.isin(flags, (0, 1)).all() or flags[:-1].any():
        raise ValueError(
            f"episode {number}'s `terminated` must be one flag, or one for each step with only the "
            "last set"
        )
    if spaces.sizes is not None and not spaces.contains(observations):
        raise ValueError(f"episode {number} has an observation that is outside its space")
    if (
        spaces.bounds is None
        and not spaces.ordered
        and vq.vq(actions, np.array(spaces.choices))[1].any()
    ):
        raise ValueError(f"episode {number} has an action that is outside its space")
    return Episode(observations, actions, columns["features"], columns["rewards"], bool(flags[-1]))


def check_alike(episodes: list[Episode], ends_known: bool) -> None:
    lengths = [len(episode.actions) for episode in episodes]
    usual, size = int(np.bincount(lengths).argmax()), episodes[0].features.shape[1]
    for number, episode in enumerate(episodes):
        if lengths[number] != usual and not ends_known:
            raise ValueError(
                f"episode {number} has {lengths[number]:,} steps, and most have {usual:,}. Give "
                "terminated=, a flag for each episode, to say which reached an end and which were "
                "cut off"
            )
        if episode.features.shape[1] != size:
            raise ValueError(
                f"episode {number} has {episode.features.shape[1]} features, but episode 0 "
                f"has {size}"
            )
