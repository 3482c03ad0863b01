"""A study's learner: made from its folder, told the answers that count, and stored again."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from regime_jax._core.padding import LEAST_ROOM, padded
from regime_jax.design.ranking import ranking
from regime_jax.exploration.search import PolicySearch
from regime_jax.io.storage import load, save
from regime_jax.pipeline.answers import Answers
from regime_jax.pipeline.config import Config
from regime_jax.pipeline.dynamics import Dynamics
from regime_jax.pipeline.learner import Learner
from regime_jax.pipeline.methods import METHODS
from regime_jax.pipeline.state import State
from regime_jax.reward import prior
from regime_jax.reward.embedding import inputs_of
from regime_jax.reward.neural import Sides
from regime_jax.study import migrations
from regime_jax.study.code import Code
from regime_jax.study.from_logs import LogSource
from regime_jax.study.from_pool import PoolSource
from regime_jax.study.from_python import PythonSource
from regime_jax.study.from_task import TaskSource
from regime_jax.study.history import LABELS
from regime_jax.study.ledger import read_history
from regime_jax.study.source import Source
from regime_jax.study.store import Study, read_arrays
from regime_jax.worlds.logs import lasting
from regime_jax.worlds.making import resolve

STATE = "rounds/state.npz"
# Policy search spreads its steps over this many questions, and later ones each earn as many.
SEARCH_LABELS = 64
OFFSETS = "features_offsets"


@dataclasses.dataclass
class Learning:
    """A study with its source and its code, none of which is imported until it is needed."""

    study: Study
    source: Source
    code: Code

    @staticmethod
    def of(study: Study) -> "Learning":
        code, kind = Code.stored(study.folder, study.source.get("code", {})), study.source["kind"]
        if kind == "simulator":
            return Learning(study, PythonSource(study.source, code), code)
        if kind == "logs":
            return Learning(study, LogSource.restore(study, code), code)
        return Learning(study, (PoolSource if kind == "pool" else TaskSource).restore(study), code)

    @property
    def key(self) -> PRNGKeyArray:
        """The key that `regime run` gives its run for the same seed."""
        return jax.random.split(jax.random.key(self.study.seed))[1]

    @functools.cached_property
    def learner(self) -> Learner:
        method = self.piece("method")
        settings: dict[str, Any] = {"episodes": self.study.source.get("episodes")}
        if isinstance(self.source, PoolSource):
            method, settings = method or ranking, {"known_dynamics": True}
        settings |= {"planner": self.piece("planner"), "reward": self.piece("reward") or "linear"}
        config = Config(method or "adaptive", LEAST_ROOM, **settings).settled(self.source.world)
        searched = isinstance(config.planner, PolicySearch)
        return Learner(
            self.source.world, config.replace(labels=SEARCH_LABELS) if searched else config
        )

    def piece(self, role: str) -> Any:
        """The study's method, planner or reward: a built-in one's name, the user's own, or None."""
        piece = self.code[role] if role in self.code.entries else None
        return resolve(piece) if isinstance(piece, str) and ":" in piece else piece

    @property
    def method_name(self) -> str | None:
        name = self.code.entries.get("method")
        return name if name in METHODS else None

    def check_limits(self) -> None:
        """Refuse a world that format 1 took and that cannot be explored now."""
        if self.study.source["kind"] == "simulator":
            self.source.world.check_limits()

    def restore(self, at_hand: bool = True) -> State:
        """The stored state, with the questions and answers that the folder has now.

        Unless the world is `at_hand`, none of the user's code is run.
        """
        study, path = self.study, self.study.folder / STATE
        if path.exists():
            state = load(path)
            model = state.dynamics.model or state.dynamics.planner.model()
            state = dataclasses.replace(
                state, dynamics=dataclasses.replace(state.dynamics, model=model)
            )
        else:
            dynamics = migrations.stored_dynamics(study, self.source.world if at_hand else None)
            state = self.learner.init(self.key) if dynamics is None else _unasked(dynamics)
        rounds = jnp.asarray(len(study.rounds), jnp.int32)
        # The report tries the policy itself, so it needs no check of the forecasts.
        answers = _answers(study)
        if state.network is not None:
            answers = dataclasses.replace(answers, sides=_sides(study, state, answers.room))
        return dataclasses.replace(state, answers=answers, rounds=rounds, forecast=None)

    def store(self, state: State) -> None:
        """Write the state, without what the folder holds already or a planner can make again."""
        if isinstance(self.source, PoolSource):
            return
        dynamics = state.dynamics
        if dynamics.planner is not None:
            dynamics = dataclasses.replace(dynamics, model=None)  # type: ignore[arg-type]
        save(self.study.folder / STATE, dataclasses.replace(state, dynamics=dynamics, answers=None))  # type: ignore[arg-type]


def _unasked(dynamics: Dynamics) -> State:
    shape = (dynamics.model.dimension,)
    known, none = prior(shape, dynamics.model.feature_scale()), jnp.zeros((), jnp.int32)
    return State(dynamics, Answers.empty(0, shape), known, None, none)


def _sides(study: Study, state: State, room: int) -> Sides:
    """What a network sees of the stored questions. Training gives their differences."""
    model, network = state.dynamics.model, state.network
    assert network is not None
    offsets = (
        read_arrays(study.file(number, ".npz"), OFFSETS)[OFFSETS] for number in study.numbers()
    )
    lengths = np.concatenate(list(map(np.diff, offsets)))
    active = lasting(np.pad(lengths, (0, 2 * room - len(lengths))), model.horizon).reshape(
        room, 2, -1
    )
    inputs = np.zeros((*active.shape, len(network.centre)))
    inputs[active] = inputs_of(model, jnp.asarray(study.column("features")))
    return Sides(
        jnp.asarray(inputs, float), jnp.asarray(active), jnp.zeros((room, network.dimension))
    )


def _answers(study: Study) -> Answers:
    """Every question, told all of its labellers' answers. The files are the only record."""
    standing, ids = read_history(study.folder).standing, study.ids()
    differences = padded(study.differences(), 0)
    asked = dataclasses.replace(
        Answers.empty(len(differences), differences.shape[1:]),
        differences=differences,
        pending=jnp.asarray(np.arange(len(differences)) < len(ids)),
        asked=jnp.asarray(len(ids), jnp.int32),
    )
    told = [(row, LABELS[x.answer]) for row, id_ in enumerate(ids) for x in standing[id_].values()]
    if not told:
        return asked
    rows, labels = map(np.array, zip(*told, strict=True))
    # Padding repeats an answered question with no label, which changes nothing.
    places, given = padded(rows, rows[0], np.int32), padded(labels, np.nan)
    return asked.with_labels(places, differences[places], given)
