"""A network as features of a step, on which the linear posterior and every design work unchanged.

The features are the network's linearisation: its derivatives along the few directions of its
weights that change its rewards most. For an ensemble they are the members' rewards.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import in_chunks, kernel, public, record, static, unsaved
from regime_jax.interfaces import Policy, Trajectory, Visited
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.rollouts import Path, episodes_along

# This many steps pass through the network at a time.
CHUNK = 512


def mlp_init(key: PRNGKeyArray, inputs: Float[Array, "n"], hidden: tuple[int, ...]) -> list[Any]:
    """Draw the default network's layers, as pairs of weights and biases."""
    sizes = list(itertools.pairwise((len(inputs), *hidden, 1)))
    drawn = (
        jax.random.normal(each, (before + 1, after))
        for each, (before, after) in zip(jax.random.split(key, len(sizes)), sizes, strict=True)
    )
    return [(layer[1:] * (2 / (len(layer) - 1)) ** 0.5, layer[0] / 2) for layer in drawn]


def mlp_apply(layers: list[Any], inputs: Float[Array, "n"]) -> Float[Array, "1"]:
    for weights, biases in layers[:-1]:
        inputs = jax.nn.gelu(inputs @ weights + biases)
    return inputs @ layers[-1][0] + layers[-1][1]


@record
class Network:
    """A trained network. Called on the inputs of steps, it gives their learned rewards.

    Attributes:
        start: each member's first weights, as one vector.
        scale: the size of each weight's prior.
        shifts: each member's weights are `start + scale * shifts`.
        basis: the directions of `shifts` that are its features, or the mixes of an ensemble.
        centre: with `spread`, standardises the inputs of the default network.
        gain: multiplies its outputs.
        hidden: the default network's layers, or None for the user's `init` and `apply`.
    """

    start: Float[Array, "E P"]
    scale: Float[Array, "P"]
    shifts: Float[Array, "E P"]
    basis: Float[Array, "P k"] | Float[Array, "E k"]
    centre: Float[Array, "n"]
    spread: Float[Array, "n"]
    gain: Float[Array, ""]
    hidden: tuple[int, ...] | None = static()
    init: Callable[..., Any] | None = unsaved()
    apply: Callable[..., Any] | None = unsaved()

    @public
    def __call__(self, inputs: Float[ArrayLike, "*batch n"]) -> Float[Array, "*batch"]:
        inputs = checks.finite("inputs", inputs)
        checks.shape("inputs", inputs, {"[..., n]": (*inputs.shape[:-1], len(self.centre))})
        return self.features(inputs)[..., 0]

    @property
    def ensemble(self) -> bool:
        return len(self.start) > 1

    @property
    def dimension(self) -> int:
        return self.basis.shape[1]

    @property
    def parameters(self) -> Any:
        """The trained parameters in `init`'s form, or a list of them for an ensemble."""
        members = list(map(self.unravel(), self.start + self.scale * self.shifts))
        return members if self.ensemble else members[0]

    def using(self, reward: Any) -> "Network":
        """Give a loaded network the functions of its `NeuralReward`, which a file cannot hold."""
        return dataclasses.replace(self, init=reward.init, apply=reward.apply)

    def drawn(self, key: PRNGKeyArray) -> Any:
        """New parameters."""
        if self.hidden is not None:
            return mlp_init(key, self.centre, self.hidden)
        if self.init is None:
            raise ValueError("a file holds no functions: call .using(NeuralReward(init, apply))")
        return self.init(key, self.centre)

    def unravel(self) -> Callable[[Float[Array, "P"]], Any]:
        """A function from one vector to the parameters. Only their float arrays are trained."""
        leaves, form = jax.tree.flatten(self.drawn(jax.random.key(0)))
        split = ravel_pytree(trained(leaves))[1]

        def unravel(weights: Float[Array, "P"]) -> Any:
            found = iter(split(weights))
            return jax.tree.unflatten(form, (next(found) if trained([x]) else x for x in leaves))

        return unravel

    def reward(self) -> Callable[[Array, Array, Array], Float[Array, "U"]]:
        """A function from a member's start, its shifts and some steps' inputs to their rewards."""
        unravel, apply = self.unravel(), self.apply or mlp_apply

        def rewards(start: Array, shifts: Array, inputs: Float[Array, "U n"]) -> Array:
            parameters = unravel(start + self.scale * shifts)
            found = jax.vmap(lambda x: apply(parameters, x))((inputs - self.centre) / self.spread)
            if jnp.size(found) != len(inputs):
                raise ValueError(f"apply must give one number for a step, not {found.shape[1:]}")
            return self.gain * found.ravel().astype(float)

        return rewards

    @kernel()
    def features(self, inputs: Float[Array, "*batch n"]) -> Float[Array, "*batch k"]:
        rewards = self.reward()

        def some(inputs: Float[Array, "U n"]) -> Float[Array, "U k"]:
            if self.ensemble:
                return (
                    jax.vmap(rewards, (0, 0, None), 1)(self.start, self.shifts, inputs) @ self.basis
                )
            slope = jax.linearize(lambda x: rewards(self.start[0], x, inputs), self.shifts[0])[1]
            return jax.vmap(slope, 1, 1)(self.basis)

        found = in_chunks(some, inputs.reshape(-1, inputs.shape[-1]), CHUNK)
        return found.reshape(*inputs.shape[:-1], self.dimension)

    def along(self, thetas: Float[Array, "L k"]) -> "Network":
        """The network whose features are the rewards of these weights."""
        return dataclasses.replace(self, basis=self.basis @ thetas.T)


