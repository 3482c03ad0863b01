"""From episodes to a model."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, numbered_keys
from regime_jax.exploration.continuous import basis_along
from regime_jax.exploration.counts import Counts
from regime_jax.exploration.regression import Regression
from regime_jax.exploration.sampled import Samples
from regime_jax.mdp.dynamics import Sparse
from regime_jax.mdp.finite import MDP, feature_table
from regime_jax.mdp.policies import basis_size
from regime_jax.mdp.rollouts import Trajectory
from regime_jax.mdp.simulator import Environment, Simulator
from regime_jax.planning.optimistic import feature_bound

Statistics = Counts | Regression | Samples


def no_statistics(environment: Environment, *, pooled: bool = True) -> Statistics:
    """What is known before any episode: sizes and features, and nothing of the dynamics."""
    if isinstance(environment, Simulator):
        return Samples.empty(
            horizon=environment.horizon,
            rank=basis_size(environment),
            actions=environment.actions,
            room=0,
            dimension=environment.dimension,
        )
    mdp, pooled = environment, pooled and environment.stationary
    if mdp.linear:
        return Regression.empty(
            mdp.feature_table, mdp.horizon, pooled=pooled, basis=mdp.basis_table
        )
    observed = mdp.outcome_table is not None
    return Counts.empty(
        mdp.feature_table,
        mdp.horizon,
        pooled=pooled and not (observed and len(mdp.feature_table) > 1),
        width=mdp.dynamics.successors.shape[1] if isinstance(mdp.dynamics, Sparse) else None,
        terminal=mdp.terminal,
        observed=observed,
    )


def with_room(statistics: Statistics, episodes: int) -> Statistics:
    """Prepare for `episodes` more. Only samples of continuous states take up room."""
    if isinstance(statistics, Samples):
        return statistics.resized(statistics.room + episodes)
    return statistics


def absorb(statistics: Statistics, environment: Environment, episodes: Trajectory) -> Statistics:
    """Add a batch of episodes."""
    if isinstance(statistics, Samples):
        assert isinstance(environment, Simulator)
        return statistics.add(basis_along(environment, episodes), episodes.actions, episodes.active)
    return statistics.add(episodes)


def basis_bound(environment: Environment) -> Float[Array, ""]:
    """R for the dynamics: 1 for one-hot features, and judged from first states in a simulator."""
    if isinstance(environment, MDP):
        return feature_bound(environment.basis) if environment.linear else jnp.ones(())
    states = jax.vmap(environment.reset)(numbered_keys(jax.random.key(0), 16))
    return feature_bound(jax.vmap(environment.basis_at)(states).T[None])


def model_from_trajectories(
    features: Float[ArrayLike, "*H S A d"] | Simulator,
    states: Int[ArrayLike, "K H+1"],
    actions: Int[ArrayLike, "K H"],
    *,
    linear: bool = False,
    stationary: bool = True,
    ridge: ArrayLike | None = None,
) -> MDP:
    """A model from episodes that you already have.

    Args:
        features: the reward features `[S,A,d]` or `[H,S,A,d]`; for continuous states, the
            simulator, of which only the feature functions and `terminal` are used.
        states: `[K,H+1]`, or a pytree with those leading axes. Pad an episode that ends early with
            a state whose features are zero.
        actions: `[K,H]`.
        linear: the dynamics are linear in the features, so regress on them instead of counting.
            This model is differentiable in the features.
        stationary: the dynamics are the same at every step, so pool the steps.
        ridge: λ of the regression; by default, small beside each feature's size.
    """
    checks.shape("actions", checks.floats("actions", actions), {"[K, H]": (None, None)})
    episodes, horizon = np.shape(actions)
    checks.count("the number of episodes", episodes)
    checks.count("the number of steps", horizon)
    penalty = None if ridge is None else checks.scalar("ridge", ridge, positive=True)
    if isinstance(features, Simulator):
        taken = checks.indices("actions", actions, features.actions)
        checks.shape("actions", taken, {"[K, H]": (None, features.horizon)})
        visited = jax.tree.map(jnp.asarray, states)
        for leaf in jax.tree.leaves(visited):
            wanted = (episodes, horizon + 1, *leaf.shape[2:])
            checks.shape("states", leaf, {"[K, H + 1, ...]": wanted})
        return _sampled_model(features, visited, taken, penalty)
    table = feature_table(features, horizon)
    taken = checks.indices("actions", actions, table.shape[2])
    visited = checks.indices("states", states, table.shape[3])
    checks.shape("states", visited, {"[K, H + 1]": (episodes, horizon + 1)})
    pooled = stationary and not (linear and len(table) > 1)
    width = None if linear else _most_successors(visited, taken, table.shape[2:])
    return _finite_model(table, visited, taken, penalty, linear, pooled, width)


def _most_successors(states: Array, actions: Array, sizes: tuple[int, ...]) -> int | None:
    """The width of a sparse model, or None if it must be dense because the data are traced."""
    if checks.is_traced((states, actions)):
        return None
    visited = np.asarray(states, np.int64)
    pairs = np.asarray(actions, np.int64) * sizes[1] + visited[:, :-1]
    seen = np.unique(pairs * sizes[1] + visited[:, 1:])
    return int(np.bincount(seen // sizes[1]).max())


@kernel("linear", "pooled", "width")
def _finite_model(
    table: Array,
    states: Array,
    actions: Array,
    ridge: Array | None,
    linear: bool,
    pooled: bool,
    width: int | None,
) -> MDP:
    horizon = actions.shape[1]
    episodes = Trajectory(states, actions, jnp.zeros(()), jnp.ones(actions.shape, bool))
    if linear:
        return Regression.empty(table, horizon, pooled=pooled).add(episodes).model(ridge, True)
    return Counts.empty(table, horizon, pooled=pooled, width=width).add(episodes).model(ridge, True)


@kernel()
def _sampled_model(simulator: Simulator, states: Array, actions: Array, ridge: Array | None) -> MDP:
    ended = jax.vmap(jax.vmap(simulator.ended))(states)[:, :-1]
    episodes = Trajectory(states, actions, jnp.zeros(()), jnp.cumsum(ended, 1) == 0)
    samples = absorb(with_room(no_statistics(simulator), len(actions)), simulator, episodes)
    return samples.model(ridge, repaired=True)
