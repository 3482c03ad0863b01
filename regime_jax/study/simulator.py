"""The user's own Gymnasium environment, stepped as ordinary Python."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import io
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from regime_jax.envs.gym import make
from regime_jax.study.episodes import Episode, checked_names, data_url, length_title

try:
    import gymnasium
except ModuleNotFoundError:
    raise ValueError("this study needs Gymnasium: pip install 'regime-jax[gymnasium]'") from None

MOST_FRAMES = 60
FRAME_SIZE = (400, 400)

# (step, observation) -> the probability of each action
Actor = Callable[[int, Any], Any]


@dataclasses.dataclass(frozen=True)
class Played:
    """One episode of `len(actions)` steps. Actions count from 0, wherever their space starts."""

    observations: list[Any]
    actions: Int[np.ndarray, "T"]
    features: Float[np.ndarray, "T d"]
    terminated: bool
    truncated: bool
    frames: list[str]


def _resolve(text: str) -> Any:
    try:
        return pkgutil.resolve_name(text)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot load {text!r} as module:attribute: {error}") from None


class Simulator:
    """`env` is a Gymnasium id, or names an environment, its class, or a function that makes it."""

    def __init__(self, env: str, features: str | None, folder: str, names: list[str]) -> None:
        # The user's modules are found in `folder`, as they would be by a script that is there.
        if folder not in sys.path:
            sys.path.insert(0, folder)
        importlib.invalidate_caches()
        self._make = functools.partial(_make, env)
        self.env = self._make(render=False)
        if not isinstance(space := self.env.action_space, gymnasium.spaces.Discrete):
            raise ValueError(f"a study needs Discrete actions, and {env} has {space}")
        self.actions, self.first_action = int(space.n), int(space.start)
        self._given = _resolve(features) if features else None
        if not callable(function := self._function(self.env)):
            raise ValueError(
                f"{env} needs a feature function of (observation, action): give --features "
                "module:attribute, or give the environment a method `features`"
            )
        self.sees_outcome = _sees_outcome(function)
        self.names = names

    def _function(self, env: gymnasium.Env) -> Any:
        """A method may read its environment's state, so it is taken from the one being stepped."""
        return self._given or getattr(env.unwrapped, "features", None)

    def features(
        self, observation: Any, action: int, *outcome: Any, film: bool = False
    ) -> Float[np.ndarray, "d"]:
        """The first result sets the names. Later ones must have the same."""
        function = self._function(self.camera if film else self.env)
        result = function(observation, self.first_action + action, *outcome)
        try:
            if not isinstance(result, Mapping):
                result = {f"feature_{i}": x for i, x in enumerate(np.atleast_1d(result))}
            values = {str(name): float(value) for name, value in result.items()}
        except (TypeError, ValueError):
            raise ValueError(
                f"features must be numbers by name, or a list, not {result!r}"
            ) from None
        self.names = self.names or checked_names(list(values))
        vector = np.array([values.get(name, np.nan) for name in self.names])
        if len(values) != len(self.names) or not np.isfinite(vector).all():
            raise ValueError(
                f"the features of observation {observation!r} and action {action} are {values}, "
                f"but must be a finite number for each of {self.names}"
            )
        return vector

    @functools.cached_property
    def camera(self) -> Any:
        """The environment in a form that draws frames, or None if it has none."""
        env = self._make(render=True)
        if env.render_mode != "rgb_array":
            return None
        try:
            env.reset(seed=0)
            return None if env.render() is None else env
        except gymnasium.error.DependencyNotInstalled:
            return None

    def play(self, actor: Actor, seed: int, horizon: int, *, film: bool = False) -> Played:
        env = self.camera if film else self.env
        # A stream of its own: with the environment's, actions and outcomes would be correlated.
        random = np.random.default_rng([seed, 1])
        # Some environments change one observation in place, so each is copied.
        observations = [copy.deepcopy(env.reset(seed=seed)[0])]
        actions: list[int] = []
        features = []
        frames = [_shrunk(env.render())] if film else []
        terminated = truncated = False
        while len(actions) < horizon and not (terminated or truncated):
            now = observations[-1]
            sums = np.cumsum(np.asarray(actor(len(actions), now)))
            action = int(np.sum(sums[:-1] <= random.random() * sums[-1]))
            # Before the step, since a method may read the environment's own state.
            if not self.sees_outcome:
                features.append(self.features(now, action, film=film))
            reached, _, terminated, truncated, _ = env.step(self.first_action + action)
            if self.sees_outcome:
                features.append(self.features(now, action, reached, film=film))
            observations.append(copy.deepcopy(reached))
            actions.append(action)
            if film:
                frames.append(_shrunk(env.render()))
        # Every episode has the same stride, so that the two sides of a pair play at one speed.
        kept = frames[: -1 : -(-horizon // MOST_FRAMES)] + frames[-1:]
        ends = bool(terminated), bool(truncated)
        return Played(observations, np.array(actions), np.array(features), *ends, _encoded(kept))

    def episode(self, played: Played) -> Episode:
        space = self.env.observation_space
        whole = isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple)
        steps = {
            "observations": np.array(
                [numbers(space, x) if whole else x for x in played.observations]
            ),
            "actions": self.first_action + played.actions,
            "features": played.features,
        }
        title = length_title(len(played.actions))
        return Episode(title, played.features.sum(0), steps, media=played.frames)


def numbers(space: gymnasium.Space, observation: Any) -> Float[np.ndarray, "n"]:
    """An observation as one vector. Unlike Gymnasium's `flatten`, it makes nothing one-hot."""
    if isinstance(space, gymnasium.spaces.Dict):
        return np.concatenate([numbers(part, observation[name]) for name, part in space.items()])
    if isinstance(space, gymnasium.spaces.Tuple):
        return np.concatenate(list(map(numbers, space, observation)))
    return np.ravel(observation).astype(float)


def _make(name: str, *, render: bool) -> gymnasium.Env:
    # Gymnasium's own ids may name the module that registers them, as in module:Name-v0.
    if not name.partition(":")[2].replace(".", "_").isidentifier():
        env = make(name)
        drawn = render and "rgb_array" in env.metadata.get("render_modes", ())
        return gymnasium.make(name, render_mode="rgb_array") if drawn else env
    target = _resolve(name)
    env = target() if callable(target) else target
    if not isinstance(env, gymnasium.Env):
        raise ValueError(f"{name} must give a gymnasium.Env, not {type(env).__name__}")
    drawn = render and callable(target) and "rgb_array" in env.metadata.get("render_modes", ())
    if drawn and "render_mode" in inspect.signature(target).parameters:
        return target(render_mode="rgb_array")
    return env


def _sees_outcome(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(function)
    for count in (2, 3):
        with contextlib.suppress(TypeError):
            signature.bind(*range(count))
            return count == 3
    raise ValueError(
        "the feature function must take (observation, action), or (observation, action, "
        f"next_observation), not {signature}"
    )


def _shrunk(frame: Any) -> Image.Image:
    image = Image.fromarray(np.array(frame, np.uint8))
    image.thumbnail(FRAME_SIZE)
    return image


def _encoded(images: list[Image.Image]) -> list[str]:
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, "WEBP", method=0)
    return [data_url("image/webp", file.getvalue()) for file in files]
