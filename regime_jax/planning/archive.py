"""What policy search has in the place of a model: the policies it tried, and their episodes."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from regime_jax._core.centring import nearest_zero
from regime_jax._core.tracing import kernel, record, take
from regime_jax.interfaces import Trajectory, Visited
from regime_jax.mdp.controllers import Controller
from regime_jax.mdp.generic import GenericFeatures, described, step_units

# This many of its steps stand for them all, in a picture or a unit.
SAMPLED_STEPS = 4096


@record
class Archive:
    """A `Model` whose plan for a reward is the policy whose episode earned most under it.

    Attributes:
        features: each episode's, less the `offset` that they all have at each step.
        generic: the reward features, if the world has none.
    """

    costly: ClassVar[bool] = True
    # Its plans cost nothing, but their episodes come out of the search's steps.
    batch: ClassVar[int] = 4

    policies: Controller
    observations: Float[Array, "P H n"]
    features: Float[Array, "P H d"]
    active: Bool[Array, "P H"]
    offset: Float[Array, "H d"] | None
    generic: GenericFeatures | None

    @staticmethod
    @kernel()
    def of(
        policies: Controller, episodes: Trajectory, generic: GenericFeatures | None
    ) -> "Archive":
        """The archive of episodes whose states are their observations."""
        episodes = described(generic, None, episodes)
        offset = nearest_zero(episodes.features, 0)[0] if generic is None else None
        parts = episodes.states[:, :-1], episodes.less(offset), episodes.active
        return Archive(policies, *parts, offset, generic)

    @property
    def horizon(self) -> int:
        return self.policies.horizon

    @property
    def dimension(self) -> int:
        return self.features.shape[-1]

    @property
    def observation_size(self) -> int:
        return self.observations.shape[-1]

    @property
    def spaces(self) -> Any:
        return self.policies.spaces

    @kernel()
    def feature_scale(self) -> Float[Array, "d"]:
        # Adding the offset back would round what varies.
        steps = dataclasses.replace(self, offset=None).visited()
        return step_units(self.generic, steps, self.horizon)

    def describe(self, world: Any, episodes: Trajectory) -> Trajectory:
        return described(self.generic, world, episodes)

    @kernel()
    def visited(self) -> Visited:
        count = min(SAMPLED_STEPS, self.active.size)
        steps = jnp.flatnonzero(self.active, size=self.active.size)
        rows = steps[(jnp.arange(count) / count * self.active.sum()).astype(int)]
        index = jnp.divmod(rows, self.horizon)
        features = self._whole_features[index][:, None]
        return Visited(self.observations[index], features, jnp.ones((count, 1), bool))

    def mapped(self, function: Callable[[Array], Array]) -> "Archive":
        features = function(self._whole_features) * self.active[..., None]
        return dataclasses.replace(self, features=features, offset=None)

    @kernel()
    def plan(self, theta: Float[Array, "d"], temperature: Array | None = None) -> Controller:
        return take(self.plans(theta[None]), 0)

    @kernel()
    def plans(self, thetas: Float[Array, "B d"]) -> Controller:
        best = take(self.policies, self._returns(thetas).argmax(1))
        return dataclasses.replace(best, random=best.random | ~thetas.any(1))

    @kernel()
    def optimal_features(self, thetas: Float[Array, "B d"]) -> Float[Array, "B d"]:
        return self.features.sum(1)[self._returns(thetas).argmax(1)]

    @kernel()
    def policy_features(self, policy: Any) -> Float[Array, "H d"]:
        """The mean over the policy's episodes, which is NaN for a policy that has none here."""
        same = (self.policies.weights == policy.weights).all(1) & ~self.policies.random
        same = jnp.where(policy.random, self.policies.random, same)
        return jnp.tensordot(same / same.sum(), self.features, 1)

    @property
    def _whole_features(self) -> Float[Array, "P H d"]:
        return self.features if self.offset is None else self.features + self.offset

    def _returns(self, thetas: Float[Array, "B d"]) -> Float[Array, "B P"]:
        if thetas.ndim != 2:
            raise ValueError("policy search takes one reward for all steps")
        returns = jax.lax.stop_gradient(thetas @ self.features.sum(1).T)
        return jnp.where(jnp.isfinite(returns), returns, -jnp.inf)
