"""Tasks from logged episodes: arrays, or a Minari data set."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.cluster import vq

from regime_jax._core import checks
from regime_jax.interfaces import Trajectory
from regime_jax.pipeline.task import Task
from regime_jax.worlds.features import Featurizer, sees_outcome
from regime_jax.worlds.logs import LoggedRewards, Logs, lasting
from regime_jax.worlds.making import maker, resolve
from regime_jax.worlds.python import MAX_STEPS, PythonWorld
from regime_jax.worlds.rewards import RewardLog
from regime_jax.worlds.spaces import (
    MAX_OBSERVED,
    MAX_STEERED,
    Layout,
    Spaces,
    is_nested,
    rebuilt,
)

MINARI = "minari:"
# Continuous actions are grouped into this many, for one entry and for more.
GROUPS = (9, 27)
# The groups are found among at most this many of the logged actions.
GROUPED = 20_000


class Episode(NamedTuple):
    """One checked episode, with its observations and its actions as rows of numbers."""

    observations: Float[np.ndarray, "T+1 n"]
    actions: Float[np.ndarray, "T m"]
    features: Float[np.ndarray, "T d"]
    rewards: Float[np.ndarray, "T 1"]
    terminated: bool


def from_logs(
    observations: Any,
    actions: Any,
    rewards: Any = None,
    *,
    terminated: Any = None,
    features: Any = None,
    horizon: int | None = None,
    score_on: Any = None,
) -> Task:
    """A task of recorded episodes, which is learned from without a single step.

    Each of the first three has an array for each episode, in a list or stacked.

    Args:
        observations: T + 1 for an episode of T steps. Whole numbers are counted, and others are
            planned on landmarks.
        actions: T whole numbers, or T rows of continuous entries.
        rewards: T numbers. Only a simulated teacher reads them.
        terminated: for each episode, whether it reached an end, and was not just cut off. It is
            needed if their lengths differ.
        features: `[T, d]` for each episode, or a function as for `from_gymnasium`. By default
            generic ones.
        horizon: longer episodes are cut into pieces of this many steps. By default the longest's.
        score_on: the Gymnasium environment, if it is at hand. `run` then scores its policy there.
    """
    _refuse_flat(observations, actions)
    observations, actions = _listed("observations", observations), _listed("actions", actions)
    if score_on is None:
        spaces = Spaces.of_arrays(
            *map(_stacked, ("observations", "actions"), (observations, actions))
        )
    else:
        env = maker(score_on)()
        spaces = Spaces.of(env.observation_space, env.action_space)
    return _task(spaces, observations, actions, rewards, terminated, features, horizon, score_on)


def from_minari(
    dataset: Any, *, features: Any = None, horizon: int | None = None, score_on: Any = None
) -> Task:
    """`from_logs` for a Minari data set, or the id of one that is on this computer."""
    if isinstance(dataset, str):
        try:
            import minari
        except ImportError:
            raise ValueError(f'{dataset!r} needs Minari: pip install "minari[hdf5]"') from None
        dataset = minari.load_dataset(dataset.removeprefix(MINARI))
    if not hasattr(dataset, "iterate_episodes"):
        raise ValueError(f"dataset must be Minari's, or its id, not {type(dataset).__name__}")
    episodes = list(dataset.iterate_episodes())
    columns: Any = (
        [getattr(x, name) for x in episodes] for name in ("observations", "actions", "rewards")
    )
    ends = [np.any(episode.terminations[-1:]) for episode in episodes]
    spaces = Spaces.of(dataset.observation_space, dataset.action_space)
    return _task(spaces, *columns, ends, features, horizon, score_on)  # type: ignore[call-arg, arg-type]


def _task(
    spaces: Spaces,
    observations: list[Any],
    actions: list[Any],
    rewards: Any,
    terminated: Any,
    features: Any,
    horizon: int | None,
    score_on: Any,
) -> Task:
    if spaces.sizes is None:
        checks.count("the numbers in an observation", spaces.observation_size, most=MAX_OBSERVED)
    features = resolve(features)
    featurizer = Featurizer(features) if callable(features) else None
    columns = {"observations": observations, "actions": actions, "rewards": rewards}
    columns |= {"terminated": terminated, "features": None if featurizer else features}
    columns = {name: _listed(name, x) for name, x in columns.items() if x is not None}
    for name, column in columns.items():
        if len(column) != len(observations):
            raise ValueError(
                f"there are {len(observations):,} episodes of observations, but "
                f"{len(column):,} of {name}"
            )
    episodes = [
        _episode(number, spaces, featurizer, dict(zip(columns, parts, strict=True)))
        for number, parts in enumerate(zip(*columns.values(), strict=True))
    ]
    checks.count("the number of episodes", len(episodes))
    _check_alike(episodes, ends_known=terminated is not None)
    longest = max(len(episode.actions) for episode in episodes)
    horizon = longest if horizon is None else min(checks.count("horizon", horizon), longest)
    checks.count("the horizon (set a lower one)", horizon, most=MAX_STEPS)
    pieces = [piece for episode in episodes for piece in _pieces(episode, horizon)]
    size = episodes[0].features.shape[1]
    names = featurizer.names if featurizer else [f"feature_{index}" for index in range(size)]
    logs = _logs(pieces, spaces, tuple(names), horizon)
    if len(logs.whole) < 2:
        raise ValueError(
            f"the logs have {len(logs.whole)} episode that ends or lasts {horizon:,} steps, so "
            "there is nothing to compare. Set a lower horizon"
        )
    logged = None if rewards is None else _padded([x.rewards[:, 0] for x in pieces], horizon)
    real = None
    if score_on is not None:
        world = PythonWorld.of(maker(score_on), None, horizon)
        # Policies choose among the logs' actions, wherever they run.
        own = dataclasses.replace(logs.spaces, masked=world.spaces.masked)
        real = Task(*RewardLog.beside(dataclasses.replace(world, spaces=own, indicators=None)))
    return Task(logs, LoggedRewards(logged), tuple(logs.feature_names) or None, environment=real)


def _refuse_flat(observations: Any, actions: Any) -> None:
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


def _listed(name: str, episodes: Any) -> list[Any]:
    if isinstance(episodes, str | Mapping) or not hasattr(episodes, "__len__"):
        raise ValueError(
            f"{name} must have an entry for each episode, not be a {type(episodes).__name__}"
        )
    return list(np.asarray(episodes) if isinstance(episodes, jax.Array) else episodes)


def _stacked(name: str, episodes: list[Any]) -> np.ndarray:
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


def _episode(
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


def _check_alike(episodes: list[Episode], ends_known: bool) -> None:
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


def _pieces(episode: Episode, horizon: int) -> list[Episode]:
    length = len(episode.actions)
    return [
        Episode(
            episode.observations[start : start + horizon + 1],
            episode.actions[start : start + horizon],
            episode.features[start : start + horizon],
            episode.rewards[start : start + horizon],
            episode.terminated and start + horizon >= length,
        )
        for start in range(0, length, horizon)
    ]


def _padded(arrays: Sequence[np.ndarray], length: int, mode: Any = "constant") -> np.ndarray:
    return np.stack(
        [np.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1), mode) for x in arrays]
    )


def _logs(episodes: list[Episode], spaces: Spaces, names: tuple[str, ...], horizon: int) -> Logs:
    checks.storage("the logs", len(episodes), horizon, spaces.observation_size + len(names) + 4)
    observations, actions, features, _, terminated = map(list, zip(*episodes, strict=True))
    active, ends = lasting(np.array(list(map(len, actions))), horizon), np.array(terminated)
    entries, numbers = _padded(actions, horizon), np.zeros(active.shape, np.int32)
    spaces, numbers[active] = _numbered(spaces, entries[active])
    states, exact = (
        spaces.states(_padded(observations, horizon + 1, "edge")),
        _padded(features, horizon),
    )
    rounded = exact.astype(jax.dtypes.canonicalize_dtype(float))
    remainder = (exact - rounded).astype(rounded.dtype) if names else None
    places, cut = np.arange(len(ends), dtype=np.int32), ~active[:, -1] & ~ends
    parts: Any = states, numbers, rounded, active, None, ends, places, remainder, cut
    logs = Logs(Trajectory(*parts), entries, spaces, names)
    if logs.indicators is None:
        return logs
    checks.storage("the logs' features", *active.shape, logs.dimension)
    table: Any = np.stack(list(map(logs.indicators, states, numbers, active, ends)))
    return dataclasses.replace(logs, episodes=dataclasses.replace(logs.episodes, features=table))


def _numbered(
    spaces: Spaces, actions: Float[np.ndarray, "N m"]
) -> tuple[Spaces, Int[np.ndarray, "N"]]:
    """The spaces with the actions that policies choose among, and the number of each logged one.

    Continuous actions are grouped by k-means, so that each choice is what was done on average.
    """
    choices, most = np.unique(actions, axis=0), GROUPS[actions.shape[1] > 1]
    unit = np.where(np.ptp(actions, axis=0) > 0, np.ptp(actions, axis=0), 1)
    if not spaces.ordered and (spaces.sizes is not None or len(spaces.choices) <= MAX_STEERED):
        choices = np.array(spaces.choices)
    elif spaces.bounds is not None and len(choices) > (
        most if np.any(choices % 1) else MAX_STEERED
    ):
        starts = choices[np.linspace(0, len(choices) - 1, most).astype(int)]
        sample = actions[:: -(-len(actions) // GROUPED)]
        choices = vq.kmeans(sample / unit, starts / unit)[0] * unit
    else:
        checks.count("the number of different actions", len(choices), most=MAX_STEERED)
    numbers = vq.vq(actions / unit, choices / unit)[0]
    return dataclasses.replace(spaces, choices=tuple(map(tuple, choices.tolist()))), numbers
