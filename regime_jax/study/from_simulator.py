"""A study on the user's own Gymnasium environment."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from regime_jax._core.tracing import take
from regime_jax.exploration.counts import Counts
from regime_jax.interfaces import OptimalFor
from regime_jax.io.storage import load, save
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import Policy
from regime_jax.planning.exact import optimal_policy
from regime_jax.reward import Posterior
from regime_jax.study.episodes import check_page_size
from regime_jax.study.exploring import counted, counted_model, explore_numbered, explore_smooth
from regime_jax.study.simulator import Actor, Played, Simulator
from regime_jax.study.source import MODEL, candidates, feature_scale, save_policy
from regime_jax.study.store import Pair, Study
from regime_jax.study.views import Numbered, View, actor, choose_view

EPISODES = 300
PROBES = 20
MOST_STEPS = 2_000
# The horizon of an environment that neither states a time limit nor shows one.
USUAL_STEPS = 100
# The size of the page is foreseen from this many filmed episodes.
TRIAL_FILMS = 20


@dataclasses.dataclass
class SimulatorSource:
    settings: dict[str, Any]
    view: View
    learned: Counts | MDP

    @classmethod
    def start(
        cls,
        key: PRNGKeyArray,
        env: str,
        features: str | None,
        *,
        horizon: int | None,
        episodes: int | None,
        frames: bool,
    ) -> tuple[list[str], Self]:
        code: dict[str, Any] = {"env": env, "features": features, "folder": str(Path.cwd())}
        simulator = Simulator(**code, names=[])
        random = np.random.default_rng(np.asarray(jax.random.key_data(key)))

        def play(actor: Actor, steps: int) -> Played:
            return simulator.play(actor, int(random.integers(2**31)), steps)

        spec = simulator.env.spec
        horizon = horizon or (spec.max_episode_steps if spec else None)
        if horizon and horizon > MOST_STEPS:
            raise ValueError(
                f"{horizon:,} steps is above the limit of {MOST_STEPS:,}: set --horizon"
            )
        uniform = np.ones(simulator.actions)
        probes = [play(lambda *_: uniform, horizon or MOST_STEPS) for _ in range(PROBES)]
        horizon = horizon or _time_limit(probes)
        view = choose_view(simulator, probes, random)
        run, episodes = functools.partial(play, steps=horizon), episodes or EPISODES
        learned = (
            explore_numbered(simulator, view, run, horizon=horizon, episodes=episodes)
            if isinstance(view, Numbered)
            else explore_smooth(simulator, view, run, probes, horizon=horizon, episodes=episodes)
        )
        code["names"] = simulator.names
        settings = {"kind": "simulator", "code": code, "horizon": horizon, "frames": frames}
        return simulator.names, cls(settings, view, learned)

    @classmethod
    def restore(cls, study: Study) -> Self:
        stored = load(study.folder / MODEL)
        # As JAX arrays, the view would make every step of an episode wait for a device.
        return cls(study.source, jax.device_get(stored["view"]), stored["learned"])

    def store(self, folder: Path) -> None:
        save(folder / MODEL, {"view": self.view, "learned": self.learned})

    @functools.cached_property
    def simulator(self) -> Simulator:
        """Made on first use, since a fit needs none of the user's code."""
        return Simulator(**self.settings["code"])

    @property
    def options(self) -> MDP:
        return counted_model(self.learned) if isinstance(self.learned, Counts) else self.learned

    def scale(self) -> Float[Array, "d"]:
        return feature_scale(self.options)

    def best_action(self, policy: Policy) -> Callable[[Any, int], int]:
        act, first = actor(self.simulator, self.view, policy), self.simulator.first_action
        return lambda observation, step: first + int(np.argmax(act(step, observation)))

    def choose(self, key: PRNGKeyArray, belief: Posterior, count: int) -> list[Pair]:
        for_design, for_seeds = jax.random.split(key)
        model = self.options
        pool = candidates(for_design, model, belief, count)
        policies = jax.device_get(pool.policies)
        size = len(jax.tree.leaves(policies)[0])
        seeds = jax.random.randint(for_seeds, (size,), 0, 2**31 - 1).tolist()

        def play(index: int, film: bool) -> Played:
            policy = take(policies, index)
            plan = optimal_policy(model, policy.theta) if isinstance(policy, OptimalFor) else policy
            act = actor(self.simulator, self.view, plan)
            return self.simulator.play(act, seeds[index], model.horizon, film=film)

        played = [play(index, film=False) for index in range(size)]
        if isinstance(self.learned, Counts) and isinstance(self.view, Numbered):
            for episode in played:
                self.learned = counted(self.learned, self.simulator, self.view, episode)
        picks = np.asarray(pool.pick(jnp.asarray(np.array([x.features.sum(0) for x in played]))))
        chosen = np.unique(picks).tolist()
        if self.settings["frames"] and self.simulator.camera is not None:
            # Only what is chosen is drawn, by playing it again. The second run is the one that is
            # kept, so frames and features agree even if the environment ignores its seed.
            for done, index in enumerate(chosen, 1):
                played[index] = play(index, film=True)
                if done == 2 * TRIAL_FILMS:
                    _foresee_page([played[i] for i in chosen[:done]], len(chosen))
        episodes = {index: self.simulator.episode(played[index]) for index in chosen}
        return [(episodes[first], episodes[second]) for first, second in picks]

    def conclude(self, folder: Path, theta: Float[np.ndarray, "d"]) -> tuple[Path, float]:
        model = self.options
        return save_policy(folder, model, theta, optimal_policy(model, jnp.asarray(theta)))


def _time_limit(probes: list[Played]) -> int:
    """The limit that random episodes ran into, if they show one."""
    lengths = {len(played.actions) for played in probes}
    cut = any(played.truncated for played in probes)
    fixed = len(lengths) == 1 and max(lengths) < MOST_STEPS
    return max(lengths) if cut or fixed else USUAL_STEPS


def _foresee_page(filmed: list[Played], episodes: int) -> None:
    """A frame is stored once however often it recurs, so only new ones count."""
    early, late = (
        {frame for played in half for frame in played.frames}
        for half in (filmed[:TRIAL_FILMS], filmed[TRIAL_FILMS:])
    )
    check_page_size(sum(map(len, late - early)) * episodes / TRIAL_FILMS)
