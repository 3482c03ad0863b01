"""Running policies in an environment."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, numbered_keys, record
from regime_jax.mdp.dynamics import at, cumulative, draw
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import Policy, checked_policy, probabilities_at
from regime_jax.mdp.simulator import Environment, Simulator, checked_environment


@record
class Trajectory:
    """An episode, or a batch of them.

    `features` are those of what happened. `active` is false, and they are zero, after the end.
    """

    states: PyTree[Shaped[Array, "*batch H+1"]]
    actions: Int[Array, "*batch H"]
    features: Float[Array, "*batch H d"]
    active: Bool[Array, "*batch H"]

    def totals(self, per_step: bool = False) -> Float[Array, "*batch d"]:
        """φ(τ): the features summed over the steps, or stacked if the reward is per step."""
        return self.features if per_step else self.features.sum(-2)


class Noise(NamedTuple):
    """An episode's random draws. They are made up front, where they vectorise."""

    actions: Float[Array, "H"]
    world: Array


# (step, state) -> the probability of each action
Actor = Callable[[Array, Any], Float[Array, "A"]]
Roller = Callable[[Noise, Actor], Trajectory]


def episode_noise(key: PRNGKeyArray, environment: Environment) -> Noise:
    # float32 in either precision, so that a seed means the same episode in both.
    uniforms = jax.random.uniform(key, (2, environment.horizon + 1), jnp.float32)
    if isinstance(environment, MDP):
        return Noise(uniforms[0, 1:], uniforms[1])
    keys = numbered_keys(key, environment.horizon + 1, start=uniforms.size)
    return Noise(uniforms[0, 1:], keys)


def roller(environment: Environment) -> Roller:
    """A function that runs one episode. Make it outside any loop: it prepares sampling tables."""
    if isinstance(environment, Simulator):
        return functools.partial(_simulate, environment)
    mdp = environment
    sample, start = mdp.dynamics.sampler(mdp.basis), cumulative(mdp.initial)
    steps = jnp.arange(mdp.horizon)

    def features(step: Array, outcome: Array, action: Array, state: Array) -> Array:
        if mdp.outcome_table is None:
            return at(mdp.feature_table, step, slice(None), action, state)
        return at(mdp.outcome_table, step, slice(None), outcome, action, state)

    def roll(noise: Noise, actor: Actor) -> Trajectory:
        def advance(state: Array, inputs: tuple) -> tuple[Array, Array]:
            step, for_action, for_world = inputs
            action = draw(cumulative(actor(step, state)), for_action)
            successor, outcome = sample(step, action, state, for_world)
            return successor, jnp.stack([outcome, action, state])

        last, path = jax.lax.scan(
            advance, draw(start, noise.world[0]), (steps, noise.actions, noise.world[1:])
        )
        outcomes, actions, states = path.T
        active = jnp.ones(mdp.horizon, bool) if mdp.terminal is None else ~mdp.terminal[states]
        seen = jax.vmap(features)(steps, outcomes, actions, states)
        return Trajectory(jnp.append(states, last), actions, seen, active)

    return roll


def _simulate(simulator: Simulator, noise: Noise, actor: Actor) -> Trajectory:
    def advance(state: Any, inputs: tuple[Array, ...]) -> tuple[Any, tuple[Any, ...]]:
        step, for_action, key = inputs
        action = draw(cumulative(actor(step, state)), for_action)
        active = ~simulator.ended(state)
        moved = simulator.step(key, state, action)
        successor = jax.tree.map(lambda new, old: jnp.where(active, new, old), moved, state)
        seen = jnp.where(active, simulator.features(state, action), 0).astype(float)
        return successor, (state, action, seen, active)

    first = jax.tree.map(jnp.asarray, simulator.reset(noise.world[0]))
    inputs = (jnp.arange(simulator.horizon), noise.actions, noise.world[1:])
    last, (states, actions, seen, active) = jax.lax.scan(advance, first, inputs)
    states = jax.tree.map(lambda most, end: jnp.concatenate([most, end[None]]), states, last)
    return Trajectory(states, actions, seen, active)


def follow(roll: Roller, key: PRNGKeyArray, environment: Environment, policy: Policy) -> Trajectory:
    actor = functools.partial(probabilities_at, environment, policy)
    return roll(episode_noise(key, environment), actor)


def rollout(
    key: PRNGKeyArray, mdp: Environment, policy: Policy, *, episodes: int | None = None
) -> Trajectory:
    """Run a policy once, or `episodes` times along a leading axis."""
    checked_environment(mdp)
    if episodes is not None:
        episodes = checks.count("episodes", episodes)
        checks.storage(f"{episodes:,} episodes", episodes, mdp.horizon, mdp.dimension + 4)
    return _rollout(checks.key(key), mdp, checked_policy(mdp, policy), episodes)


@kernel("episodes")
def _rollout(
    key: PRNGKeyArray, environment: Environment, policy: Policy, episodes: int | None
) -> Trajectory:
    run = functools.partial(follow, roller(environment), environment=environment, policy=policy)
    return run(key) if episodes is None else jax.vmap(run)(numbered_keys(key, episodes))
