"""Tasks from Gymnasium environments: from their transition tables, or else by stepping them."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from regime_jax._core import checks
from regime_jax.mdp.constructors import sparse_mdp
from regime_jax.pipeline.task import Task
from regime_jax.worlds.features import Featurizer, sees_outcome
from regime_jax.worlds.making import maker, resolve
from regime_jax.worlds.python import USUAL_STEPS, PythonWorld, time_limit
from regime_jax.worlds.rewards import RewardLog

# Steps on which the table is compared with what the environment really does.
CHECKED_STEPS = 4000
STEPS_FOR_EACH_REWARD = 50


class Table(NamedTuple):
    """Each pair's W outcomes. An outcome that ends the episode keeps its own next state here."""

    probabilities: Float[np.ndarray, "S A W"]
    successors: np.ndarray
    rewards: np.ndarray
    ends: np.ndarray


class NoTable(Exception):
    """The environment has no table that describes what it does. The message says why."""


def from_gymnasium(
    env_or_id: Any,
    *,
    horizon: int | None = None,
    features: ArrayLike | Callable[..., Any] | str | None = None,
    optimal_value: float | None = None,
) -> Task:
    """A task whose true reward is the environment's own.

    An environment with a table `P` (FrozenLake, CliffWalking, Taxi) gives a finite MDP, with one
    more state in which ended episodes rest. Any other is stepped as Python.

    Args:
        env_or_id: an environment, its id, or a function that makes it; code may be given
            as "module:attribute". An id or a function lets
            many copies step side by side, which is faster.
        horizon: H; by default the environment's time limit, or 100.
        features: a function `(observation, action)` or `(observation, action, next_observation)`;
            by default the environment's method `features`, or else generic ones. With a table they
            may be `[S,d]`, `[S,A,d]` or `[S,A,S,d]`, the reward must be linear in them, and by
            default there is one indicator for each distinct reward.
        optimal_value: the best expected return, if you know it. A table gives it.
    """
    make = maker(env_or_id)
    environment, features = make(), resolve(features)
    try:
        task = from_table(environment, horizon, features)
    except NoTable as reason:
        if features is not None and not callable(features):
            raise ValueError(f"{reason}, so its features must be a function") from None
        world = PythonWorld.of(make, Featurizer(features), horizon)
        world.check_limits()
        task = Task(*RewardLog.beside(world), tuple(world.feature_names) or None)
    return dataclasses.replace(task, optimal_value=optimal_value)


def from_table(environment: Any, horizon: int | None, features: Any = None) -> Task:
    """The finite task whose values equal the environment's expected returns."""
    core, spec = environment.unwrapped, environment.spec
    name = spec.id if spec else type(core).__name__
    if not hasattr(core, "P") or not hasattr(core, "initial_state_distrib"):
        raise NoTable(f"{name} has no transition table")
    if features is None and Featurizer(None).owner(environment) is not None:
        raise NoTable(f"{name} has a method `features`, which may read its state")
    horizon = (time_limit(environment) or USUAL_STEPS) if horizon is None else horizon
    table = _read(core.P, core.observation_space.n, core.action_space.n)
    allowed = _check_against_steps(name, environment, table)
    live = _reachable(table, core.initial_state_distrib, allowed)
    vectors, theta, names = (
        _indicators(table) if features is None else _linear(table, features, live)
    )
    possible = table.probabilities[..., None] > 0
    per_outcome = bool(np.any(possible & (vectors != vectors[:, :, :1])))
    end = len(table.successors)

    def with_end(array: np.ndarray) -> np.ndarray:
        return np.concatenate([array, array[:1]])

    mdp = sparse_mdp(
        with_end(np.where(table.ends, end, table.successors)),
        with_end(table.probabilities),
        with_end(vectors if per_outcome else vectors[:, :, 0]),
        np.append(core.initial_state_distrib, 0),
        horizon,
        terminal=np.arange(end + 1) == end,
        per_outcome=per_outcome,
        action_mask=None if allowed.all() else with_end(allowed),
    )
    return Task(mdp, checks.floats("theta", theta), names)


def last_observations(env_or_id: Any) -> Callable[[int, int, int], int]:
    """What a table shows after a step that ends an episode, whose task rests in one more state.

    The function takes the state, the action, and the number of the reward's indicator.
    """
    core = maker(env_or_id)().unwrapped
    table = _read(core.P, core.observation_space.n, core.action_space.n)
    levels = np.unique(table.rewards)

    def last(state: int, action: int, level: int) -> int:
        fits = table.ends[state, action] & (table.rewards[state, action] == levels[level])
        return table.successors[state, action, np.argmax(fits * table.probabilities[state, action])]

    return last


def _read(listing: Any, states: int, actions: int) -> Table:
    rows = [
        [outcome for outcome in listing[state][action] if outcome[0] > 0]
        # An action that a mask forbids may have no outcomes.
        or [(1, state, 0, False)]
        for state in range(states)
        for action in range(actions)
    ]
    width = max(map(len, rows))
    padded = [row + [(0, *row[0][1:])] * (width - len(row)) for row in rows]
    columns = np.array(padded, float).reshape(states, actions, width, 4)
    probabilities, successors, rewards, ends = (columns[..., index] for index in range(4))
    return Table(probabilities, successors.astype(int), rewards, ends.astype(bool))


