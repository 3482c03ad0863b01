"""Planning for continuous states on landmarks: observed states that make a sparse finite MDP.

A backup is an average over the landmarks around the next state, so values cannot blow up. Batches
of rewards lie along the last axis, where one gather serves them all.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from regime_jax._core import checks
from regime_jax._core.linalg import safe_divide
from regime_jax._core.neighbours import Index
from regime_jax._core.tracing import as_vector, in_chunks, kernel, record, static, take
from regime_jax.interfaces import Policy, Trajectory, Visited
from regime_jax.mdp.generic import GenericFeatures, described, step_units
from regime_jax.mdp.policies import Acting, choose, restricted
from regime_jax.mdp.sampling import draw

# The model's errors compound, so far steps count less, and none counts beyond the lookahead.
DISCOUNT = 0.99
LOOKAHEAD = 256
# A policy keeps its action values for this many numbers of steps left.
STAGES = 12
# From this horizon it acts alike at every step. Its last few would gain little by knowing that
# they are the last, and would exploit the errors of the reward.
LONG = 100
# Acting averages over this many landmarks, which evens out the errors of single ones.
INTERPOLATED = 16
# Expected features are averages over this many walks on the landmarks.
WALKS = 128


def stages(horizon: int) -> np.ndarray:
    """The numbers of steps left at which values are kept: all of the few, and few of the many."""
    if horizon <= STAGES:
        return np.arange(1, horizon + 1)
    if horizon >= LONG:
        return np.array([min(horizon, LOOKAHEAD)])
    return np.unique(np.geomspace(1, horizon, STAGES).round()).astype(int)


def stage_at(horizon: int, step: Array) -> Int[Array, ""]:
    return jnp.sum(stages(horizon)[1:] <= horizon - step)


@record
class Landmarks:
    """Observations, and an index of them in standard deviations from their centre."""

    points: Float[Array, "S n"]
    used: Bool[Array, "S"]
    centre: Float[Array, "n"]
    spread: Float[Array, "n"]
    index: Index

    def around(self, point: Float[Array, "n"], count: int) -> tuple[Array, Array]:
        """The nearest landmarks, and their weights by inverse squared distance."""
        rows, squares = self.index.nearest((point - self.centre) / self.spread, count)
        weights = 1 / (squares + 1e-9)
        return rows, safe_divide(weights, weights.sum())


@record
class LandmarkPolicy(Acting):
    """Greedy in action values that are interpolated between landmarks. It acts on any observation.

    Attributes:
        advantages: for each of `stages(steps)`.
        allowed: the actions that were allowed at each landmark.
        randomness: the probability of a uniformly random action.
        spaces: translates a Python environment's observations and actions.
    """

    landmarks: Landmarks
    advantages: Float[Array, "T S A"]
    allowed: Bool[Array, "S A"] | None
    steps: int = static()
    temperature: Float[Array, ""] | None = None
    randomness: Float[Array, ""] | None = None
    spaces: Any = None

    @property
    def horizon(self) -> int:
        return self.steps

    def state(self, observation: Any) -> Array:
        point = observation if isinstance(observation, np.ndarray) else as_vector(observation)
        point = checks.finite("the observation", point.ravel())
        checks.shape("the observation", point, {"[n]": self.landmarks.centre.shape})
        return point

    def distribution(self, world: Any, step: Array, state: Any, allowed: Array | None) -> Array:
        point = state if world is None else world.observe(state)
        rows, weights = self.landmarks.around(point, INTERPOLATED)
        if allowed is None and self.allowed is not None:
            allowed = self.allowed[rows[0]]
        scores = weights @ self.advantages[stage_at(self.steps, step), rows]
        best = choose(scores, self.temperature, allowed)[1]
        if self.randomness is None:
            return best
        return best + self.randomness * (choose(0 * scores, None, allowed)[1] - best)

    def checked(self, world: Any) -> "LandmarkPolicy":
        own = (self.steps, self.advantages.shape[-1], len(self.landmarks.centre))
        given = (world.horizon, world.actions, getattr(world, "observation_size", None))
        if own != given:
            raise ValueError(
                f"the policy has (H, A, observation size) = {own}, but its world has {given}"
            )
        return self


@record
class LandmarkModel:
    """A `Model` on landmarks, learned by `explore`.

    Attributes:
        probabilities: of each successor. What is missing from 1 is the chance of ending.
        novelty: each pair's distance from the transitions that it was estimated from.
        starts: the landmarks nearest to some first observations.
        generic: the reward features, if the world has none.
        unseen: for a model of logs, each pair's chance of an outcome that they do not show. Plans
            take it to be the worst landmark.
    """

    costly: ClassVar[bool] = True
    # One cache line of float32.
    batch: ClassVar[int] = 16

    landmarks: Landmarks
    successors: Int[Array, "W A S"]
    probabilities: Float[Array, "W A S"]
    features: Float[Array, "A S d"]
    novelty: Float[Array, "A S"]
    allowed: Bool[Array, "A S"] | None
    starts: Int[Array, "n"]
    horizon: int = static()
    generic: GenericFeatures | None = None
    spaces: Any = None
    offset: Float[Array, "1 d"] | None = None
    unseen: Float[Array, "A S"] | None = None

    @property
    def actions(self) -> int:
        return len(self.features)

    @property
    def dimension(self) -> int:
        return self.features.shape[-1]

    @property
    def observation_size(self) -> int:
        return len(self.landmarks.centre)

    @kernel()
    def feature_scale(self) -> Float[Array, "d"]:
        # Adding the offset back would round what varies.
        steps = dataclasses.replace(self, offset=None).visited()
        return step_units(self.generic, steps, self.horizon)

    def describe(self, world: Any, episodes: Trajectory) -> Trajectory:
        return described(self.generic, world, episodes)

    def visited(self) -> Visited:
        used = self.landmarks.used & (True if self.allowed is None else self.allowed)
        seen = jnp.broadcast_to(used, self.novelty.shape).T
        return Visited(self.landmarks.points, self._whole_features.swapaxes(0, 1), seen)

    def mapped(self, function: Callable[[Array], Array]) -> "LandmarkModel":
        return dataclasses.replace(self, features=function(self._whole_features), offset=None)

    @property
    def _whole_features(self) -> Float[Array, "A S d"]:
        return self.features if self.offset is None else self.features + self.offset

    @property
    def running(self) -> Bool[Array, "S"]:
        return self.landmarks.used

    @kernel()
    def plan(self, theta: Float[Array, "d"], temperature: Array | None = None) -> Policy:
        return take(self.policies(self._rewards(theta[None]), temperature), 0)

    @kernel()
    def plans(self, thetas: Float[Array, "B d"]) -> Policy:
        return self.policies(self._rewards(thetas))

    def policies(
        self, rewards: Float[Array, "A S B"], temperature: Array | None = None
    ) -> LandmarkPolicy:
        """The optimal policies of any rewards, by value iteration."""
        allowed = None if self.allowed is None else self.allowed.T

        def policy(advantages: Array) -> LandmarkPolicy:
            parts = (self.landmarks, advantages, allowed, self.horizon, temperature)
            return LandmarkPolicy(*parts, spaces=self.spaces)

        return jax.vmap(policy)(self._advantages(rewards, temperature))

    @kernel()
    def optimal_features(self, thetas: Float[Array, "B d"]) -> Float[Array, "B d"]:
        def totals(advantages: Float[Array, "T S A"]) -> Float[Array, "d"]:
            def distribution(step: Array, state: Array) -> Array:
                allowed = None if self.allowed is None else self.allowed[:, state]
                return choose(advantages[stage_at(self.horizon, step), state], None, allowed)[1]

            actions, states, weights = self._walk(distribution)
            visits = jnp.zeros_like(self.novelty).at[actions, states].add(weights)
            return jnp.tensordot(visits, self.features, 2)

        return in_chunks(
            lambda some: jax.vmap(totals)(self._advantages(self._rewards(some), None)),
            thetas,
            self.batch,
        )

    @kernel()
    def policy_features(self, policy: Policy) -> Float[Array, "H d"]:
        actions, states, weights = self._walk_of(policy)
        return jnp.einsum("hw,hwd->hd", weights, self.features[actions, states])

    def covered_steps(self, policy: Policy) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """A policy's expected steps before any `unseen` outcome, and in all."""
        assert self.unseen is not None
        actions, states, weights = self._walk_of(policy)
        shown = jnp.cumprod(1 - self.unseen[actions, states], 0)
        return weights[0].sum() + jnp.sum(weights[1:] * shown[:-1]), weights.sum()

    def _walk_of(self, policy: Policy) -> tuple[Array, Array, Array]:
        points = self.landmarks.points
        return self._walk(lambda step, state: policy.distribution(None, step, points[state], None))

    def _rewards(self, thetas: Float[Array, "B d"]) -> Float[Array, "A S B"]:
        if thetas.ndim != 2:
            raise ValueError('landmarks take one reward for all steps: use planner="ridge"')
        return self.features @ thetas.T

    def _advantages(
        self, rewards: Float[Array, "A S B"], temperature: Array | None
    ) -> Float[Array, "B T S A"]:
        chex.assert_equal_shape_prefix([rewards, self.novelty], 2)
        model, rewards, temperature = jax.lax.stop_gradient((self, rewards, temperature))
        allowed = None if model.allowed is None else model.allowed[..., None]

        def scores(values: Float[Array, "S B"]) -> Float[Array, "A S B"]:
            terms = (
                probabilities[..., None]
                * values.at[successors].get(mode="promise_in_bounds", wrap_negative_indices=False)
                for probabilities, successors in zip(
                    model.probabilities, model.successors, strict=True
                )
            )
            later = functools.reduce(jnp.add, terms)
            if model.unseen is not None:
                worst = values.min(0, where=model.running[:, None], initial=jnp.inf)
                # An unseen step may also end the episode, where any does.
                ends = (model.probabilities.sum(0) < 0.5) & model.running & (model.unseen < 1)
                worst = jnp.where(ends.any(), jnp.minimum(worst, 0), worst)
                later += model.unseen[..., None] * (worst - later)
            return rewards + DISCOUNT * later

        # The loops carry values and not scores, or XLA would repeat the maximum in every gather.
        def backup(_: Array, later: Float[Array, "S B"]) -> Array:
            if temperature is None:
                return functools.reduce(jnp.maximum, restricted(scores(later), allowed))
            return choose(scores(later), temperature, allowed)[0]

        def advance(later: Array, steps: Array) -> tuple[Array, Array]:
            later = jax.lax.fori_loop(0, steps, backup, later)
            now = scores(later)
            return later, now - restricted(now, allowed).max(0)

        gaps = jnp.diff(stages(self.horizon), prepend=1)
        kept = jax.lax.scan(advance, jnp.zeros_like(rewards[0]), gaps)[1]
        return kept.transpose(3, 0, 2, 1)

    def _walk(self, distribution: Callable[[Array, Array], Array]) -> tuple[Array, Array, Array]:
        """The actions, landmarks and weights `[H, WALKS]` of walks whose noise is always the same.

        A walk never ends: its weight falls by the chance that it would have.
        """

        def advance(step: Array, state: Array, weight: Array, noise: Array) -> tuple[Any, Any]:
            action = draw(distribution(step, state), noise[0])
            chances = self.probabilities[:, action, state]
            successor = self.successors[draw(chances, noise[1]), action, state]
            return (successor, weight * chances.sum()), (action, state, weight)

        noise = jax.random.uniform(jax.random.key(0), (self.horizon, WALKS, 2), jnp.float32)
        return jax.lax.scan(
            lambda now, inputs: jax.vmap(advance, (None, 0, 0, 0))(inputs[0], *now, inputs[1]),
            (jnp.resize(self.starts, (WALKS,)), jnp.full(WALKS, 1 / WALKS, float)),
            (jnp.arange(self.horizon), noise),
        )[1]
