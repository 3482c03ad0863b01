"""Tasks from JAX environments in the style of gymnax and of Brax. Neither library is imported."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt

from regime_jax._core.tracing import as_vector, public
from regime_jax.pipeline.task import Task
from regime_jax.worlds.simulator import simulator

Features = Callable[[Float[Array, "n"], Array], Float[Array, "d"]]


class Wrapped(NamedTuple):
    """An environment's state. It holds the next step's key, so that a teacher can take that step
    again for its reward, which the learner is not given."""

    observation: Float[Array, "n"]
    done: Bool[Array, ""]
    key: UInt[Array, "words"]
    leaves: list[Array]


@public
def from_gymnax(
    env: Any, params: Any = None, *, horizon: int | None = None, features: Features | None = None
) -> Task:
    """A task whose true reward is that of an environment with gymnax's methods.

    Args:
        env: with `reset(key, params)`, `step(key, state, action, params)` and `action_space`.
        params: by default `env.default_params`.
        horizon: by default `params.max_steps_in_episode`.
        features: `(observation, action) -> [d]`. By default generic ones.
    """
    _require(env, "gymnax", "reset", "step", "action_space")
    params = getattr(env, "default_params", None) if params is None else params
    space = env.action_space(params)
    numbered = hasattr(space, "n")

    def step(key: PRNGKeyArray, state: Any, action: Array) -> tuple[Any, ...]:
        action = action if numbered else action.reshape(space.shape)
        observation, state, reward, *ends, _ = env.step(key, state, action, params)
        return observation, state, reward, jnp.array(ends).any()

    if numbered:
        actions = int(space.n)
    else:
        actions = [np.broadcast_to(end, space.shape).ravel() for end in (space.low, space.high)]  # type: ignore[assignment]
    if horizon is None and not hasattr(params, "max_steps_in_episode"):
        raise ValueError("this environment's params have no max_steps_in_episode: give horizon=")
    horizon = int(params.max_steps_in_episode) if horizon is None else horizon
    return _task(lambda key: env.reset(key, params), step, actions, horizon, features)


@public
def from_brax(env: Any, *, horizon: int = 1000, features: Features | None = None) -> Task:
    """A task whose true reward is that of an environment with Brax's methods.

    Args:
        env: with `reset(key)`, `step(state, action)` and `action_size`, and no batch of its own.
            Its states have `obs`, `reward` and `done`, and its actions lie between −1 and 1.
        horizon: the steps of an episode.
        features: `(observation, action) -> [d]`. By default generic ones.
    """
    _require(env, "Brax", "reset", "step", "action_size")

    def reset(key: PRNGKeyArray) -> tuple[Any, Any]:
        state = env.reset(key)
        return state.obs, _unpaid(state)

    def step(key: PRNGKeyArray, state: Any, action: Array) -> tuple[Any, ...]:
        state = env.step(state, action)
        return state.obs, _unpaid(state), state.reward, state.done

    ones = np.ones(env.action_size)
    return _task(reset, step, (-ones, ones), horizon, features)


def _unpaid(state: Any) -> Any:
    """A Brax state with 0 for its reward and that reward's parts, which are not the learner's."""

    def hidden(path: Any, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path)
        paid = name == ".reward" or (name.startswith((".metrics", ".info")) and "reward" in name)
        return jnp.zeros_like(leaf) if paid else leaf

    return jax.tree.map_with_path(hidden, state)


def _require(env: Any, style: str, *names: str) -> None:
    for name in names:
        if not hasattr(env, name):
            raise ValueError(
                f"env must be in the style of {style}, and {type(env).__name__} has no `{name}`"
            )


def _task(
    reset: Callable[..., Any],
    step: Callable[..., Any],
    actions: Any,
    horizon: int,
    features: Features | None,
) -> Task:
    """`reset` gives an observation and a state, and `step` also a reward and whether it is over."""
    # As leaves, since the environment's own classes would not survive `save` and `load`.
    kinds, form = jax.tree.flatten(jax.eval_shape(lambda: reset(jax.random.key(0))[1]))

    def wrapped(key: PRNGKeyArray, observation: Any, state: Any, done: Any) -> Wrapped:
        leaves = [
            jnp.asarray(leaf).astype(kind.dtype).reshape(kind.shape)
            for leaf, kind in zip(jax.tree.leaves(state), kinds, strict=True)
        ]
        done = jnp.asarray(done, bool).reshape(())
        return Wrapped(as_vector(observation), done, jax.random.key_data(key), leaves)

    def first(key: PRNGKeyArray) -> Wrapped:
        for_reset, for_step = jax.random.split(key)
        observation, state = reset(for_reset)
        return wrapped(for_step, observation, state, False)

    def taken(now: Wrapped, action: Array) -> tuple[Any, ...]:
        _, _, key, leaves = now
        return step(jax.random.wrap_key_data(key), jax.tree.unflatten(form, leaves), action)

    def following(key: PRNGKeyArray, now: Wrapped, action: Array) -> Wrapped:
        observation, state, _, done = taken(now, action)
        after = wrapped(key, observation, state, done)
        # These environments start again by themselves, and that start is no part of the episode.
        return after._replace(observation=jnp.where(after.done, now[0], after.observation))

    world = simulator(
        first,
        following,
        features and (lambda now, action: features(now[0], action)),
        actions=actions,
        horizon=horizon,
        terminal=lambda now: now[1],
        observe=lambda now: now[0],
    )
    return Task(world, lambda now, action: jnp.reshape(taken(now, action)[2], ()))
