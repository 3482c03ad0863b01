"""Studies of format 1, which kept a model in rounds/model.npz where a learner's state is now."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from regime_jax._core import checks
from regime_jax._core.tracing import record
from regime_jax.exploration.counts import Counts
from regime_jax.exploration.optimism import Optimism
from regime_jax.io.storage import load
from regime_jax.mdp.policies import LinearPolicy
from regime_jax.pipeline.dynamics import Dynamics
from regime_jax.study.from_task import TABLE
from regime_jax.study.store import Study
from regime_jax.worlds.python import PythonWorld
from regime_jax.worlds.spaces import numbers

# Up to this many numbers of an observation joined the basis as they were.
MAX_DIRECT = 16


@record
class Numbered:
    """How format 1 numbered observations, which is how `Spaces` does."""

    lowest: Any
    sizes: Any


@record
class Smooth:
    """Format 1's basis: the reward features, then for each action random Fourier features."""

    centre: Float[np.ndarray, "n"]
    spread: Float[np.ndarray, "n"]
    frequencies: Float[np.ndarray, "n waves"]
    phases: Float[np.ndarray, "waves"]


def stored_dynamics(study: Study, world: Any) -> Dynamics | None:
    """The stored model, or None if the world is at hand and should be explored afresh.

    A ridge model on `Smooth` plans badly, so it serves only where there is no world.
    """
    if study.source["kind"] == "pool":
        return None
    stored = load(study.folder / TABLE)
    learned = stored.get("learned", stored.get("model"))
    if not isinstance(learned, Counts):
        return None if "view" in stored and world is not None else Dynamics.of(learned)
    optimism = Optimism.practical(learned.horizon)
    counts = dataclasses.replace(learned, optimism=optimism, spaces=world and world.spaces)
    return Dynamics.of(counts.model(), counts, int(counts.starts.sum()))


def stored_policy(study: Study, world: PythonWorld, policy: Any) -> Callable[..., Any]:
    """A policy of format 1, which needs the environment's code to read an observation."""
    if not isinstance(policy, LinearPolicy):
        return dataclasses.replace(policy, spaces=world.spaces)
    view, spaces, featurizer = load(study.folder / TABLE)["view"], world.spaces, world.featurizer
    centre, spread, frequencies, phases = map(np.asarray, vars(view).values())
    assert featurizer is not None
    function = featurizer.function or featurizer.owner(world.copies[0]).features
    actions = list(map(spaces.action, range(world.actions)))

    def act(observation: Any, step: int = 0) -> Any:
        checks.step(step, policy.horizon)
        point = (numbers(spaces.observations, observation) - centre) / spread
        waves = np.cos(point @ frequencies + phases) * math.sqrt(2 / len(phases))
        block = np.concatenate([[1], point if len(point) <= MAX_DIRECT else [], waves])
        rewards = [featurizer.vector(function, observation, action) for action in actions]
        basis = np.hstack([rewards, np.kron(np.eye(len(actions)), block)], dtype=np.float32)
        return actions[int(policy.choose(policy.weights[step] @ basis.T, None).argmax())]

    return act
