"""A Gymnasium environment, stepped as ordinary Python."""

import contextlib
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray, Shaped, UInt

from regime_jax._core import checks
from regime_jax._core.tracing import in_chunks, kernel, merged, take, transposed
from regime_jax.interfaces import Policy, Trajectory
from regime_jax.mdp.controllers import Controller
from regime_jax.mdp.policies import uniform_policy
from regime_jax.mdp.rollouts import Roller, repeat_policy, single_roller
from regime_jax.mdp.sampling import draw
from regime_jax.worlds.features import Featurizer, Indicators
from regime_jax.worlds.making import layers
from regime_jax.worlds.player import Player
from regime_jax.worlds.processes import Job, Played, Workers
from regime_jax.worlds.spaces import LEVELS, MAX_SEARCHED, MAX_STEERED, Described, Spaces, named

MAX_STEPS = 2_000
# The horizon of an environment that neither states a time limit nor shows one in random episodes.
USUAL_STEPS = 100
PROBES = 20
# This many copies step side by side, so that one call of the policy serves them all.
COPIES = 32

# Is told of each finished episode, with its rewards and, if it was filmed, its frames.
Listener = Callable[[Trajectory, list[Any], list[Any]], None]


@dataclasses.dataclass(frozen=True, eq=False)
class PythonWorld(Described):
    """A `World` of Gymnasium environments. Their rewards go to the `listener`, and nowhere else.

    Attributes:
        make: gives an environment. If it gives the same one again, episodes run one at a time.
        film: gives the frame of an environment at a step, or None if that step is not filmed.
    """

    traced: ClassVar[bool] = False
    live: ClassVar[bool] = True

    make: Any
    spaces: Spaces
    horizon: int
    featurizer: Featurizer | None = None
    indicators: Indicators | None = None
    listener: Listener | None = None
    film: Callable[[Any, int, bool], Any] | None = None
    copies: list[Any] = dataclasses.field(default_factory=list)
    lock: Any = dataclasses.field(default_factory=threading.Lock)
    workers: Any = dataclasses.field(default_factory=Workers)

    @staticmethod
    def of(
        make: Callable[[], Any], featurizer: Featurizer | None, horizon: int | None = None
    ) -> "PythonWorld":
        """Describe an environment from its spaces, and from what a few steps show."""
        env = make()
        spaces = Spaces.of(env.observation_space, env.action_space)
        if spaces.sizes is not None and not spaces.choices:
            raise ValueError(
                f"the actions, {named(env.action_space)}, have {np.size(spaces.bounds or ()) // 2} "
                f"continuous entries, above the limit of {max(LEVELS)} for numbered observations. "
                "Wrap the environment to give a short Discrete list of actions"
            )
        spaces = dataclasses.replace(spaces, masked=_gives_masks(env, spaces))
        limit = time_limit(env)
        # Landmarks would take the time limit for an ending that belongs to the state.
        if horizon is None or (limit and limit < horizon and spaces.sizes is None):
            horizon = limit
        if horizon is not None:
            checks.count("the horizon (set a lower one)", horizon, most=MAX_STEPS)
        own = None if featurizer is None or featurizer.owner(env) is None else featurizer
        world = PythonWorld(make, spaces, horizon or MAX_STEPS, own, copies=[env])
        if own is not None and not own.names:
            _probe(dataclasses.replace(world, horizon=1), 1)
        if horizon is None:
            world.check_limits()
            probes = _probe(world, PROBES)
            lengths, cut = probes.active.sum(1), ~probes.terminated  # type: ignore[operator]
            limited = (cut.any() or lengths.min() == lengths.max()) and lengths.max() < MAX_STEPS
            horizon = int(lengths.max()) if limited else USUAL_STEPS
        indicators = Indicators(spaces) if own is None and spaces.sizes is not None else None
        return dataclasses.replace(world, horizon=horizon, indicators=indicators)

    def check_limits(self) -> None:
        """Refuse spaces that are too large for any planner."""
        env, entries = self.copies[0], len(self.bounds[0]) if self.bounds else 0
        if self.continuous and self.observation_size > MAX_SEARCHED:
            raise ValueError(
                f"the observations, {named(env.observation_space)}, have "
                f"{self.observation_size:,} numbers, above the limit of {MAX_SEARCHED}. Wrap the "
                "environment to give a short state vector"
            )
        if self.continuous and (self.actions > MAX_STEERED or entries > MAX_STEERED):
            raise ValueError(
                f"the actions, {named(env.action_space)}, are above the limit of {MAX_STEERED} for "
                "continuous observations. Wrap the environment to give a shorter list of them"
            )

    @property
    def bounds(self) -> tuple[tuple[float, ...], ...] | None:
        return self.spaces.bounds

    @property
    def feature_names(self) -> Sequence[str]:
        source = self.featurizer or self.indicators
        return () if source is None else source.names

    def noise(self, key: PRNGKeyArray) -> PRNGKeyArray:
        return key

    def roller(self) -> Roller:
        return single_roller(self)

    def run(self, keys: Key[Array, "R M"], policies: Policy) -> Trajectory:
        if isinstance(policies, Controller):
            return self._run_controllers(keys, policies)

        def some_policies(inputs: tuple[np.ndarray, Policy]) -> Trajectory:
            keys, chosen = inputs
            run = functools.partial(self._run, policies=chosen)
            return transposed(
                in_chunks(run, keys.swapaxes(0, 1), len(self.copies) // len(keys), False)
            )

        by_policy = np.asarray(jax.random.key_data(keys)).swapaxes(0, 1)
        with self.lock:
            self._make_copies(min(COPIES, keys.size))
            return transposed(
                in_chunks(some_policies, (by_policy, policies), len(self.copies), False)
            )

    def replay(self, episode: Trajectory) -> Trajectory:
        """Take an episode's actions again, from its seed."""
        with self.lock:
            self._make_copies(1)
            actions, seeds = np.asarray(episode.actions), np.array([episode.seed])
            return take(self._step(seeds, lambda step, *_: [actions[step]]), 0)

    def play_at_random(self, seed: int) -> None:
        """Run one episode of random actions for the listener, without compiling anything."""
        generator = np.random.default_rng(seed)

        def act(step: int, states: np.ndarray, masks: np.ndarray | None) -> list[Any]:
            if not self.actions:
                return [generator.uniform(*np.array(self.bounds))]
            return [generator.choice(self.actions if masks is None else np.flatnonzero(masks))]

        with self.lock:
            self._step(np.array([seed]), act)

    def steer(self, keys: UInt[np.ndarray, "K words"], policies: Controller) -> Played:
        """Run one episode of each policy with NumPy alone. The listener is not told."""
        rewards, dtype = [], policies.weights.dtype
        quiet = dataclasses.replace(self, listener=lambda *told: rewards.append(told[1:]))

        def some(job: Job) -> Trajectory:
            seeds, draws = self._draws(job[0], job[1].outputs)

            def act(step: int, states: np.ndarray, allowed: np.ndarray | None) -> Any:
                actions = job[1].act(states, step, allowed, draws[:, step], np)
                return actions.tolist() if self.bounds is None else actions.astype(dtype)

            return quiet._step(seeds, act)

        self._make_copies(min(COPIES, len(keys)))
        return in_chunks(some, (keys, policies), len(self.copies), False), rewards

    def _run_controllers(self, keys: Key[Array, "R M"], policies: Controller) -> Trajectory:
        rows = np.arange(keys.size) % keys.shape[1]
        job = merged(np.asarray(jax.random.key_data(keys))), take(jax.device_get(policies), rows)
        with self.lock:
            episodes, told = self.workers.play(self, job)
        for number, (rewards, frames) in enumerate(told if self.listener else ()):
            self.listener(take(episodes, number), rewards, frames)  # type: ignore[misc]
        return jax.tree.map(lambda leaf: leaf.reshape(*keys.shape, *leaf.shape[1:]), episodes)

    def _draws(self, keys: UInt[np.ndarray, "K words"], *shape: int) -> tuple[np.ndarray, ...]:
        """Each episode's seed, and the uniform draws of this shape for each of its actions.

        They are made on the host, where a new size of batch compiles nothing. Actions have draws of
        their own: with the environment's, they would be correlated with its outcomes.
        """
        streams = list(map(np.random.default_rng, keys))
        seeds = np.array([stream.integers(2**31 - 1) for stream in streams])
        return seeds, np.array([x.random((self.horizon, *shape), np.float32) for x in streams])

    def _make_copies(self, count: int) -> None:
        while len(self.copies) < count:
            env = self.make()
            if any(env.unwrapped is other.unwrapped for other in self.copies):
                return
            self.copies.append(env)

    def _run(self, keys: UInt[np.ndarray, "R M words"], policies: Policy) -> Trajectory:
        def act(step: int, states: np.ndarray, allowed: np.ndarray | None) -> list[int]:
            return _act(policies, self.spaces, step, states, allowed, uniforms).tolist()

        shape, (seeds, draws) = keys.shape[:2], self._draws(merged(keys))
        uniforms = jax.device_put(draws.reshape(*shape, -1))
        return jax.tree.map(
            lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), self._step(seeds, act)
        )

    def _step(self, seeds: Int[np.ndarray, "K"], act: Callable[..., Sequence[Any]]) -> Trajectory:
        """Step one copy for each seed, side by side, until every episode is over."""
        with contextlib.ExitStack() as stack:
            players = [
                stack.enter_context(self._playing(env, int(seed)))
                for env, seed in zip(self.copies, seeds, strict=False)
            ]
            for step in range(self.horizon):
                states = np.array([player.states[-1] for player in players])
                masks = np.array([x.masks[-1] for x in players]) if self.spaces.masked else None
                for player, action in zip(players, act(step, states, masks), strict=True):
                    if not player.over:
                        player.step(action)
                if all(player.over for player in players):
                    break
            episodes = [player.finish() for player in players]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *episodes)

    @contextlib.contextmanager
    def _playing(self, env: Any, seed: int) -> Iterator[Player]:
        watch: Any = self.featurizer and self.featurizer.watching(env)
        with watch or contextlib.nullcontext([]) as features:
            yield Player(self, env, seed, features)


