"""Starting a study, and adding a round to it."""

import dataclasses
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from regime_jax._core import checks
from regime_jax.reward import Posterior, posterior, prior
from regime_jax.study.from_pool import RANKING, PoolSource
from regime_jax.study.from_task import TaskSource
from regime_jax.study.handout import publish, rounds_lock
from regime_jax.study.labels import LEDGER, Comparisons, Status, comparisons, read_history, status
from regime_jax.study.page import PAGE
from regime_jax.study.sheet import SHEET
from regime_jax.study.source import POLICY, Source
from regime_jax.study.store import MANIFEST, Folder, Pair, Study, open_study, write_round
from regime_jax.study.weights import padded

MOST_IN_ROUND = 20_000
MOST_PAIRS = 100_000
MOST_EPISODES = 100_000

Code = str | Callable[..., Any]


def new(
    folder: Folder,
    *,
    env: Code | None = None,
    features: Code | None = None,
    pool: str | os.PathLike[str] | None = None,
    columns: Sequence[str] = (),
    pairs: int = 50,
    seed: int = 0,
    horizon: int | None = None,
    episodes: int | None = None,
    frames: bool = True,
) -> Status:
    """Explore, choose the first pairs, and write queries.csv and label.html in `folder`.

    Args:
        env: a built-in task, an .npz, a Gymnasium id, or your own environment: its class, a
            function that makes it, or either as "module:attribute".
        features: `(observation, action)` or `(observation, action, next_observation)` to a dict
            of numbers by name, or a list. By default the environment's method `features`.
        pool: instead of `env`, a CSV file of recorded trajectories.
        columns: the pool's features. By default every numeric column.
        horizon: the most steps in an episode. By default the environment's own limit.
        episodes: for exploring. By default 2,000, or 300 in your own environment.
        frames: show what your environment renders, if it can render "rgb_array".
    """
    folder, seed = Path(folder), checks.count("seed", seed, least=0)
    pairs = checks.count("pairs", pairs, most=MOST_IN_ROUND)
    horizon = None if horizon is None else checks.count("horizon", horizon)
    episodes = None if episodes is None else checks.count("episodes", episodes, most=MOST_EPISODES)
    _refuse_to_overwrite(folder)
    key = _key(seed, 0)
    source: Source
    if pool is not None and not (env or features or horizon or episodes):
        names, source = PoolSource.start(pool, columns)
    elif env is None or pool is not None or columns:
        raise ValueError(
            "give either --env (with --features, --horizon and --episodes if needed), "
            "or --pool (with --columns if needed)"
        )
    elif isinstance(env, str) and not features and (":" not in env or os.path.isfile(env)):
        names, source = TaskSource.start(key, env, seed=seed, horizon=horizon, episodes=episodes)
    else:
        # Gymnasium is optional, so what needs it is imported late.
        from regime_jax.study.from_simulator import SimulatorSource

        code = _reference("env", env), _reference("features", features) if features else None
        settings: dict[str, Any] = {"horizon": horizon, "episodes": episodes, "frames": frames}
        names, source = SimulatorSource.start(key, *code, **settings)
    study = Study(folder, uuid.uuid4().hex, seed, names, source.settings, rounds=[])
    chosen = _choose(study, source, prior((len(names),), source.scale()), pairs)
    folder.mkdir(parents=True, exist_ok=True)
    with rounds_lock(folder):
        _refuse_to_overwrite(folder)
        _add(study, source, chosen)
    return status(folder)


def next_round(folder: Folder, *, pairs: int = 50) -> Status:
    """Add pairs, chosen in the light of the imported answers and of the pairs still pending."""
    pairs = checks.count("pairs", pairs, most=MOST_IN_ROUND)
    with rounds_lock(open_study(folder).folder):
        study = open_study(folder)
        checks.count("the study's number of pairs", sum(study.rounds) + pairs, most=MOST_PAIRS)
        source = restore(study)
        known = _with_pending(study, belief(source, comparisons(folder)))
        chosen = _choose(study, source, known, pairs)
        _add(study, source, chosen)
    return status(folder)


def restore(study: Study) -> Source:
    if study.source["kind"] == "simulator":
        from regime_jax.study.from_simulator import SimulatorSource

        return SimulatorSource.restore(study)
    return (PoolSource if study.source["kind"] == "pool" else TaskSource).restore(study)


def belief(source: Source, known: Comparisons) -> Posterior:
    return posterior(
        padded(known.differences, 0), padded(known.labels, np.nan), scale=source.scale()
    )


def _with_pending(study: Study, known: Posterior) -> Posterior:
    """Narrow the belief by what pending pairs will tell, so that it is not asked for again."""
    standing = read_history(study).standing
    pending = study.differences()[[not standing[pair] for pair in study.ids()]]
    factor, margins = np.asarray(known.factor, float), pending @ np.asarray(known.theta)
    deviations = np.sqrt(1 - np.tanh(margins / 2) ** 2) / 2
    whitened = deviations[:, None] * pending @ factor
    root = np.linalg.cholesky(np.eye(len(factor)) + whitened.T @ whitened)
    return dataclasses.replace(known, factor=jnp.asarray(np.linalg.solve(root, factor.T).T))


def _choose(study: Study, source: Source, known: Posterior, count: int) -> list[Pair]:
    for_choice, for_sides = jax.random.split(_key(study.seed, len(study.rounds) + 1))
    pairs = source.choose(for_choice, known, count)
    # People favour a side, and the design may put its favourite first.
    swaps = jax.random.bernoulli(for_sides, shape=(count,)).tolist()
    return [(b, a) if swap else (a, b) for (a, b), swap in zip(pairs, swaps, strict=True)]


def _add(study: Study, source: Source, pairs: list[Pair]) -> None:
    grown = write_round(study, pairs)
    source.store(study.folder)
    publish(grown)


def _key(seed: int, stage: int) -> PRNGKeyArray:
    """The seed's own key draws the built-in task, so the study's keys start from another."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 2**31 - 1), stage)


def _reference(name: str, code: Code) -> str:
    """A study outlives its process, so it keeps the user's code as module:attribute."""
    if isinstance(code, str):
        return code
    text = f"{getattr(code, '__module__', '')}:{getattr(code, '__qualname__', '<instance>')}"
    if "<" in text:
        raise ValueError(f"{name} must be a module-level class or function, or 'module:attribute'")
    return text


def _refuse_to_overwrite(folder: Path) -> None:
    if folder.is_file():
        raise ValueError(f"{folder} is a file, and a study needs a folder")
    for name in (MANIFEST, LEDGER, SHEET, PAGE, POLICY, RANKING):
        if (folder / name).exists():
            raise ValueError(
                f"{folder} already has {name}. Choose another folder, or add to a study with `next`"
            )
