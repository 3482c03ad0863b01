"""Starting a study, and adding a round to it."""

import dataclasses
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from regime_jax._core import checks
from regime_jax.envs.loading import names_logs, task_maker
from regime_jax.feedback.actions import check_linear
from regime_jax.interfaces import Method
from regime_jax.mdp.finite import finite_form
from regime_jax.pipeline.state import State
from regime_jax.pipeline.task import Task
from regime_jax.study.code import Code
from regime_jax.study.episodes import checked_names
from regime_jax.study.from_logs import LogSource
from regime_jax.study.from_pool import RANKING, PoolSource
from regime_jax.study.from_python import PythonSource
from regime_jax.study.from_task import TaskSource, load_task
from regime_jax.study.handout import publish, rounds_lock
from regime_jax.study.history import SHEET
from regime_jax.study.labels import Status, status
from regime_jax.study.learning import Learning
from regime_jax.study.ledger import JOURNAL, LEDGER
from regime_jax.study.page import PAGE
from regime_jax.study.source import POLICY, Source
from regime_jax.study.store import (
    GENERIC_PAIRS,
    MANIFEST,
    MOST_IN_ROUND,
    PAIRS,
    Folder,
    Pair,
    Study,
    open_study,
    write_round,
)
from regime_jax.worlds.logs import Logs
from regime_jax.worlds.making import is_id
from regime_jax.worlds.python import PythonWorld

MOST_PAIRS = 100_000
MOST_EPISODES = 100_000


def new(
    folder: Folder,
    *,
    env: Any = None,
    features: str | Callable[..., Any] | None = None,
    pool: str | os.PathLike[str] | None = None,
    columns: Sequence[str] = (),
    pairs: int | None = None,
    seed: int = 0,
    horizon: int | None = None,
    episodes: int | None = None,
    frames: bool = True,
    method: str | Callable[..., Any] | Method | None = None,
    planner: Any = None,
    reward: Any = None,
) -> Status:
    """Explore, choose the first pairs, and write queries.csv and label.html in `folder`.

    Args:
        env: a built-in task, an .npz, a Gymnasium id, or your own environment: its class, a
            function that makes it, an instance, or one of those as "module:attribute". Or logs:
            an .npz of them, "minari:ID", or a task from `envs.from_logs`.
        features: `(observation, action)` or `(observation, action, next_observation)` to a dict
            of numbers by name, or a list. By default the environment's method `features`, or else
            generic ones.
        pool: instead of `env`, a CSV file or workbook of recorded trajectories.
        columns: the pool's features. By default its columns of values, apart from identifiers.
        pairs: in the first round. By default 50, or 8 with generic features.
        horizon: the most steps in an episode. By default the environment's own limit.
        episodes: for exploring. By default as in `Config`.
        frames: show what your environment renders, if it can render "rgb_array".
        method: how pairs are chosen, as in `Config`. By default "adaptive".
        planner: as in `Config`, or as "module:attribute". So is `reward`.
    """
    folder, seed = Path(folder), checks.count("seed", seed, least=0)
    pairs = None if pairs is None else checks.count("pairs", pairs, most=MOST_IN_ROUND)
    horizon = None if horizon is None else checks.count("horizon", horizon)
    episodes = None if episodes is None else checks.count("episodes", episodes, most=MOST_EPISODES)
    _refuse_to_overwrite(folder)
    env = os.fspath(env) if isinstance(env, os.PathLike) else env
    logs = _logs(env, features, horizon)
    pieces = {"method": method, "planner": planner, "reward": reward}
    # Logs are kept with their features, so their code is not needed again.
    own = {"env": env, "features": features}
    code = Code.of(
        **{role: x for role, x in own.items() if logs is None or isinstance(x, str)}, **pieces
    )
    source: Source
    if pool is not None and not (env or features or horizon or episodes or planner or reward):
        names, source = PoolSource.start(pool, columns)
    elif env is None or pool is not None or columns:
        raise ValueError(
            "give either --env (with --features, --horizon, --episodes, --planner and --reward "
            "if needed), or --pool (with --columns if needed)"
        )
    elif logs is not None:
        names, source = LogSource.begin(logs, code, frames)
    elif features or not (is_id(env) or (isinstance(env, str) and os.path.isfile(env))):
        names, source = PythonSource.start(code, horizon, frames)
    elif (task := load_task(env, seed, horizon)).mdp.traced and task.mdp.spaces is None:
        names, source = TaskSource.start(env, task, frames)
    else:
        # Labellers are shown the environment's own numbers, where a table's do not start at 0.
        built = task.mdp if isinstance(task.mdp, PythonWorld) else None
        names, source = PythonSource.start(code, horizon, frames, built)
    source.settings |= {"code": code.entries, "episodes": episodes}
    study = Study(
        folder, uuid.uuid4().hex, seed, names and checked_names(names), source.settings, []
    )
    learning = Learning(study, source, code)
    if not learning.learner.config.feedback.rewarded:
        check_linear(learning.key, finite_form(source.world))
    state = learning.learner.init(learning.key)
    generic = [f"generic_{index}" for index in range(state.dynamics.model.dimension)]
    learning.study = dataclasses.replace(study, feature_names=study.feature_names or generic)
    state, chosen = _choose(learning, state, pairs)
    (folder / "rounds").mkdir(parents=True, exist_ok=True)
    with rounds_lock(folder):
        _refuse_to_overwrite(folder)
        code.store(folder)
        source.store(folder)
        publish(_stored(learning, state, chosen))
    return status(folder)


