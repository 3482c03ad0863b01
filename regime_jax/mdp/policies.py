"""Policies, and the rule that turns action values into probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, public, record
from regime_jax.interfaces import Policy, World
from regime_jax.mdp.controllers import Controller
from regime_jax.mdp.dynamics import linear_scores


def choose(
    scores: Float[Array, "A *states"],
    temperature: Float[Array, ""] | None = None,
    allowed: Bool[Array, "A *states"] | None = None,
    size: Float[Array, "A *states"] | None = None,
) -> tuple[Float[Array, "*states"], Float[Array, "A *states"]]:
    """The states' values and the action probabilities: greedy, or soft above temperature 0.

    Actions that are equal up to rounding share the probability, so that no choice hangs on the
    order of a sum and a zero reward gives the uniform policy. `size` is that of the terms that were
    summed, and by default the best score's.
    """
    best = restricted(scores, allowed).max(0)
    rounding = 8 * jnp.finfo(best.dtype).eps * (jnp.abs(best) if size is None else size)
    tied = restricted(scores, allowed) >= best - rounding
    greedy = tied.astype(best.dtype) * (1 / tied.astype(best.dtype).sum(0))
    if temperature is None:
        return best, greedy
    soft = temperature > 0
    heat = jnp.where(soft, temperature, 1)
    peak = jax.lax.stop_gradient(best)
    weights = jnp.exp(restricted((scores - peak) / heat, allowed))
    total = weights.sum(0)
    values = peak + heat * jnp.log(total)
    return jnp.where(soft, values, best), jnp.where(soft, weights / total, greedy)


def restricted(scores: Float[Array, "A *states"], allowed: Array | None) -> Array:
    """The scores, with −∞ for each action that is not allowed."""
    return scores if allowed is None else jnp.where(allowed, scores, -jnp.inf)


class Acting:
    """Makes a policy a function of one observation."""

    spaces: Any = None

    @public
    def __call__(
        self,
        observation: Any,
        step: int = 0,
        *,
        action_mask: ArrayLike | None = None,
        world: World | None = None,
    ) -> Any:
        """The most probable action, in the form that the environment's `step` takes.

        Args:
            observation: as the environment gives it.
            step: counted from 0.
            action_mask: the environment's `info["action_mask"]`, if it has one.
            world: only for a policy that is linear in a world's features, which it does not hold.
        """
        checks.step(step, self.horizon)
        spaces = world.spaces if isinstance(self, Linear) and world is not None else self.spaces
        state = self.state(observation if spaces is None else spaces.state(observation))
        allowed = None if action_mask is None else np.asarray(action_mask, bool)
        action = int(
            _most_probable(self, world if isinstance(self, Linear) else None, step, state, allowed)
        )
        return action if spaces is None else spaces.action(action)

    @property
    def horizon(self) -> int:
        raise NotImplementedError

    def state(self, observation: Any) -> Any:
        """The observation as `distribution` takes it, or an error if it does not fit."""
        return observation


@kernel()
def _most_probable(policy: Any, world: Any, step: Any, state: Any, allowed: Any) -> Array:
    """Of tied actions, the one that stays best as time runs out, since the rest only put it off."""
    now = policy.distribution(world, step, state, allowed)
    if not isinstance(policy, TabularPolicy):
        return now.argmax()
    later = (jnp.arange(policy.horizon) >= step).astype(now.dtype) @ policy.probabilities[:, state]
    return jnp.where(now == now.max(), later, -1).argmax()


@record
class TabularPolicy(Acting):
    """The probability of each action, at each step and state.

    `spaces` translates a Python environment's observations and actions.
    """

    probabilities: Float[Array, "H S A"]
    spaces: Any = None

    @property
    def horizon(self) -> int:
        return len(self.probabilities)

    def state(self, observation: Any) -> Array:
        state = checks.indices("the observation", observation, self.probabilities.shape[1])
        checks.shape("the observation", state, {"a state's number": ()})
        return state

    def distribution(self, world: Any, step: Array, state: Any, allowed: Array | None) -> Array:
        row = self.probabilities[step, state]
        if allowed is None:
            return row
        row = jnp.where((row * allowed).any(), row, 1) * allowed
        return row / row.sum()

    def table(self, mdp: Any) -> Float[Array, "H A S"]:
        return jnp.swapaxes(self.probabilities, 1, 2)

    def checked(self, world: Any) -> "TabularPolicy":
        if world.continuous:
            raise ValueError("a TabularPolicy cannot act on a simulator's continuous states")
        table = checks.floats("policy.probabilities", self.probabilities)
        sizes = (world.horizon, world.states, world.actions)
        checks.shape("policy.probabilities", table, {"[H, S, A]": sizes})
        checks.distributions("policy.probabilities", table)
        return TabularPolicy(table, self.spaces)


class Linear(Acting):
    """A policy that scores actions by weights[h]·φ(s,a), where φ is the world's basis."""

    weights: Float[Array, "H r"]

    def choose(self, scores: Array, allowed: Array | None) -> Float[Array, "A *states"]:
        raise NotImplementedError

    def scores(self, step: Array, basis: Float[Array, "n r"]) -> Float[Array, "n"]:
        return basis @ self.weights[step]

    @property
    def horizon(self) -> int:
        return len(self.weights)

    def distribution(self, world: Any, step: Array, state: Any, allowed: Array | None) -> Array:
        if world is None:
            raise ValueError("this policy is linear in a world's features: call it with world=mdp")
        scores = self.scores(step, world.basis_at(state, step))
        return self.choose(scores, world.allowed_at(state) if allowed is None else allowed)

    def table(self, mdp: Any) -> Float[Array, "H A S"]:
        return jax.vmap(self.choose, (0, None))(linear_scores(self.weights, mdp.basis), mdp.allowed)

    def checked(self, world: Any) -> Any:
        weights = checks.finite("policy.weights", self.weights)
        sizes = world.horizon, world.basis_size
        checks.shape("policy.weights", weights, {"[H, d + extra basis]": sizes})
        return type(self)(**vars(self) | {"weights": weights})


@record
class LogLinearPolicy(Linear):
    """π_h(a|s) ∝ exp(weights[h]·φ(s,a)), the class of section B.1."""

    weights: Float[Array, "H d"]

    def choose(self, scores: Array, allowed: Array | None) -> Float[Array, "A *states"]:
        return jax.nn.softmax(restricted(scores, allowed), 0)


@record
class LinearPolicy(Linear):
    """Greedy in weights[h]·φ(s,a), or soft at a temperature. It acts on any state."""

    weights: Float[Array, "H d"]
    temperature: Float[Array, ""] | None = None

    def choose(self, scores: Array, allowed: Array | None) -> Float[Array, "A *states"]:
        return choose(scores, self.temperature, allowed)[1]


@public
def uniform_policy(mdp: Any) -> Any:
    """Uniformly random actions, among those that are allowed."""
    if not mdp.actions:
        return Controller.uniform(mdp)
    return LogLinearPolicy(jnp.zeros((mdp.horizon, mdp.basis_size)))


def checked_policy(world: Any, policy: Any) -> Policy:
    """The policy with float arrays, if it fits the world."""
    if not isinstance(policy, Acting | Controller):
        raise ValueError(
            "policy must be a result of plan, a TabularPolicy, a LogLinearPolicy or a "
            f"LinearPolicy, not {type(policy).__name__}"
        )
    return policy.checked(world)  # type: ignore[union-attr]
