"""Pictures of episodes: what an environment renders, or else traces of its observations."""

import dataclasses
import io
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from PIL import Image, ImageDraw

from regime_jax.interfaces import Policy, Trajectory
from regime_jax.io.files import atomic_write
from regime_jax.mdp.rollouts import rollout
from regime_jax.pipeline.task import Task
from regime_jax.worlds.making import camera, maker
from regime_jax.worlds.python import PythonWorld, digest
from regime_jax.worlds.spaces import entry_names

FRAME_SIZE = (400, 400)
MAX_FRAMES = 60
MAX_GIF_FRAMES = 250
MAX_TRACES = 9
TRACE_HEIGHT = 56


class Film:
    """A `world` that films its episodes. All have one stride, so that any two play at one speed.

    `encode` turns a picture into what is kept of it.
    """

    def __init__(
        self,
        world: PythonWorld,
        make: Callable[[], Any],
        encode: Callable[[Image.Image], Any],
        frames: int = MAX_FRAMES,
    ) -> None:
        self.stride, self.encode = -(-world.horizon // frames), encode
        self.frames: dict[bytes, list[Any]] = {}
        self.world = dataclasses.replace(
            world, make=make, copies=[], film=self._shoot, listener=self._keep
        )

    def of(self, episode: Trajectory) -> list[Any] | None:
        """An episode's frames, replayed if need be. None if its seed does not bring it back."""
        if digest(episode) not in self.frames:
            self.world.replay(episode)
        return self.frames.get(digest(episode))

    def replays(self, episode: Trajectory) -> bool:
        """Whether the episode's seed and actions bring it back."""
        unfilmed = dataclasses.replace(self.world, film=None, listener=None)
        return digest(unfilmed.replay(episode)) == digest(episode)

    def _shoot(self, env: Any, step: int, last: bool) -> Any:
        if step % self.stride and not last:
            return None
        image = Image.fromarray(np.array(env.render(), np.uint8))
        image.thumbnail(FRAME_SIZE, Image.Resampling.BILINEAR)
        return self.encode(image)

    def _keep(self, episode: Trajectory, rewards: list[Any], frames: list[Any]) -> None:
        self.frames[digest(episode)] = frames


def traces(
    values: Float[np.ndarray, "T n"],
    names: Sequence[str],
    bounds: Float[np.ndarray, "2 n"],
    horizon: int,
) -> Image.Image:
    """Draw each column against time, between its bounds."""
    columns, width = min(len(names), MAX_TRACES), FRAME_SIZE[0]
    image = Image.new("RGB", (width, columns * TRACE_HEIGHT), "white")
    pen, times = ImageDraw.Draw(image), 4 + np.arange(len(values)) * (width - 8) / horizon
    for row, (name, (low, high)) in enumerate(zip(names[:columns], bounds.T, strict=False)):
        top, share = row * TRACE_HEIGHT, (values[:, row] - low) / (high - low or 1)
        pen.rectangle((0, top + 13, width, top + TRACE_HEIGHT - 2), "#f2f4f7")
        pen.text((4, top + 1), f"{name}: {low:.3g} to {high:.3g}", "#1d2733")
        points = np.c_[times, top + TRACE_HEIGHT - 4 - share * (TRACE_HEIGHT - 19)]
        pen.line(points.ravel().tolist(), "#1f5fbf", 2)
        pen.circle(points[-1].tolist(), 3, "#1d2733")
    return image


def webp(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "WEBP", method=0)
    return file.getvalue()


def save_gif(
    path: str | os.PathLike[str], key: PRNGKeyArray, task: Task, policy: Policy, *, env: Any = None
) -> None:
    """Write one fresh episode of a policy as a GIF: rendered if it can be, or else as traces.

    For a task that was made from a Gymnasium table, `env` is the environment that renders it.
    """
    world: Any = task.mdp if env is None else PythonWorld.of(maker(env), None, task.mdp.horizon)
    make = None if world.traced else camera(world.make)
    if make is None:
        frames, milliseconds = _traced_frames(task, rollout(key, task.mdp, policy)), 80
    else:
        film = Film(world, make, lambda image: image, MAX_GIF_FRAMES)
        rollout(key, film.world, policy)
        (frames,) = film.frames.values()
        rate = film.world.copies[0].metadata.get("render_fps", 20)
        milliseconds = max(20, round(1000 * film.stride / rate))
    # The last picture is held, so that the end is told from the next start.
    durations = [milliseconds] * (len(frames) - 1) + [1000]
    with atomic_write(path) as file:
        frames[0].save(
            file, "GIF", append_images=frames[1:], duration=durations, loop=0, save_all=True
        )


def _traced_frames(task: Task, episode: Trajectory) -> list[Image.Image]:
    world: Any = task.mdp
    if not world.traced:
        values = world.spaces.entries(episode.states)
        names = list(entry_names(world.spaces.observations))
    elif world.continuous:
        values = np.asarray(jax.vmap(world.observe)(episode.states))
        names = [f"observation[{index}]" for index in range(values.shape[1])]
    elif task.grid is not None:
        values = np.c_[np.divmod(np.asarray(episode.states), task.grid.terrain.shape[1])]
        names = ["row", "column"]
    else:
        values, names = np.asarray(episode.states)[:, None], ["state"]
    length, bounds = int(episode.active.sum()), np.array([values.min(0), values.max(0)])
    ends = np.unique(np.linspace(1, length + 1, MAX_FRAMES).astype(int))
    return [traces(values[:end], names, bounds, world.horizon) for end in ends]