def _reachable(table: Table, initial: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The pairs that can be tried. The other rows of a table are often junk."""
    live = frontier = initial > 0
    while frontier.any():
        reached = table.successors[(frontier[:, None] & allowed)[..., None] & ~table.ends]
        frontier = np.isin(np.arange(len(live)), reached)
        frontier, live = frontier & ~live, frontier | live
    return live[:, None] & allowed


def _check_against_steps(name: str, environment: Any, table: Table) -> Bool[np.ndarray, "S A"]:
    """Refuse a table that omits things that the environment does, and give its action mask."""

    def refuse(reason: str) -> NoReturn:
        raise NoTable(f"{name}'s table omits part of its dynamics: {reason}")

    def seen(state: Any, info: dict[str, Any]) -> int:
        if not isinstance(state, int | np.integer) or not 0 <= state < len(allowed):
            refuse(f"it gave the observation {state!r}")
        if "action_mask" in info:
            mask = np.asarray(info["action_mask"], bool)
            if known[state] and (mask != allowed[state]).any():
                refuse(f"state {state} has more than one action mask")
            allowed[state], known[state] = mask, True
        return int(state)

    def step(state: int, action: int) -> int:
        reached, reward, ended, cut, info = trial.step(action)
        if not isinstance(reached, int | np.integer) or not np.any(
            (table.successors[state, action] == reached)
            & (np.abs(table.rewards[state, action] - reward) <= 1e-6 * abs(reward))
            & (table.ends[state, action] == ended)
        ):
            refuse(f"action {action} in state {state} gave state {reached} and reward {reward}")
        return seen(*trial.reset()) if ended or cut else seen(reached, info)

    # Random actions almost never get far enough to meet this one.
    if getattr(environment.unwrapped, "fickle_passenger", False):
        refuse("a fickle passenger changes destination")
    # A copy, so that the user's environment keeps its state and its random stream.
    trial, generator = copy.deepcopy(environment), np.random.default_rng(0)
    core = trial.unwrapped
    core.render_mode = None
    allowed, known = np.ones(table.ends.shape[:2], bool), np.zeros(len(table.ends), bool)
    state = seen(*trial.reset(seed=0))
    if known.any() and callable(getattr(core, "action_mask", None)):
        for each in range(len(allowed)):
            seen(each, {"action_mask": core.action_mask(each)})
    for uniform in generator.random(CHECKED_STEPS):
        options = np.flatnonzero(allowed[state])
        state = step(state, int(options[int(uniform * len(options))]))
    live = _reachable(table, core.initial_state_distrib, allowed)
    if known.any() and (live.any(1) & ~known).any():
        refuse("it has an action mask, which random actions do not show for every state")
    # Nor do they meet a rare reward, so the environment is put in the states that give each.
    levels: Any = np.unique(table.rewards[live]) if hasattr(core, "s") else []
    for level in levels[: CHECKED_STEPS // STEPS_FOR_EACH_REWARD]:
        pairs = np.argwhere(live & (table.rewards == level).any(-1))
        for state, action in generator.choice(pairs, STEPS_FOR_EACH_REWARD).tolist():
            core.s = state
            step(state, action)
    return allowed | ~allowed.any(1, keepdims=True)


def _indicators(table: Table) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    levels = np.unique(table.rewards)
    return (
        table.rewards[..., None] == levels,
        levels,
        tuple(f"reward {level:g}" for level in levels),
    )


def by_position(features: Any) -> Any:
    return list(features.values()) if isinstance(features, dict) else features


def _linear(table: Table, features: Any, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, None]:
    """Each outcome's features, and the θ that gives its reward."""
    states, actions, _ = size = table.successors.shape
    origins, choices, _ = np.indices(size)
    if callable(features):
        count = 3 if sees_outcome(features) else 2
        triples = zip(
            *(part.ravel().tolist() for part in (origins, choices, table.successors)), strict=True
        )
        array = checks.finite(
            "the result of features", [by_position(features(*triple[:count])) for triple in triples]
        )
        vectors = np.reshape(np.asarray(array), (*size, -1))
    else:
        array = checks.finite("features", features)
        shapes: dict[str, tuple[int | None, ...]] = {
            "[S, d]": (states, None),
            "[S, A, d]": (states, actions, None),
            "[S, A, S, d]": (states, actions, states, None),
        }
        checks.shape("features", array, shapes)
        vectors = np.asarray(array)[(origins, choices, table.successors)[: array.ndim - 1]]
    vectors, tolerance = vectors.astype(float), 1e-5 * np.abs(table.rewards).max()
    # Features of (s, a) alone can still give the expected reward of a random outcome.
    means = np.einsum("saw,sawd->sad", table.probabilities, vectors)
    expected = np.sum(table.probabilities * table.rewards, -1)
    for inputs, rewards in ((vectors[live], table.rewards[live]), (means[live], expected[live])):
        theta = np.linalg.lstsq(inputs.reshape(rewards.size, -1), rewards.ravel())[0]
        miss = np.abs(inputs @ theta - rewards).max()
        if miss <= tolerance:
            return vectors, theta, None
    raise ValueError(
        f"the reward is not linear in features: the best θ misses it by up to {miss:.3g}. "
        "Add a feature that carries the rest"
    )
