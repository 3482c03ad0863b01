"""A study on recorded trajectories. With no environment, it ends in a ranking of them."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from regime_jax.design.pool import pick_pairs
from regime_jax.io.tables import csv_text
from regime_jax.reward import Posterior
from regime_jax.study.episodes import check_page_size
from regime_jax.study.recorded import Recorded, read_pool
from regime_jax.study.store import Pair, Study, read_arrays, write_arrays, write_text

POOL = "rounds/pool.npz"
RANKING = "ranking.csv"


@dataclasses.dataclass
class PoolSource:
    settings: dict[str, Any]
    recorded: Recorded
    asked: Int[np.ndarray, "n 2"] | None = None

    @classmethod
    def start(cls, path: str | os.PathLike[str], columns: Sequence[str]) -> tuple[list[str], Self]:
        names, recorded = read_pool(path, columns)
        return names, cls({"kind": "pool"}, recorded)

    @classmethod
    def restore(cls, study: Study) -> Self:
        recorded = Recorded(**read_arrays(study.folder / POOL))
        return cls(study.source, recorded, study.column("pool_index").reshape(-1, 2))

    def store(self, folder: Path) -> None:
        write_arrays(folder / POOL, vars(self.recorded))

    @property
    def options(self) -> Float[np.ndarray, "M d"]:
        # Centred in double precision: a large common offset would swamp float32 differences.
        totals = self.recorded.totals()
        return totals - np.median(totals, axis=0)

    def scale(self) -> Float[np.ndarray, "d"]:
        spread = self.options.std(0)
        return np.where(spread > 0, spread, 1)

    def choose(self, key: PRNGKeyArray, belief: Posterior, count: int) -> list[Pair]:
        picks = np.asarray(
            pick_pairs(key, self.options, pairs=count, posterior=belief, asked=self.asked)
        )
        chosen = np.unique(picks)
        files = set(filter(None, self.recorded.media[chosen].tolist()))
        check_page_size(4 / 3 * sum(map(os.path.getsize, files)))
        episodes = {index: self.recorded.episode(index) for index in chosen}
        return [(episodes[first], episodes[second]) for first, second in picks]

    def conclude(self, folder: Path, theta: Float[np.ndarray, "d"]) -> tuple[Path, float]:
        scores = self.recorded.totals() @ theta
        order = np.argsort(-scores, kind="stable")
        rows = zip(self.recorded.names[order].tolist(), scores[order].tolist(), strict=True)
        write_text(folder / RANKING, csv_text([("id", "score"), *rows]))
        return folder / RANKING, float(scores.max() - scores.mean())
