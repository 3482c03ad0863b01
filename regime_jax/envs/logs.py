"""Tasks from logged episodes: arrays, or a Minari data set."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.cluster import vq

from regime_jax._core import checks
from regime_jax.envs.log_checks import (
    Episode,
    check_alike,
    checked_episode,
    listed,
    refuse_flat,
    stacked,
)
from regime_jax.interfaces import Trajectory
from regime_jax.pipeline.task import Task
from regime_jax.worlds.features import Featurizer
from regime_jax.worlds.logs import LoggedRewards, Logs, lasting
from regime_jax.worlds.making import maker, resolve
from regime_jax.worlds.python import MAX_STEPS, PythonWorld
from regime_jax.worlds.rewards import RewardLog
from regime_jax.worlds.spaces import (
    MAX_OBSERVED,
    MAX_STEERED,
    Spaces,
)

MINARI = "minari:"
# Continuous actions are grouped into this many, for one entry and for more.
GROUPS = (9, 27)
# The groups are found among at most this many of the logged actions.
GROUPED = 20_000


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
    refuse_flat(observations, actions)
    observations, actions = listed("observations", observations), listed("actions", actions)
    if score_on is None:
        spaces = Spaces.of_arrays(
            *map(stacked, ("observations", "actions"), (observations, actions))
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
    columns = {name: listed(name, x) for name, x in columns.items() if x is not None}
    for name, column in columns.items():
        if len(column) != len(observations):
            raise ValueError(
                f"there are {len(observations):,} episodes of observations, but "
                f"{len(column):,} of {name}"
            )
    episodes = [
        checked_episode(number, spaces, featurizer, dict(zip(columns, parts, strict=True)))
        for number, parts in enumerate(zip(*columns.values(), strict=True))
    ]
    checks.count("the number of episodes", len(episodes))
    check_alike(episodes, ends_known=terminated is not None)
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
