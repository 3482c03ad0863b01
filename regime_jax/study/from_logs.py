"""A study on logged episodes. It keeps a copy of them, without their rewards."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float

from regime_jax.interfaces import Trajectory
from regime_jax.io.storage import load, save
from regime_jax.study.episodes import Episode
from regime_jax.study.from_python import PythonSource
from regime_jax.study.store import Study
from regime_jax.worlds.logs import Logs

LOGS = "rounds/logs.npz"


@dataclasses.dataclass
class LogSource(PythonSource):
    """Its episodes are shown as those of an environment that draws no frames."""

    logs: Logs = None  # type: ignore[assignment]

    @classmethod
    def begin(cls, logs: Logs, code: Any, frames: bool) -> tuple[list[str], Self]:
        source = cls({"kind": "logs", "frames": frames}, code, logs)
        return source.described(named=bool(logs.names)), source

    @classmethod
    def restore(cls, study: Study, code: Any) -> Self:
        return cls(study.source, code, jax.device_get(load(study.folder / LOGS)))

    @functools.cached_property
    def world(self) -> Any:
        return self.logs

    @functools.cached_property
    def film(self) -> None:
        return None

    def store(self, folder: Path) -> None:
        save(folder / LOGS, self.logs)

    def _episode(self, trajectory: Trajectory, bounds: Float[np.ndarray, "2 n"] | None) -> Episode:
        number = int(trajectory.seed)  # type: ignore[arg-type]
        episode = super()._episode(trajectory, bounds)
        steps = episode.steps | {"log_index": np.array([number])}
        return dataclasses.replace(
            episode, title=f"{episode.title}, logged as {number}", steps=steps
        )

    def _actions(self, trajectory: Trajectory) -> Float[np.ndarray, "H m"]:
        return self.logs.entries[trajectory.seed]