def trained(leaves: list[Any]) -> list[Array]:
    return [x for x in leaves if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)]


def inputs_of(model: Any, features: Float[Array, "*batch d"]) -> Float[Array, "*batch n"]:
    """What a network sees of steps: their features or, if those are generic, what they are of."""
    generic = getattr(model, "generic", None)
    return features if generic is None else generic.plain(features)


@record
class Embedded:
    """A `Model` with a network's features in the place of its own."""

    offset: ClassVar[None] = None

    model: Any
    network: Network

    @staticmethod
    @kernel()
    def of(model: Any, network: Network) -> "Embedded":
        return Embedded(
            model.mapped(lambda rows: network.features(inputs_of(model, rows))), network
        )

    def __getattr__(self, name: str) -> Any:
        # Designs and checks read a model's sizes and tables.
        return getattr(object.__getattribute__(self, "model"), name)

    @property
    def costly(self) -> bool:
        return self.model.costly

    @property
    def horizon(self) -> int:
        return self.model.horizon

    @property
    def dimension(self) -> int:
        return self.network.dimension

    @property
    def batch(self) -> int:
        return self.model.batch

    def feature_scale(self) -> Float[Array, "k"]:
        """The basis sizes the features as the network's prior does."""
        return jnp.ones(self.dimension)

    def describe(self, world: Any, episodes: Trajectory) -> Trajectory:
        if isinstance(world, MDP):
            # The table has every step's features already.
            path = Path(episodes.states, episodes.actions, None)
            features = episodes_along(self.model, path).features
        else:
            inputs = inputs_of(self.model, self.model.describe(world, episodes).features)
            features = self.network.features(inputs) * episodes.active[..., None]
        return dataclasses.replace(episodes, features=features, remainder=None)

    def visited(self) -> Visited:
        return self.model.visited()

    def plan(self, theta: Float[Array, "k"], temperature: Array | None = None) -> Policy:
        return self.model.plan(theta, temperature)

    def plans(self, thetas: Float[Array, "B k"]) -> Policy:
        return self.model.plans(thetas)

    def optimal_features(self, thetas: Float[Array, "B k"]) -> Float[Array, "B k"]:
        return self.model.optimal_features(thetas)

    def policy_features(self, policy: Policy) -> Float[Array, "H k"]:
        return self.model.policy_features(policy)


def embedded(network: Network | None, model: Any) -> Any:
    """The model in the features that the reward is linear in."""
    return model if network is None else Embedded.of(model, network)


def along(network: Network | None, model: Any, thetas: Float[Array, "L d"]) -> tuple[Any, Array]:
    """A model and weights that give these rewards. A network then computes only L features."""
    if network is None:
        return model, thetas
    return Embedded.of(model, network.along(thetas)), jnp.eye(len(thetas))
