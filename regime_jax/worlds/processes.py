"""Sharing a batch of a Python environment's episodes between this process and others.

An episode depends only on its key and its policy, so the result is the same however it is shared.
"""

import dataclasses
import functools
import logging
import pickle
import time
from typing import TYPE_CHECKING, Any

import jax
import loky
import numpy as np
from jaxtyping import UInt

from regime_jax._core.tracing import concatenated, take
from regime_jax.interfaces import Trajectory
from regime_jax.mdp.controllers import Controller
from regime_jax.worlds.making import pickled, portable

if TYPE_CHECKING:
    from regime_jax.worlds.python import PythonWorld

# Other processes are started after this many seconds of stepping, which is what a start takes, and
# get a share of a batch if the last one took this long, which is ten times what sending it does.
START_SECONDS, BATCH_SECONDS = 1.0, 0.02
IDLE_SECONDS = 60
# Each process repeats an episode that ran here, to show that it agrees: whole the first time, and
# then for this many steps.
CHECKED_STEPS = 8
SETTINGS = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

# The keys and the policies of some episodes, and those episodes with each one's rewards and frames.
Job = tuple[UInt[np.ndarray, "K words"], Controller]
Played = tuple[Trajectory, list[Any]]


@dataclasses.dataclass
class Workers:
    """How long a world's episodes have taken, and whether other processes can run them.

    They cannot if the environment cannot be made there, or behaves otherwise: it may read what
    this process has changed, or ignore its seed.
    """

    seconds: float = 0.0
    latest: float = 0.0
    usable: bool = True
    agreed: bool = False

    def play(self, world: "PythonWorld", job: Job) -> Played:
        """Run a job's episodes, on every core if that pays."""
        count, start = len(job[0]), time.perf_counter()
        worthwhile = self.seconds > START_SECONDS and self.latest > BATCH_SECONDS
        copied = len(world.copies) > 1 and world.film is None
        shares = min(loky.cpu_count(), count) if self.usable and worthwhile and copied else 1
        jobs = [take(job, rows) for rows in np.array_split(np.arange(count), shares)]
        sent = self._sent(world, jobs[1:], take(job, slice(1)))
        parts = [world.steer(*jobs[0])]
        for other, future in zip(jobs[1:], sent, strict=True):
            parts.append(self._received(future, parts[0]) or world.steer(*other))
        self.latest = shares * (time.perf_counter() - start)
        self.seconds += self.latest
        return concatenated(*(x[0] for x in parts)), [row for x in parts for row in x[1]]

    def _sent(self, world: "PythonWorld", jobs: list[Job], check: Job) -> list[Any]:
        if not jobs:
            return []
        checked = CHECKED_STEPS if self.agreed else world.horizon
        settings = world.horizon, min(checked, world.horizon), jax.enable_x64.value
        local: Any = {"horizon": 0, "listener": None, "copies": [], "lock": None, "workers": None}
        try:
            code = pickled(
                dataclasses.replace(world, make=portable(world.make, world.copies[0]), **local)
            )
            pool = loky.get_reusable_executor(
                loky.cpu_count() - 1, timeout=IDLE_SECONDS, env=SETTINGS
            )
            return [pool.submit(_play_elsewhere, code, *settings, job, check) for job in jobs]
        # An object may refuse to be pickled with any error, and a daemon may have no children.
        except Exception as error:
            return [self._give_up(error)] * len(jobs)

    def _received(self, future: Any, own: Played) -> Played | None:
        if future is None:
            return None
        if error := future.exception():
            # If the fault is the environment's own, it is raised when the job runs here.
            return self._give_up(error)
        played, (episode, ((rewards, _),)) = future.result()
        steps = len(rewards)
        pairs = [
            (episode.states[0, :steps], own[0].states[0, :steps]),
            (episode.features[0, :steps], own[0].features[0, :steps]),
            (rewards, own[1][0][0][:steps]),
        ]
        if all(np.array_equal(*pair) for pair in pairs):
            self.agreed = True
            return played
        return self._give_up("the same seed and actions give another episode there")

    def _give_up(self, reason: object) -> Any:
        self.usable = False
        logging.getLogger("regime_jax").warning(
            "The environment cannot be stepped in other processes, so one core is used: %s", reason
        )


@functools.lru_cache(1)
def _world(code: bytes) -> "PythonWorld":
    return pickle.loads(code)


def _play_elsewhere(
    code: bytes, horizon: int, checked: int, double: bool, job: Job, check: Job
) -> tuple[Played, Played]:
    whole, brief = (
        dataclasses.replace(_world(code), horizon=steps) for steps in (horizon, checked)
    )
    with jax.enable_x64(double):
        return whole.steer(*job), brief.steer(*check)
