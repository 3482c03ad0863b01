"""How a model sees the user's observations: as numbered states, or through a smooth basis."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, Int

from regime_jax._core.tracing import kernel, record
from regime_jax.mdp.policies import LinearPolicy, LogLinearPolicy, Policy, TabularPolicy
from regime_jax.study.simulator import Actor, Played, Simulator, numbers

MOST_STATES = 20_000
MOST_OBSERVED = 1_000
WAVES = 24
# Up to this many numbers of an observation join the basis as they are.
MOST_DIRECT = 16


@record
class Numbered:
    """Each observation is a state. One more state, the last, follows an episode's end."""

    lowest: Int[np.ndarray, "n"]
    sizes: Int[np.ndarray, "n"]

    @property
    def states(self) -> int:
        return int(np.prod(self.sizes)) + 1

    def see(self, simulator: Simulator, observation: Any) -> int:
        space = simulator.env.observation_space
        digits = numbers(space, observation).astype(int) - self.lowest
        if len(digits) != len(self.sizes) or np.any((digits < 0) | (digits >= self.sizes)):
            raise ValueError(f"the observation {observation!r} is outside its space, {space}")
        return int(np.ravel_multi_index(tuple(digits), tuple(self.sizes)))


@record
class Smooth:
    """The reward features, then for each action a block of random Fourier features.

    The dynamics are rarely linear in the reward features alone.
    """

    centre: Float[np.ndarray, "n"]
    spread: Float[np.ndarray, "n"]
    frequencies: Float[np.ndarray, "n waves"]
    phases: Float[np.ndarray, "waves"]

    def see(self, simulator: Simulator, observation: Any) -> Float[np.ndarray, "A r"]:
        point = (numbers(simulator.env.observation_space, observation) - self.centre) / self.spread
        if not np.isfinite(point).all():
            raise ValueError(f"the observation {observation!r} is not finite")
        waves = np.cos(point @ self.frequencies + self.phases) * math.sqrt(2 / len(self.phases))
        block = np.concatenate([[1], point if len(point) <= MOST_DIRECT else [], waves])
        choices = range(simulator.actions)
        rewards = [simulator.features(observation, action) for action in choices]
        blocks = np.eye(len(choices))[:, :, None] * block
        return np.hstack([rewards, blocks.reshape(len(choices), -1)], dtype=np.float32)


View = Numbered | Smooth


def choose_view(simulator: Simulator, probes: list[Played], random: np.random.Generator) -> View:
    """`probes` are random episodes, which show the size of what the space leaves unbounded."""
    space = simulator.env.observation_space
    lowest, highest, whole = _bounds(space)
    if len(lowest) > MOST_OBSERVED:
        raise ValueError(
            f"an observation has {len(lowest):,} numbers, above the limit of {MOST_OBSERVED:,}. "
            "Wrap the environment to give a shorter state, or record trajectories and use --pool"
        )
    if whole.all() and np.log(highest - lowest + 1).sum() <= math.log(MOST_STATES + 0.5):
        return Numbered(lowest.astype(int), (highest - lowest + 1).astype(int))
    if isinstance(space, spaces.Discrete):
        raise ValueError(f"{space} has more than the limit of {MOST_STATES:,} states")
    if simulator.sees_outcome:
        raise ValueError(
            "with continuous observations the policy scores an action before it is taken, so the "
            "feature function must take (observation, action), without the next observation"
        )
    for played in probes:
        again = list(map(simulator.features, played.observations, played.actions.tolist()))
        if not np.allclose(again, played.features):
            raise ValueError(
                "with continuous observations the policy computes features from what it is shown, "
                "so they must depend on the observation and the action alone. Put the state that "
                "they read into the observation"
            )
    seen = np.array([numbers(space, x) for played in probes for x in played.observations])
    # Bounds far beyond anything seen are a way of saying that there are none.
    loose = highest - lowest > 100 * np.ptp(seen, axis=0) + 1
    lowest, highest = np.where(loose, seen.min(0), lowest), np.where(loose, seen.max(0), highest)
    spread = np.where(highest > lowest, highest - lowest, 2) / 2
    lengths = np.geomspace(1, 6, WAVES) / math.sqrt(len(spread))
    frequencies = random.normal(size=(len(spread), WAVES)) * lengths
    return Smooth((lowest + highest) / 2, spread, frequencies, random.uniform(0, math.tau, WAVES))


def _bounds(space: spaces.Space) -> Float[np.ndarray, "3 n"]:
    """For each of an observation's numbers: the lowest, the highest, and whether it is whole."""
    match space:
        case spaces.Dict() | spaces.Tuple():
            parts = space.values() if isinstance(space, spaces.Dict) else space
            return np.hstack([_bounds(part) for part in parts])
        case spaces.Discrete():
            bounds = space.start, space.start + space.n - 1, True
        case spaces.MultiDiscrete():
            bounds = space.start, space.start + space.nvec - 1, True
        case spaces.MultiBinary():
            bounds = np.zeros(space.shape), 1, True
        case spaces.Box():
            bounds = space.low, space.high, space.dtype.kind != "f"
        case _:
            raise ValueError(f"a study needs observations that are numbers, not {space}")
    return np.array(np.broadcast_arrays(*bounds), float).reshape(3, -1)


def actor(simulator: Simulator, view: View, policy: Policy) -> Actor:
    """A plan made on the model, as a function of the environment's own observations."""
    if isinstance(policy, TabularPolicy):
        table = np.asarray(policy.probabilities)
        return lambda step, observation: table[step, view.see(simulator, observation)]
    return lambda step, observation: _choose(policy, step, view.see(simulator, observation))


@kernel()
def _choose(policy: LinearPolicy | LogLinearPolicy, step: int, basis: Any) -> Float[Array, "A"]:
    return policy.choose(basis @ policy.weights[step])
