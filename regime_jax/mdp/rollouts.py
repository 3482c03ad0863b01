"""Running policies in a world."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.distinct import distinct_rows
from regime_jax._core.tracing import (
    Arguments,
    T,
    in_chunks,
    kernel,
    leading,
    merged,
    numbered_keys,
    public,
    record,
    take,
    transposed,
)
from regime_jax.interfaces import Model, OptimalFor, Policy, Trajectory, World
from regime_jax.mdp.passes import table_size
from regime_jax.mdp.policies import TabularPolicy, checked_policy
from regime_jax.mdp.sampling import bisect, cumulative, draw

if TYPE_CHECKING:
    from regime_jax.mdp.finite import MDP

# Plans of up to this many numbers in all are held at once.
HELD = 2**22
# Otherwise each batch of plans runs up to this many episodes for each of its plans.
WINDOW = 16


class Noise(NamedTuple):
    """An episode's uniform draws for its actions, and what its world draws from."""

    actions: Float[Array, "H *m"]
    world: Array


Roller = Callable[[Any, Policy], Trajectory]


def uniform_noise(key: PRNGKeyArray, horizon: int) -> Noise:
    # float32 in either precision, so that a seed means the same episode in both.
    # Drawn flat, which is several times as fast under `vmap`.
    uniforms = jax.random.uniform(key, (2 * horizon + 2,), jnp.float32)
    return Noise(uniforms[1 : horizon + 1], uniforms[horizon + 1 :])


class Traced:
    """A world that is written in JAX, so that a batch of episodes is a `vmap` of one."""

    traced: ClassVar[bool] = True
    live: ClassVar[bool] = True

    def run(self: Any, keys: Key[Array, "R M"], policies: Policy) -> Trajectory:
        roll = self.roller()
        each = jax.vmap(lambda key, policy: roll(self.noise(key), policy))
        return jax.vmap(each, (0, None))(keys, policies)


def single_roller(world: World) -> Roller:
    """The roller of a world that runs in Python, whose noise is a key."""
    return lambda key, policy: take(world.run(*_as_batch(key, policy)), (0, 0))


@kernel()
def _as_batch(key: PRNGKeyArray, policy: Policy) -> tuple[Key[Array, "1 1"], Policy]:
    return key[None, None], take(policy, None)


class Path(NamedTuple):
    """An episode of a finite MDP without its features, and the outcomes that decide them."""

    states: Int[Array, "*batch H+1"]
    actions: Int[Array, "*batch H"]
    outcomes: Int[Array, "*batch H"] | None


def path_roller(mdp: "MDP") -> Callable[[Noise, Policy], Path]:
    """A function that runs one episode of a finite MDP, from sampling tables made once."""
    sample, start = mdp.dynamics.sampler(mdp.basis), cumulative(mdp.initial)

    def roll(noise: Noise, policy: Policy) -> Path:
        def advance(state: Array, inputs: tuple) -> tuple[Array, Array]:
            step, for_action, for_world = inputs
            action = draw(policy.distribution(mdp, step, state, None), for_action)
            # One number for the pair, since each further output doubles the time of a step.
            return sample(step, action, state, for_world)[0], state * mdp.actions + action

        steps = jnp.arange(mdp.horizon)
        first = bisect(lambda state: start[state], mdp.states, noise.world[0])
        last, pairs = jax.lax.scan(advance, first, (steps, noise.actions, noise.world[1:]))
        states, actions = pairs // mdp.actions, pairs % mdp.actions
        outcomes = None
        if mdp.outcome_table is not None:
            outcomes = jax.vmap(sample)(steps, actions, states, noise.world[1:])[1]
        return Path(jnp.append(states, last), actions, outcomes)

    return roll


def episodes_along(mdp: "MDP", path: Path) -> Trajectory:
    """Look up the features of a path, or of a batch of paths."""
    states, table = path.states[..., :-1], mdp.feature_table
    index: tuple[Any, ...] = (path.actions, states)
    if mdp.outcome_table is not None:
        table, index = mdp.outcome_table, (path.outcomes, *index)
    seen = jnp.moveaxis(table, 1, -1)[jnp.arange(mdp.horizon) % len(table), *index]
    active = jnp.ones(states.shape, bool) if mdp.terminal is None else ~mdp.terminal[states]
    return with_offset(Trajectory(path.states, path.actions, seen, active), mdp.offset)


def with_offset(episodes: Trajectory, offset: Float[Array, "*steps d"] | None) -> Trajectory:
    """The episodes with an offset added to their features, and what that rounds off kept."""
    if offset is None:
        return episodes
    # XLA may otherwise simplify (x + c) − c to x.
    features = jax.lax.optimization_barrier(episodes.features + offset)
    remainder = jax.lax.stop_gradient(episodes.features - (features - offset))
    return dataclasses.replace(episodes, features=features, remainder=remainder)


