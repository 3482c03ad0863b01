"""A study on a Gymnasium environment that is stepped as Python. Its rewards are never read."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from regime_jax._core.progress import report
from regime_jax._core.tracing import concatenated, take
from regime_jax.interfaces import Queries, Trajectory
from regime_jax.io.storage import load
from regime_jax.mdp.policies import uniform_policy
from regime_jax.mdp.rollouts import rollout
from regime_jax.pipeline.learner import Learner
from regime_jax.pipeline.state import State
from regime_jax.plots.film import Film, traced_frames, traces
from regime_jax.study.code import Code
from regime_jax.study.episodes import Episode, check_page_size, exact_features, length_title
from regime_jax.study.source import POLICY, Source, as_urls, picture_url
from regime_jax.study.store import Pair
from regime_jax.worlds.features import Featurizer
from regime_jax.worlds.making import camera, maker, resolve
from regime_jax.worlds.python import PythonWorld
from regime_jax.worlds.spaces import Layout, entry_names, is_nested, rebuilt

# The size of the page is foreseen from this many filmed episodes.
TRIAL_FILMS = 20
# The episodes that show whether a seed brings an episode back, and a round's pool if it does not.
REPLAYS, FILMED_POOL = 4, 64
# Without named features, labellers are given the means of at most this many of the observations.
MAX_SUMMARISED = 12


@dataclasses.dataclass
class PythonSource(Source):
    settings: dict[str, Any]
    code: Code

    @classmethod
    def start(
        cls, code: Code, horizon: int | None, frames: bool, built: PythonWorld | None = None
    ) -> tuple[list[str], Self]:
        """`built` is the code's world, if that has been made already."""
        source = cls({"kind": "simulator", "horizon": horizon, "frames": frames}, code)
        if built is not None:
            source.world = dataclasses.replace(built, listener=None)
        world = source.world
        world.check_limits()
        code.entries["names"] = list(world.feature_names) if world.featurizer else []
        return source.described(named=world.featurizer is not None), source

    def described(self, named: bool) -> list[str]:
        """Add to the settings what labellers' files need of the world, and name its features."""
        world, spaces = self.world, self.world.spaces
        layouts = {"observations": spaces.observations, "actions": spaces.actions}
        nested = {name: layout for name, layout in layouts.items() if is_nested(layout)}
        self.settings |= {"horizon": world.horizon, "layouts": nested}
        if not named:
            entries = list(entry_names(spaces.observations))[:MAX_SUMMARISED]
            self.settings["summary"] = [f"mean {name}" for name in entries]
        return list(world.feature_names)

    @functools.cached_property
    def world(self) -> PythonWorld:
        featurizer = Featurizer(resolve(self.code["features"]), self.code.entries.get("names", ()))
        return PythonWorld.of(maker(self.code["env"]), featurizer, self.settings["horizon"])

    @functools.cached_property
    def film(self) -> Film | None:
        make = camera(self.world.make) if self.settings["frames"] else None
        return make and Film(self.world, make, picture_url)

    def store(self, folder: Path) -> None:
        """Its code is the study's, and is stored with that."""

    def ask(
        self, key: PRNGKeyArray, learner: Learner, state: State, count: int
    ) -> tuple[State, Queries]:
        """Only what is chosen is filmed, by replaying it, unless the environment ignores seeds."""
        if self.film is None or self._replays(self.film):
            return learner.ask(key, state, count)
        pool = 2 * count if state.dynamics.model.costly else max(FILMED_POOL, 2 * count)
        filming = Learner(self.film.world, learner.config.replace(pool=pool))
        kept = state.dynamics.kept if learner.asking.chooser.fixed_pool else None
        asked, queries = filming.ask(key, state.keeping(kept), count)
        return asked.keeping(state.dynamics.kept), queries

    def _replays(self, film: Film) -> bool:
        episodes = rollout(
            jax.random.key(0), self.world, uniform_policy(self.world), episodes=REPLAYS
        )
        return all(film.replays(take(episodes, index)) for index in range(REPLAYS))

    def shown(self, queries: Queries) -> list[Pair]:
        sides = jax.device_get(concatenated(queries.first, queries.second))
        entries = self.world.spaces.entries(sides.states)
        bounds = np.array([entries.min((0, 1)), entries.max((0, 1))])
        episodes, count = [], len(sides.actions)
        for index in range(count):
            report(self.world, "Drawing the questions", index, count, "episodes")
            episodes.append(self._episode(take(sides, index), bounds))
            if len(episodes) == 2 * TRIAL_FILMS:
                _foresee_page(episodes, count)
        return list(zip(episodes[: count // 2], episodes[count // 2 :], strict=True))

    def best(self, key: PRNGKeyArray, folder: Path, theta: Float[np.ndarray, "d"]) -> Episode:
        world = self.film.world if self.film else self.world
        trajectory = jax.device_get(rollout(key, world, load(folder / POLICY)))
        episode = self._episode(trajectory, None)
        if episode.media or not self.settings["frames"]:
            return episode
        return episode.filmed(as_urls(traced_frames(world, trajectory)))

    def _episode(self, trajectory: Trajectory, bounds: Float[np.ndarray, "2 n"] | None) -> Episode:
        """With no frames and no named features, its observations are drawn within any `bounds`."""
        spaces, length = self.world.spaces, int(trajectory.active.sum())
        entries = spaces.entries(trajectory.states[: length + 1])
        features = exact_features(trajectory)
        steps = {
            "observations": _stored(spaces.observations, entries),
            "actions": _stored(spaces.actions, self._actions(trajectory)[:length]),
            "features": features,
        }
        summary = entries.mean(0)[:MAX_SUMMARISED] if "summary" in self.settings else None
        episode = Episode(length_title(length), features.sum(0, float), steps, summary=summary)
        if frames := self.film and self.film.of(trajectory):
            return episode.filmed(frames)
        if summary is None or bounds is None or not self.settings["frames"]:
            return episode
        names = list(entry_names(spaces.observations))
        picture = traces(entries, names, bounds, self.world.horizon)
        return dataclasses.replace(episode, media=[picture_url(picture)])

    def _actions(self, trajectory: Trajectory) -> Float[np.ndarray, "H m"]:
        return self.world.spaces.action_entries(np.asarray(trajectory.actions))


def _stored(layout: Layout, entries: Float[np.ndarray, "T n"]) -> np.ndarray:
    """Values as the environment had them. Nested ones stay flat, for `trajectories` to rebuild."""
    return entries if is_nested(layout) else np.array([rebuilt(layout, row) for row in entries])


def _foresee_page(filmed: list[Episode], episodes: int) -> None:
    """A frame is stored once however often it recurs, so only new ones count."""
    early, late = (
        {frame for episode in half for frame in episode.media}
        for half in (filmed[:TRIAL_FILMS], filmed[TRIAL_FILMS:])
    )
    check_page_size(sum(map(len, late - early)) * episodes / TRIAL_FILMS)
