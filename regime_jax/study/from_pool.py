"""A study on recorded trajectories. With no environment, it ends in a ranking of them."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from regime_jax._core.centring import centred
from regime_jax._core.padding import padded
from regime_jax.interfaces import Queries
from regime_jax.io.tables import csv_text
from regime_jax.pipeline.learner import Learner
from regime_jax.pipeline.state import State
from regime_jax.study.episodes import Episode, check_page_size
from regime_jax.study.recorded import Recordings, read_pool
from regime_jax.study.source import Source
from regime_jax.study.store import Pair, Study, read_arrays, write_arrays, write_text
from regime_jax.worlds.recorded import Recorded

POOL = "rounds/pool.npz"
RANKING = "ranking.csv"


@dataclasses.dataclass
class PoolSource(Source):
    settings: dict[str, Any]
    recordings: Recordings
    asked: Int[np.ndarray, "n 2"] | None = None

    @classmethod
    def start(cls, path: str | os.PathLike[str], columns: Sequence[str]) -> tuple[list[str], Self]:
        names, recordings = read_pool(path, columns)
        return names, cls({"kind": "pool", "pool": os.path.abspath(path)}, recordings)

    @classmethod
    def restore(cls, study: Study) -> Self:
        recordings = Recordings(**read_arrays(study.folder / POOL))
        return cls(study.source, recordings, study.column("pool_index").reshape(-1, 2))

    @functools.cached_property
    def world(self) -> Recorded:
        # Centred in double precision: a large common offset would swamp float32 differences.
        features = jnp.asarray(centred(self.recordings.totals()), float)
        asked = np.zeros((0, 2), int) if self.asked is None else self.asked
        return Recorded(features, padded(asked, -1, np.int32))

    def store(self, folder: Path) -> None:
        write_arrays(folder / POOL, vars(self.recordings))

    def ask(
        self, key: PRNGKeyArray, learner: Learner, state: State, count: int
    ) -> tuple[State, Queries]:
        # Every recording is at hand, and none needs storing with the state.
        return learner.ask(
            key, state.keeping(self.world.episodes(jnp.arange(self.world.actions))), count
        )

    def shown(self, queries: Queries) -> list[Pair]:
        picks = np.c_[queries.first.actions, queries.second.actions]
        chosen = np.unique(picks)
        self._check_media(chosen)
        episodes = {index: self.recordings.episode(index) for index in chosen}
        return [(episodes[first], episodes[second]) for first, second in picks]

    def best(self, key: PRNGKeyArray, folder: Path, theta: Float[np.ndarray, "d"]) -> Episode:
        index = int(np.argmax(self.recordings.totals() @ theta))
        self._check_media(np.array([index]))
        return self.recordings.episode(index)

    def _check_media(self, chosen: Int[np.ndarray, "n"]) -> None:
        """The files were there when the study was made, and may have gone since."""
        paths, names = (x[chosen].tolist() for x in (self.recordings.media, self.recordings.names))
        owners = {path: name for path, name in zip(paths, names, strict=True) if path}
        sizes = {path: os.path.getsize(path) if os.path.isfile(path) else 0 for path in owners}
        if gone := [f"{path} (of {owners[path]!r})" for path, size in sizes.items() if not size]:
            more = f" and {len(gone) - 5:,} more" if len(gone) > 5 else ""
            raise ValueError(
                f"the pool's pictures or clips are missing or empty: {', '.join(gone[:5])}{more}. "
                "Put them back, and try again"
            )
        check_page_size(4 / 3 * sum(sizes.values()))

    def rank(self, folder: Path, theta: Float[np.ndarray, "d"]) -> float:
        """Write the ranking, and give the best one's gain over a random one."""
        scores = self.recordings.totals() @ theta
        order = np.argsort(-scores, kind="stable")
        rows = zip(self.recordings.names[order].tolist(), scores[order].tolist(), strict=True)
        write_text(folder / RANKING, csv_text([("id", "score"), *rows]))
        return float(scores.max() - scores.mean())
