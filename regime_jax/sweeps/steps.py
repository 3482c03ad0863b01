"""The work for one seed as trees of steps, in which cells share all that they have in common.

A tree draws a task, explores it, gathers labels in several ways, and finishes each cell. Every
step is given only the settings that it reads, so steps that differ in no size share their code.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from regime_jax.pipeline.config import ACTION_METHOD, Config
from regime_jax.pipeline.learner import Belief, Evidence
from regime_jax.pipeline.run import explore_stage, finish_stage, label_stage, prepare
from regime_jax.pipeline.task import Task
from regime_jax.sweeps.cells import Cell, Recipe, draw_task, seed_keys

# A larger tree is cut, so that a wide grid with few seeds still has work for every core.
TREE_CELLS = 64

UNREAD_BY_EXPLORING = (
    *("method", "labels", "rounds", "pool", "per_step", "policy_class", "design_ridge", "ridge"),
    *("radius", "temperature", "planning_bonus", "policy_radius", "teacher", "options"),
)
UNREAD_BY_LABELLING = ("ridge", "temperature")


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """`stage(seed, settings, *the outputs of the steps above it)`, which `cells` depend on."""

    stage: Callable[..., Any]
    settings: Any
    cells: list[int]
    below: list["Step"]


def plant(cells: Iterable[Cell]) -> list[Step]:
    trees = []
    for explored in _grouped(cells, lambda cell: (cell.task, _key(_for_exploring(cell.config)))):
        ordered = [cell for group in _grouped(explored, _labelling_key) for cell in group]
        for start in range(0, len(ordered), TREE_CELLS):
            trees.append(_tree(ordered[start : start + TREE_CELLS]))
    return trees


def _tree(cells: list[Cell]) -> Step:
    def step(stage: Callable[..., Any], settings: Any, served: list[Cell], below: list) -> Step:
        return Step(stage, settings, [cell.index for cell in served], below)

    labelling = []
    for group in _grouped(cells, _labelling_key):
        most = max((cell.config for cell in group), key=lambda config: config.labels)
        finishing = [step(finish, _for_finishing(cell.config), [cell], []) for cell in group]
        labelling.append(step(label, _for_labelling(most), group, finishing))
    exploring = step(explore, _for_exploring(cells[0].config), cells, labelling)
    return step(draw, cells[0].task, cells, [exploring])


def draw(seed: Array, task: Recipe | Task) -> Task:
    return prepare(draw_task(seed, task), Config())[0]


def explore(seed: Array, config: Config, task: Task) -> Belief:
    return explore_stage(seed_keys(seed)[1], task.mdp, config)


def label(seed: Array, config: Config, task: Task, belief: Belief) -> Evidence:
    return label_stage(seed_keys(seed)[1], task, belief, prepare(task, config)[1])


def finish(
    seed: Array, settings: tuple[Config, Array], task: Task, _: Belief, evidence: Evidence
) -> collections.OrderedDict[str, Array]:
    """A row: every single number in the result."""
    config, uncounted = settings
    if config.nested:
        evidence = evidence.prefix(config.labels)
    result = finish_stage(seed_keys(seed)[1], task, evidence, prepare(task, config)[1])
    row = collections.OrderedDict(
        (name, value) for name, value in vars(result).items() if getattr(value, "ndim", 1) == 0
    )
    row["episodes_used"] += uncounted
    row["failed"] = ~jnp.isfinite(result.gap)
    return row


def _for_exploring(config: Config) -> Config:
    return (
        Config(known_dynamics=True)
        if config.known_dynamics
        else _reset(config, UNREAD_BY_EXPLORING)
    )


def _for_labelling(config: Config) -> Config:
    return _after_exploring(_reset(config, UNREAD_BY_LABELLING))


def _for_finishing(config: Config) -> tuple[Config, np.ndarray]:
    later = _reset(_after_exploring(config), ("teacher", "options"))
    if config.rule != "paper" and config.method != ACTION_METHOD and config.nested:
        # Once their labels are in, these methods differ in nothing.
        later = _reset(later, ("method", "rounds", "pool"))
    uncounted = 0 if config.known_dynamics else config.episodes - later.episodes
    return later, np.asarray(uncounted, np.int32)


def _after_exploring(config: Config) -> Config:
    # Only the theorems' constants depend on how long the exploration was.
    return config if config.rule == "paper" else config.replace(episodes=1)


def _reset(config: Config, names: Iterable[str]) -> Config:
    blank = Config()
    return config.replace(**{name: getattr(blank, name) for name in names})


def _labelling_key(cell: Cell) -> Hashable:
    config = _for_labelling(cell.config)
    return _key(config.replace(labels=1) if config.nested else config)


def _key(config: Config) -> Hashable:
    leaves, structure = jax.tree.flatten(config)
    return structure, tuple(map(float, leaves))


def _grouped(cells: Iterable[Cell], key: Callable[[Cell], Hashable]) -> Iterable[list[Cell]]:
    groups = collections.defaultdict(list)
    for cell in cells:
        groups[key(cell)].append(cell)
    return groups.values()