def _logs(env: Any, features: Any, horizon: int | None) -> Logs | None:
    """The logged episodes that `env` is or names, if it does."""
    if isinstance(env, Task):
        if not isinstance(env.mdp, Logs) or features or horizon:
            raise ValueError("a Task as env must be one of logs, with its features and horizon set")
        return env.mdp
    if isinstance(env, str) and names_logs(env):
        return task_maker(env)(env, features=features, horizon=horizon).mdp  # type: ignore[return-value]
    return None


def new_or_same(folder: Folder, pairs: int | None, settings: dict[str, Any]) -> None:
    """Start a study with these settings of `new`, or check that the one in `folder` has them."""
    if not (Path(folder) / MANIFEST).exists():
        new(folder, pairs=pairs, **settings)
        return
    study = open_study(folder)
    stored = study.source | study.source.get("code", {})
    stored |= {"seed": study.seed, "columns": study.feature_names}
    stored["method"] = stored.get("method") or "adaptive"
    for name, value in settings.items():
        if stored.get(name) != (os.path.abspath(value) if name == "pool" else value):
            raise ValueError(
                f"{folder} has a study that was started with another --{name} "
                f"({stored.get(name) or 'none'}). Choose another folder, or leave the option out"
            )


def next_round(folder: Folder, *, pairs: int | None = None, episodes: int | None = None) -> Status:
    """Add pairs, chosen in the light of the imported answers and of the pairs still pending.

    With `episodes`, it first explores for that many more.
    """
    add_round(folder, pairs, episodes, publish)
    return status(folder)


def add_round(
    folder: Folder, pairs: int | None, episodes: int | None, finish: Callable[[Study], None]
) -> None:
    """Choose and store a round. `finish` commits it, with or without the labellers' files."""
    pairs = None if pairs is None else checks.count("pairs", pairs, most=MOST_IN_ROUND)
    with rounds_lock(open_study(folder).folder):
        learning = Learning.of(open_study(folder))
        total = sum(learning.study.rounds) + (pairs or PAIRS)
        checks.count("the study's number of pairs", total, most=MOST_PAIRS)
        learning.check_limits()
        state = learning.restore()
        if episodes is not None:
            checks.count("episodes", episodes, most=MOST_EPISODES)
            if state.dynamics.planner is None:
                # Format 1 kept only the model, which cannot take in more episodes.
                fresh = learning.learner.init(learning.key).dynamics
                state = dataclasses.replace(state, dynamics=fresh)
            state = learning.learner.explore(jax.random.fold_in(learning.key, 4), state, episodes)
        finish(_stored(learning, *_choose(learning, state, pairs)))


def _choose(learning: Learning, state: State, count: int | None) -> tuple[State, list[Pair]]:
    source, key = learning.source, learning.key
    count = count or (GENERIC_PAIRS if "summary" in source.settings else PAIRS)
    state, queries = source.ask(jax.random.fold_in(key, 1), learning.learner, state, count)
    pairs = source.shown(queries)
    # People favour a side, and the design may put its favourite first.
    for_sides = jax.random.fold_in(jax.random.fold_in(key, 5), state.rounds)
    swaps = jax.random.bernoulli(for_sides, shape=(count,)).tolist()
    return state, [(b, a) if swap else (a, b) for (a, b), swap in zip(pairs, swaps, strict=True)]


def _stored(learning: Learning, state: State, pairs: list[Pair]) -> Study:
    grown = write_round(learning.study, pairs)
    learning.store(state)
    return grown


def _refuse_to_overwrite(folder: Path) -> None:
    if folder.is_file():
        raise ValueError(f"{folder} is a file, and a study needs a folder")
    for name in (MANIFEST, LEDGER, JOURNAL, SHEET, PAGE, POLICY, RANKING):
        if (folder / name).exists():
            raise ValueError(
                f"{folder} already has {name}. Choose another folder, or add to a study with `next`"
            )
