"""A Gymnasium environment, stepped as ordinary Python."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray, Shaped, UInt

from regime_jax._core import checks
from regime_jax._core.tracing import in_chunks, kernel, merged, take, transposed
from regime_jax.interfaces import Policy, Trajectory
from regime_jax.mdp.policies import uniform_policy
from regime_jax.mdp.rollouts import Roller, repeat_policy
from regime_jax.mdp.sampling import draw
from regime_jax.worlds.features import Featurizer, Indicators
from regime_jax.worlds.making import layers
from regime_jax.worlds.spaces import MAX_OBSERVED, MAX_STEERED, Spaces, named

MAX_STEPS = 2_000
# The horizon of an environment that neither states a time limit nor shows one in random episodes.
USUAL_STEPS = 100
PROBES = 20
# This many copies step side by side, so that one call of the policy serves them all.
COPIES = 32

# Is told of each finished episode, with its rewards and, if it was filmed, its frames.
Listener = Callable[[Trajectory, list[Any], list[Any]], None]


@dataclasses.dataclass(frozen=True, eq=False)
class PythonWorld:
    """A `World` of Gymnasium environments. Their rewards go to the `listener`, and nowhere else.

    Attributes:
        make: gives an environment. If it gives the same one again, episodes run one at a time.
        film: gives the frame of an environment at a step, or None if that step is not filmed.
    """

    traced: ClassVar[bool] = False
    linear: ClassVar[bool] = False
    exact: ClassVar[None] = None
    basis_size: ClassVar[int] = 0

    make: Any
    spaces: Spaces
    horizon: int
    featurizer: Featurizer | None = None
    indicators: Indicators | None = None
    listener: Listener | None = None
    film: Callable[[Any, int, bool], Any] | None = None
    copies: list[Any] = dataclasses.field(default_factory=list)
    lock: Any = dataclasses.field(default_factory=threading.Lock)

    @staticmethod
    def of(
        make: Callable[[], Any], featurizer: Featurizer | None, horizon: int | None = None
    ) -> "PythonWorld":
        """Describe an environment from its spaces, and from what a few steps show."""
        env = make()
        spaces = Spaces.of(env.observation_space, env.action_space)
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
        """Refuse spaces that are too large to be planned on landmarks."""
        env = self.copies[0]
        if self.continuous and self.observation_size > MAX_OBSERVED:
            raise ValueError(
                f"the observations, {named(env.observation_space)}, have "
                f"{self.observation_size:,} numbers, above the limit of {MAX_OBSERVED}. Wrap the "
                "environment to give a short state vector"
            )
        if self.continuous and self.actions > MAX_STEERED:
            raise ValueError(
                f"the actions, {named(env.action_space)}, are above the limit of {MAX_STEERED} for "
                "continuous observations. Wrap the environment to give a shorter list of them"
            )

    @property
    def continuous(self) -> bool:
        return self.spaces.sizes is None

    @property
    def states(self) -> int:
        """The numbered observations, and one state in which ended episodes rest."""
        return math.prod(self.spaces.sizes or ()) + 1

    @property
    def actions(self) -> int:
        return len(self.spaces.choices)

    @property
    def observation_size(self) -> int:
        return self.spaces.observation_size

    @property
    def feature_names(self) -> Sequence[str]:
        source = self.featurizer or self.indicators
        return () if source is None else source.names

    @property
    def dimension(self) -> int:
        return len(self.feature_names)

    def noise(self, key: PRNGKeyArray) -> PRNGKeyArray:
        return key

    def roller(self) -> Roller:
        return lambda key, policy: take(self.run(*_as_batch(key, policy)), (0, 0))

    def run(self, keys: Key[Array, "R M"], policies: Policy) -> Trajectory:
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

        def act(step: int, states: np.ndarray, masks: np.ndarray | None) -> list[int]:
            return [generator.choice(self.actions if masks is None else np.flatnonzero(masks))]

        with self.lock:
            self._step(np.array([seed]), act)

    def _make_copies(self, count: int) -> None:
        while len(self.copies) < count:
            env = self.make()
            if any(env.unwrapped is other.unwrapped for other in self.copies):
                return
            self.copies.append(env)

    def _run(self, keys: UInt[np.ndarray, "R M words"], policies: Policy) -> Trajectory:
        def act(step: int, states: np.ndarray, allowed: np.ndarray | None) -> list[int]:
            return _act(policies, self.spaces, step, states, allowed, uniforms).tolist()

        # On the host, where a new size of batch compiles nothing. Actions have draws of their own:
        # with the environment's, they would be correlated with its outcomes.
        shape, streams = keys.shape[:2], list(map(np.random.default_rng, merged(keys)))
        seeds = np.array([stream.integers(2**31 - 1) for stream in streams])
        draws = np.array([stream.random(self.horizon, np.float32) for stream in streams])
        uniforms = jax.device_put(draws.reshape(*shape, -1))
        return jax.tree.map(
            lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), self._step(seeds, act)
        )

    def _step(self, seeds: Int[np.ndarray, "K"], act: Callable[..., Sequence[int]]) -> Trajectory:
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
    def _playing(self, env: Any, seed: int) -> Iterator["Player"]:
        watch: Any = self.featurizer and self.featurizer.watching(env)
        with watch or contextlib.nullcontext([]) as features:
            yield Player(self, env, seed, features)


class Player:
    """One episode in progress."""

    def __init__(self, world: PythonWorld, env: Any, seed: int, pending: list[np.ndarray]) -> None:
        self.world, self.env, self.seed, self.pending = world, env, seed, pending
        self.states: list[Any] = []
        self.masks: list[np.ndarray] = []
        self.actions: list[int] = []
        self.features: list[Any] = []
        self.rewards: list[Any] = []
        self.frames: list[Any] = []
        self.terminated = self.over = False
        self._see(*env.reset(seed=seed))

    def step(self, action: int) -> None:
        observation, reward, terminated, truncated, info = self.env.step(
            self.world.spaces.action(action)
        )
        self.actions.append(action)
        self.rewards.append(reward)
        self.terminated = bool(terminated)
        self.over = bool(terminated or truncated) or len(self.actions) == self.world.horizon
        if self.world.featurizer is not None:
            # A wrapper may take several inner steps for one of its own, or none.
            self.features.append(sum(self.pending, np.zeros(self.world.dimension)))
            self.pending.clear()
        self._see(observation, info)

    def _see(self, observation: Any, info: dict[str, Any]) -> None:
        self.states.append(self.world.spaces.state(observation))
        if self.world.spaces.masked:
            self.masks.append(self._mask(None if self.over else info.get("action_mask")))
        elif "action_mask" in info:
            raise ValueError('info["action_mask"] must be given from the first step on, or never')
        if self.world.film is not None:
            frame = self.world.film(self.env, len(self.actions), self.over)
            self.frames += [] if frame is None else [frame]

    def _mask(self, given: Any) -> Bool[np.ndarray, "A"]:
        mask = np.ones(self.world.actions, bool) if given is None else np.array(given, bool)
        if mask.shape != (self.world.actions,) or not mask.any():
            raise ValueError(
                f'info["action_mask"] is {given!r}, but must have a flag for each of the '
                f"{self.world.actions} actions, and allow at least one"
            )
        return mask

    def finish(self) -> Trajectory:
        world, missing = self.world, self.world.horizon - len(self.actions)
        states = np.array(self.states + self.states[-1:] * missing)
        if not np.isfinite(states).all():
            raise ValueError(
                f"an observation is not finite: {states[~np.isfinite(states).all(1)][0]}"
            )
        actions = np.array(self.actions + [0] * missing, np.int32)
        active = np.arange(world.horizon) < len(self.actions)
        if world.indicators is not None:
            features = world.indicators(states, actions, active, self.terminated)
        else:
            features = np.zeros((world.horizon, world.dimension))
            features[: len(self.features)] = self.features or 0
        allowed = np.array(self.masks[:-1] + self.masks[-1:] * missing) if self.masks else None
        ends = np.array(self.terminated), np.array(self.seed, np.int32)
        rounded = features.astype(jax.dtypes.canonicalize_dtype(float))
        remainder = (features - rounded).astype(rounded.dtype) if world.featurizer else None
        episode = Trajectory(states, actions, rounded, active, allowed, *ends, remainder)  # type: ignore[arg-type]
        if world.listener is not None:
            world.listener(episode, self.rewards, self.frames)
        return episode


def _gives_masks(env: Any, spaces: Spaces) -> bool:
    return "action_mask" in env.reset(seed=0)[1] or "action_mask" in env.step(spaces.action(0))[4]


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
def _as_batch(key: PRNGKeyArray, policy: Policy) -> tuple[Key[Array, "1 1"], Policy]:
    return key[None, None], take(policy, None)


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
