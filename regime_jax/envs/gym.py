"""Tasks from the transition tables of Gymnasium environments."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jaxtyping import ArrayLike, Float

from regime_jax._core import checks
from regime_jax.mdp.constructors import sparse_mdp
from regime_jax.pipeline.task import Task

USE_A_SIMULATOR = (
    "Describe it with regime_jax.simulator(reset, step, features), or run a study on it with "
    "`regime study new`, which needs no table."
)
# Steps on which the table is compared with what the environment really does.
CHECKED_STEPS = 4000
STEPS_FOR_EACH_REWARD = 50


class Table(NamedTuple):
    """Each pair's W outcomes. An outcome that ends the episode keeps its own next state here."""

    probabilities: Float[np.ndarray, "S A W"]
    successors: np.ndarray
    rewards: np.ndarray
    ends: np.ndarray


def from_gymnasium(
    env_or_id: Any,
    *,
    horizon: int | None = None,
    features: ArrayLike | Callable[[int, int, int], ArrayLike] | None = None,
) -> Task:
    """A task whose values equal the environment's expected returns.

    Its states are the environment's, and one more in which ended episodes rest.

    Args:
        env_or_id: an environment with a table `P` (FrozenLake, CliffWalking, Taxi), or its id.
        horizon: H; by default the environment's time limit.
        features: `[S,d]`, `[S,A,d]`, `[S,A,S,d]`, or a function `(state, action, next_state)`.
            The reward must be linear in them. By default, one indicator for each distinct reward.
    """
    environment = make(env_or_id) if isinstance(env_or_id, str) else env_or_id
    if not hasattr(environment, "unwrapped"):
        raise ValueError(f"env_or_id must be a Gymnasium environment or id, not {env_or_id!r}")
    core, spec = environment.unwrapped, environment.spec
    name = spec.id if spec else type(core).__name__
    if not hasattr(core, "P") or not hasattr(core, "initial_state_distrib"):
        raise ValueError(f"{name} has no transition table. {USE_A_SIMULATOR}")
    horizon = _time_limit(environment) if horizon is None else horizon
    if horizon is None:
        raise ValueError(f"{name} has no time limit, so a horizon is required")
    table = _read(core.P, core.observation_space.n, core.action_space.n)
    live = _reachable(table, core.initial_state_distrib)
    _check_against_steps(name, environment, table, live)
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
    )
    return Task(mdp, checks.floats("theta", theta), names)


def make(name: str) -> Any:
    """`gymnasium.make`, with its failures as plain messages."""
    try:
        import gymnasium
    except ImportError:
        raise ValueError(
            f"{name!r} is not built in, and Gymnasium is not installed: pip install gymnasium"
        ) from None
    try:
        return gymnasium.make(name)
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}") from None


def _read(listing: Any, states: int, actions: int) -> Table:
    rows = [
        [outcome for outcome in listing[state][action] if outcome[0] > 0]
        for state in range(states)
        for action in range(actions)
    ]
    width = max(map(len, rows))
    padded = [row + [(0, *row[0][1:])] * (width - len(row)) for row in rows]
    columns = np.array(padded, float).reshape(states, actions, width, 4)
    probabilities, successors, rewards, ends = (columns[..., index] for index in range(4))
    return Table(probabilities, successors.astype(int), rewards, ends.astype(bool))


def _time_limit(environment: Any) -> int | None:
    """The shortest limit among the wrappers. The spec gives only the outermost."""
    limits = []
    while environment is not environment.unwrapped:
        if limit := vars(environment).get("_max_episode_steps"):
            limits.append(limit)
        environment = environment.env
    return min(limits, default=None)


def _reachable(table: Table, initial: np.ndarray) -> np.ndarray:
    """The states in which an action can be taken. The other rows of a table are often junk."""
    live = frontier = initial > 0
    while frontier.any():
        frontier = np.isin(np.arange(len(live)), table.successors[frontier][~table.ends[frontier]])
        frontier, live = frontier & ~live, frontier | live
    return live


def _check_against_steps(name: str, environment: Any, table: Table, live: np.ndarray) -> None:
    """Refuse an environment that does things that its table omits, as wrappers can."""

    def refuse(reason: str) -> NoReturn:
        raise ValueError(f"{name}'s table omits part of its dynamics: {reason}. {USE_A_SIMULATOR}")

    def step(state: Any, action: int) -> Any:
        reached, reward, ended, cut, _ = trial.step(action)
        if not isinstance(state, int | np.integer) or not np.any(
            (table.successors[state, action] == reached)
            & (np.abs(table.rewards[state, action] - reward) <= 1e-6 * abs(reward))
            & (table.ends[state, action] == ended)
        ):
            refuse(f"action {action} in state {state} gave state {reached} and reward {reward}")
        return trial.reset()[0] if ended or cut else reached

    # Random actions almost never get far enough to meet this one.
    if getattr(environment.unwrapped, "fickle_passenger", False):
        refuse("a fickle passenger changes destination")
    # A copy, so that the user's environment keeps its state and its random stream.
    trial, generator = copy.deepcopy(environment), np.random.default_rng(0)
    trial.unwrapped.render_mode = None
    state, _ = trial.reset(seed=0)
    for action in generator.integers(table.ends.shape[1], size=CHECKED_STEPS).tolist():
        state = step(state, action)
    if not hasattr(trial.unwrapped, "s"):
        return
    # Nor do they meet a rare reward, so the environment is put in the states that give each.
    for level in np.unique(table.rewards[live])[: CHECKED_STEPS // STEPS_FOR_EACH_REWARD]:
        pairs = np.argwhere(live[:, None] & (table.rewards == level).any(-1))
        for state, action in generator.choice(pairs, STEPS_FOR_EACH_REWARD).tolist():
            trial.unwrapped.s = state
            step(state, action)


def _indicators(table: Table) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    levels = np.unique(table.rewards)
    return (
        table.rewards[..., None] == levels,
        levels,
        tuple(f"reward {level:g}" for level in levels),
    )


def _linear(table: Table, features: Any, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, None]:
    """Each outcome's features, and the θ that gives its reward."""
    states, actions, _ = size = table.successors.shape
    origins, choices, _ = np.indices(size)
    if callable(features):
        triples = zip(
            *(part.ravel().tolist() for part in (origins, choices, table.successors)), strict=True
        )
        array = checks.finite("the result of features", [features(*triple) for triple in triples])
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
