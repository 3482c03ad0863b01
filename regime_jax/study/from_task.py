"""A study on a built-in task, an .npz or a Gymnasium table. Its true reward is never kept."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from regime_jax import envs
from regime_jax._core import checks
from regime_jax._core.tracing import take
from regime_jax.envs.gym import USE_A_SIMULATOR
from regime_jax.exploration.explorer import explore
from regime_jax.feedback.pairs import run_policies, runnable_plan
from regime_jax.io.storage import load, save
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import Policy, probabilities_at
from regime_jax.mdp.rollouts import Trajectory
from regime_jax.mdp.simulator import Environment
from regime_jax.pipeline.task import Task
from regime_jax.reward import Posterior
from regime_jax.study.episodes import Episode, checked_names, length_title
from regime_jax.study.source import MODEL, candidates, feature_scale, save_policy
from regime_jax.study.store import Pair, Study

EPISODES = 2_000
MOST_NUMBERS = 2 * 10**8


@dataclasses.dataclass
class TaskSource:
    settings: dict[str, Any]
    environment: Environment
    model: MDP

    @classmethod
    def start(
        cls, key: PRNGKeyArray, name: str, *, seed: int, horizon: int | None, episodes: int | None
    ) -> tuple[list[str], Self]:
        task = _load(name, seed, horizon)
        numbered = [f"feature_{i}" for i in range(task.mdp.dimension)]
        names = checked_names(task.feature_names or numbered)
        settings = {
            "kind": "task",
            "env": name,
            "horizon": task.mdp.horizon,
            "actions": task.action_names,
            "grid": task.grid and task.grid.terrain.tolist(),
        }
        model = explore(key, task.mdp, episodes=episodes or EPISODES).model
        return names, cls(settings, task.mdp, model)

    @classmethod
    def restore(cls, study: Study) -> Self:
        stored, settings = load(study.folder / MODEL), study.source
        table = stored["table"] or _load(settings["env"], study.seed, settings["horizon"]).mdp
        return cls(settings, table, stored["model"])

    def store(self, folder: Path) -> None:
        # A built-in simulator is code, so it is made again from its name and the seed.
        table = self.environment if isinstance(self.environment, MDP) else None
        save(folder / MODEL, {"model": self.model, "table": table})

    @property
    def options(self) -> MDP:
        return self.model

    def scale(self) -> Float[Array, "d"]:
        return feature_scale(self.model)

    def choose(self, key: PRNGKeyArray, belief: Posterior, count: int) -> list[Pair]:
        if (size := 2 * count * self.model.horizon * self.model.dimension) > MOST_NUMBERS:
            raise ValueError(
                f"this round's trajectories would hold {size:,} numbers, above the limit of "
                f"{MOST_NUMBERS:,}. Ask for fewer pairs at a time"
            )
        for_design, for_rollouts = jax.random.split(key)
        pool = candidates(for_design, self.model, belief, count)
        trajectories = run_policies(for_rollouts, self.environment, self.model, pool.policies)
        picks = np.asarray(pool.pick(trajectories.totals()))
        on_host = jax.device_get(trajectories)
        episodes = {index: self._episode(take(on_host, index)) for index in np.unique(picks)}
        return [(episodes[first], episodes[second]) for first, second in picks]

    def _episode(self, trajectory: Trajectory) -> Episode:
        length = int(trajectory.active.sum())
        states, actions = trajectory.states[: length + 1], np.asarray(trajectory.actions[:length])
        features = np.asarray(trajectory.features[:length])
        return Episode(
            title=length_title(length),
            totals=features.sum(0, dtype=float),
            steps={"observations": states, "actions": actions, "features": features},
            moves=[names[i] for i in actions] if (names := self.settings["actions"]) else [],
            # The state after the last step earns nothing, so showing it would mislead.
            cells=states[:length].tolist() if self.settings["grid"] else [],
        )

    def conclude(self, folder: Path, theta: Float[np.ndarray, "d"]) -> tuple[Path, float]:
        policy = runnable_plan(self.environment, self.model, jax.numpy.asarray(theta))
        return save_policy(folder, self.model, theta, policy)

    def best_action(self, policy: Policy) -> Callable[[Any, int], int]:
        def act(state: Any, step: int) -> int:
            if isinstance(self.environment, MDP):
                state = checks.indices("the observation", state, self.environment.states)
            return int(probabilities_at(self.environment, policy, step, state).argmax())

        return act


def _load(name: str, seed: int, horizon: int | None) -> Task:
    if name.lower().endswith(".npz"):
        return envs.from_npz(name, horizon=horizon, needs_theta=False)
    try:
        return envs.load(name, jax.random.key(seed), horizon=horizon)
    except ValueError as error:
        advice = "Give it a feature function with --features module:attribute."
        raise ValueError(str(error).replace(USE_A_SIMULATOR, advice)) from None
