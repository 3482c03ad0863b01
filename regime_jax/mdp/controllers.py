"""The policies that policy search tunes: linear in the observation, plus a small hidden layer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from regime_jax._core import checks
from regime_jax._core.tracing import as_vector, record, static

# Up to this horizon each step has its own biases, so that any sequence of actions is a policy.
TIMED = 16


@record
class Controller:
    """A deterministic policy for any observation. It gives an action's entries, or its number.

    Its methods take batches, and work on NumPy's arrays as on JAX's, so that a process that steps
    a Python environment need not call JAX.

    Attributes:
        weights: all of them, scaled so that a change of 1 in each moves an output by about 1.
        centre: with `spread`, standardises the observation.
        random: it ignores its weights, and acts uniformly at random.
        bounds: the lowest and highest entries of a continuous action, or None for a numbered one.
        outputs: the entries of an action, or the actions that it scores.
        spaces: translates a Python environment's observations and actions.
    """

    weights: Float[Array, "*batch P"]
    centre: Float[Array, "*batch n"]
    spread: Float[Array, "*batch n"]
    random: Bool[Array, "*batch"]
    bounds: Float[Array, "*batch 2 m"] | None
    outputs: int = static()
    hidden: int = static()
    horizon: int = static()
    spaces: Any = None

    @staticmethod
    def uniform(world: Any, hidden: int = 0) -> "Controller":
        """The policy that acts at random in a world. Its weights are 0."""
        size, bounds = world.observation_size, world.bounds
        outputs = world.actions if bounds is None else len(bounds[0])
        rows = size + (world.horizon if world.horizon <= TIMED else 1)
        return Controller(
            jnp.zeros(rows * (outputs + hidden) + hidden * outputs),
            jnp.zeros(size),
            jnp.ones(size),
            jnp.ones((), bool),
            None if bounds is None else jnp.asarray(bounds, float),
            outputs,
            hidden,
            world.horizon,
            world.spaces,
        )

    def layers(self) -> tuple[Any, Any, Any]:
        """The weights on the observation, the biases by step, and those on the hidden layer."""
        batch, size = self.weights.shape[:-1], self.centre.shape[-1]
        split = self.weights.shape[-1] - self.hidden * self.outputs
        first = self.weights[..., :split].reshape(*batch, -1, self.outputs + self.hidden)
        second = self.weights[..., split:].reshape(*batch, self.hidden, self.outputs)
        return first[..., :size, :], first[..., size:, :], second

    def act(self, observation: Any, step: Any, allowed: Any, uniforms: Any, xp: Any = jnp) -> Any:
        """The action, given one uniform draw for each output. `xp` is NumPy or `jax.numpy`."""
        slopes, biases, second = self.layers()
        inputs = (observation - self.centre) / self.spread
        sums = (inputs[..., None, :] @ slopes)[..., 0, :] * self._gain
        sums += biases[..., step % biases.shape[-2], :] * self._bias_gain
        scores = sums[..., : self.outputs]
        if self.hidden:
            units = xp.tanh(sums[..., None, self.outputs :])
            scores = scores + (units @ second)[..., 0, :] * self.hidden**-0.5
        scores = xp.where(self.random[..., None], 2 * uniforms - 1, scores)
        if self.bounds is None:
            return (scores if allowed is None else xp.where(allowed, scores, -np.inf)).argmax(-1)
        low, high = self.bounds[..., 0, :], self.bounds[..., 1, :]
        return xp.minimum(xp.maximum(low + (high - low) * (scores + 1) / 2, low), high)

    def distribution(self, world: Any, step: Array, state: Any, allowed: Array | None) -> Array:
        if self.bounds is not None:
            raise ValueError("this policy's actions are continuous, so they have no probabilities")
        point = state if world is None else world.observe(state)
        open_ = jnp.ones(self.outputs) if allowed is None else allowed.astype(float)
        best = jax.nn.one_hot(self.act(point, step, allowed, open_), self.outputs)
        return jnp.where(self.random, open_ / open_.sum(), best)

    def restandardised(self, centre: Float[Array, "n"], spread: Float[Array, "n"]) -> "Controller":
        """The same behaviour, with its weights on observations that are standardised anew."""
        slopes, biases, second = self.layers()
        shift = ((centre - self.centre) / self.spread)[..., None, :] @ slopes
        biases = biases + shift * self._gain / self._bias_gain
        parts = (slopes * (spread / self.spread)[..., None], biases, second)
        flat = [jax.lax.collapse(part, part.ndim - 2) for part in parts]
        centre, spread = (jnp.broadcast_to(x, self.centre.shape) for x in (centre, spread))
        return dataclasses.replace(
            self, weights=jnp.concatenate(flat, -1), centre=centre, spread=spread
        )

    def __call__(
        self, observation: Any, step: int = 0, *, action_mask: ArrayLike | None = None
    ) -> Any:
        """The action, in the form that the environment's `step` takes."""
        checks.step(step, self.horizon)
        if self.spaces is None:
            point = np.asarray(as_vector(observation))
        else:
            point = self.spaces.state(observation)
        checks.shape("the observation", point, {"[n]": self.centre.shape})
        checks.require("the observation", point, np.isfinite, "it must be finite")
        allowed = None if action_mask is None else np.asarray(action_mask, bool)
        middle = np.full(self.outputs, 0.5)
        action = jax.tree.map(np.asarray, self).act(point, step, allowed, middle, np)
        action = int(action) if self.bounds is None else action
        return action if self.spaces is None else self.spaces.action(action)

    def checked(self, world: Any) -> "Controller":
        own = self.horizon, self.outputs, len(self.centre)
        bounds = getattr(world, "bounds", None)
        outputs = world.actions if bounds is None else len(bounds[0])
        given = world.horizon, outputs, getattr(world, "observation_size", None)
        if own != given or (bounds is None) != (self.bounds is None):
            raise ValueError(
                f"the policy has (H, outputs, observation size) = {own}, but its world has {given}"
            )
        return self

    @property
    def _gain(self) -> float:
        return self.centre.shape[-1] ** -0.5

    @property
    def _bias_gain(self) -> float:
        """A bias that all steps share counts as one more entry of the observation."""
        return 1.0 if self.horizon <= TIMED else self._gain