def _gives_masks(env: Any, spaces: Spaces) -> bool:
    first = spaces.action(0 if spaces.choices else np.mean(spaces.bounds or (), 0))
    return "action_mask" in env.reset(seed=0)[1] or "action_mask" in env.step(first)[4]


def time_limit(env: Any) -> int | None:
    """The shortest limit among the wrappers. The spec gives only the outermost."""
    limits = (vars(layer).get("_max_episode_steps") for layer in list(layers(env))[:-1])
    return min(filter(None, limits), default=None)


def digest(episode: Trajectory) -> bytes:
    """Identifies an episode, in any precision that it has passed through."""
    parts = (episode.seed, episode.actions, episode.states)
    return hashlib.sha256(b"".join(np.asarray(x, np.float32).tobytes() for x in parts)).digest()


def _probe(world: PythonWorld, episodes: int) -> Trajectory:
    return repeat_policy(jax.random.key(0), world, uniform_policy(world), episodes)


@kernel()
def _act(
    policies: Policy,
    spaces: Spaces,
    step: Any,
    states: Shaped[ArrayLike, "R*M ..."],
    allowed: Bool[ArrayLike, "R*M A"] | None,
    uniforms: Float[Array, "R M H"],
) -> Int[Array, "R*M"]:
    def one(policy: Policy, state: Array, allowed: Array | None, uniform: Array) -> Array:
        probabilities = policy.distribution(spaces, step, state, allowed)
        return draw(probabilities, uniform)

    seen, masks = jax.tree.map(
        lambda x: x.reshape(*uniforms.shape[:2], *x.shape[1:]), (states, allowed)
    )
    return merged(
        jax.vmap(jax.vmap(one), (None, 0, 0, 0))(policies, seen, masks, uniforms[..., step])
    )