def stage(*static: str) -> Callable[[Callable[Arguments, T]], Callable[Arguments, T]]:
    """Make `function(key, world, ...)` one kernel wherever its world and settings can be traced."""

    def decorate(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
        compiled = kernel(*static)(function)

        @functools.wraps(function)
        def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
            traced = all(getattr(argument, "traced", True) for argument in args)
            return (compiled if traced else function)(*args, **kwargs)

        return run

    return decorate


def constant(world: World) -> World:
    """The world, with no gradient through what it is made of."""
    return jax.lax.stop_gradient(world) if world.traced else world


def checked_world(mdp: Any) -> World:
    if not isinstance(mdp, World):
        hint = " Pass its .mdp." if hasattr(mdp, "mdp") else ""
        if isinstance(mdp, str) or hasattr(mdp, "unwrapped"):
            hint = " For Gymnasium, pass envs.from_gymnasium(env).mdp."
        raise ValueError(f"mdp must be an MDP or a simulator, not {type(mdp).__name__}.{hint}")
    return mdp


@public
def rollout(
    key: PRNGKeyArray, mdp: World, policy: Policy, *, episodes: int | None = None
) -> Trajectory:
    """Run a policy once, or `episodes` times along a leading axis."""
    checked_world(mdp)
    if episodes is not None:
        episodes = checks.count("episodes", episodes)
        checks.storage(f"{episodes:,} episodes", episodes, mdp.horizon, mdp.dimension + 4)
    return repeat_policy(checks.key(key), mdp, checked_policy(mdp, policy), episodes)


@stage("episodes")
def repeat_policy(
    key: PRNGKeyArray, world: World, policy: Policy, episodes: int | None
) -> Trajectory:
    keys = key[None] if episodes is None else numbered_keys(key, episodes)
    ran = merged(world.run(keys[:, None], take(policy, None)))
    return take(ran, 0) if episodes is None else ran


def run_policies(
    keys: Key[Array, "R"], world: World, model: Model, policies: Policy | OptimalFor
) -> Trajectory:
    """For each key, one episode of each of M policies: `[R * M]` in all, key by key."""
    count = leading(policies)
    checks.storage(f"{count:,} rollouts", len(keys), count, world.horizon, model.dimension + 4)

    def run(inputs: tuple[Key[Array, "M R"], Any]) -> Trajectory:
        keys, chosen = inputs
        if isinstance(chosen, OptimalFor):
            chosen = model.plans(chosen.theta)
        episodes = transposed(world.run(keys.T, chosen))
        chex.assert_tree_shape_prefix(episodes, keys.shape)
        return episodes

    inputs = (jax.vmap(numbered_keys, (0, None), 1)(keys, count), policies)
    return merged(transposed(in_chunks(run, inputs, model.batch, world.traced)))


@record
class Member:
    """One of a stack of tabular policies, which it reads in place."""

    tables: Float[Array, "P H S A"]
    place: Int[Array, ""]

    def distribution(self, world: Any, step: Array, state: Any, allowed: Array | None) -> Array:
        row = self.place * self.tables.shape[1] + step
        return TabularPolicy(merged(self.tables)).distribution(world, row, state, allowed)


def run_repeated(
    key: PRNGKeyArray,
    world: World,
    model: Model,
    policies: Policy | OptimalFor,
    places: Int[Array, "M"],
) -> Trajectory:
    """`run_policies` on `policies[places]`. On a table, each policy is planned about once."""
    if not is_tabular(world, policies):
        return run_policies(key[None], world, model, take(policies, places))
    count, mdp, thetas = len(places), cast("MDP", world), cast(OptimalFor, policies).theta
    checks.storage(f"{count:,} rollouts", count, world.horizon, model.dimension + 4)
    roll, keys = path_roller(jax.lax.stop_gradient(mdp)), numbered_keys(key, count)
    model, thetas = jax.lax.stop_gradient((model, thetas))

    def paths(thetas: Array, keys: Array, places: Array) -> Path:
        tables = cast(Any, in_chunks(model.plans, thetas, model.batch)).probabilities
        return jax.vmap(lambda key, place: roll(mdp.noise(key), Member(tables, place)))(
            keys, places
        )

    if len(thetas) * table_size(mdp) <= HELD:
        return episodes_along(mdp, paths(thetas, keys, places))
    order, size = jnp.argsort(places), model.batch

    def run_window(state: tuple[Array, Path]) -> tuple[Array, Path]:
        """Run the next episodes, in the order of their policies, that one batch of plans serves."""
        done, found = state
        rows = order.at[done + jnp.arange(min(WINDOW * size, count))].get(mode="clip")
        used, ranks = jnp.unique(places[rows], return_inverse=True, size=len(rows))
        new, ran = paths(thetas[used[:size]], keys[rows], ranks), ranks < size
        rows = jnp.where(ran, rows, count)
        found = jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), found, new)
        return done + ran.sum(), found

    shapes = jax.eval_shape(paths, thetas[:1], keys, places)
    start = jnp.zeros((), int), jax.tree.map(jnp.zeros_like, shapes)
    return episodes_along(mdp, jax.lax.while_loop(lambda x: x[0] < count, run_window, start)[1])


def run_distinct(
    key: PRNGKeyArray, world: World, model: Model, policies: Policy | OptimalFor
) -> Trajectory:
    """One episode of each policy. Where plans are large, a reward that recurs is planned once."""
    if not is_tabular(world, policies) or model.batch > WINDOW:
        return run_policies(key[None], world, model, policies)
    thetas = jax.lax.stop_gradient(cast(OptimalFor, policies).theta)
    rewards, places = distinct_rows(thetas.reshape(len(thetas), -1), len(thetas))
    return run_repeated(key, world, model, OptimalFor(rewards.reshape(thetas.shape)), places)


def is_tabular(world: World, policies: Policy | OptimalFor) -> bool:
    return hasattr(world, "feature_table") and isinstance(policies, OptimalFor)
