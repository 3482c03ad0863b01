"""A finite MDP. A learned model is one too."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import (
    CHUNK_ELEMENTS,
    in_chunks,
    kernel,
    merged,
    public,
    record,
    static,
)
from regime_jax._core.units import value_units
from regime_jax.interfaces import Model, Policy, Trajectory, Visited, World
from regime_jax.mdp.caution import CautiousPolicy, Confidence
from regime_jax.mdp.dynamics import (
    Basis,
    ByPair,
    ByState,
    Dynamics,
    LowRank,
    Step,
    linear_scores,
    scores_by_step,
)
from regime_jax.mdp.offsets import usable, without_offset
from regime_jax.mdp.passes import advantages, expected_features, forward_pass, solve, table_size
from regime_jax.mdp.policies import LinearPolicy, TabularPolicy
from regime_jax.mdp.rollouts import (
    Noise,
    Roller,
    Traced,
    episodes_along,
    path_roller,
    uniform_noise,
)

# A batch of this many plans fills a CPU's vector registers, and is worth up to this many numbers.
LANES, MAX_BATCH = 16, 2**22


@record
class MDP(Traced):
    """Built by `tabular_mdp`, `sparse_mdp` or `linear_mdp`, or learned by `explore`.

    It is both a `World`, which can be stepped, and a `Model`, which can be planned on.

    Attributes:
        feature_table: the expected reward features, less any `offset`.
        basis_table: the features that dynamics and linear policies use, if they differ.
        outcome_table: the reward features of each outcome, where the outcome decides them.
        terminal: the states in which an episode is over.
        widths: a learned model's uncertainty ‖φ‖ in the Λ⁻¹ norm, for Algorithm 5's bonus.
        sampled: the states are samples of a continuous space, so plans must be linear in φ.
        allowed: the actions that may be taken in each state, if some may not.
        spaces: the observations and actions of the Python environment that it models.
        offset: what was subtracted from features that lie far from 0, before they were rounded. It
            adds the same to every episode, so plans and comparisons leave it out.
        unseen: for a model of logs, each pair's chance of an outcome that they do not show. Plans
            take it to be the worst state.
        confidence: gives that chance at any state, if these are `sampled`.
    """

    costly: ClassVar[bool] = False
    continuous: ClassVar[bool] = False

    dynamics: Dynamics
    feature_table: Float[Array, "T d A S"]
    initial: Float[Array, "S"]
    horizon: int = static()
    basis_table: Basis | None = None
    outcome_table: Float[Array, "T d W A S"] | None = None
    terminal: Bool[Array, "S"] | None = None
    widths: Float[Array, "T A S"] | None = None
    sampled: bool = static(default=False)
    allowed: Bool[Array, "A S"] | None = None
    spaces: Any = None
    offset: Float[Array, "T d"] | None = None
    unseen: Float[Array, "T A S"] | None = None
    confidence: Confidence | None = None

    @property
    def states(self) -> int:
        return self.feature_table.shape[-1]

    @property
    def actions(self) -> int:
        return self.feature_table.shape[-2]

    @property
    def dimension(self) -> int:
        return self.feature_table.shape[-3]

    @property
    def basis(self) -> Basis:
        return self.feature_table if self.basis_table is None else self.basis_table

    @property
    def basis_size(self) -> int:
        return self.basis.shape[-3]

    @property
    def exact(self) -> "MDP":
        return self

    @property
    def batch(self) -> int:
        table = table_size(self)
        if table * LANES > MAX_BATCH:
            return 1
        return 1 << max(LANES, CHUNK_ELEMENTS // table).bit_length() - 1

    @property
    def linear(self) -> bool:
        return isinstance(self.dynamics, LowRank)

    @property
    def stationary(self) -> bool:
        """Whether the dynamics are the same at every step."""
        return self.dynamics.stationary and (not self.linear or len(self.basis) == 1)

    @property
    def whole_table(self) -> Float[Array, "T d A S"]:
        """The `feature_table` with its offset."""
        if self.offset is None:
            return self.feature_table
        return self.feature_table + self.offset[:, :, None, None]

    @property
    def features(self) -> Float[Array, "*H S A d"]:
        """The reward features, with a leading H axis only if they vary by step."""
        table = jnp.swapaxes(self.whole_table, 1, 3)
        return table[0] if len(table) == 1 else table

    @property
    def transitions(self) -> Float[Array, "*H S A S"]:
        """The full table, made on request, with a leading H axis only if it varies by step."""
        goals = jnp.eye(self.states, dtype=self.initial.dtype)

        def table(step: Step) -> Array:
            return jax.vmap(lambda goal: self.backup(step, goal))(goals).T

        return table(0) if self.stationary else jax.vmap(table)(jnp.arange(self.horizon))

    def backup(self, step: Step, values: ByState) -> ByPair:
        """The expected next-step value of each pair."""
        return self.dynamics.backup(step, values, self.basis)

    def push(self, step: Step, occupancy: ByPair) -> ByState:
        """The distribution of the next state."""
        return self.dynamics.push(step, occupancy, self.basis)

    @public
    def with_features(self, features: Float[ArrayLike, "*H S A d"]) -> "MDP":
        """The same dynamics with other reward features."""
        if self.sampled:
            raise ValueError(
                "a model of continuous states keeps its simulator's features: pass a simulator "
                "with the new ones, and the explored trajectories, to model_from_trajectories"
            )
        features, offset = without_offset(
            features, usable(self.terminal, None if self.allowed is None else self.allowed.T)
        )
        table = feature_table(features, self.horizon, self.states, self.actions)
        return self._with_table(table, offset)

    def basis_at(self, state: Array, step: Step) -> Float[Array, "A r"]:
        return self.basis[step % len(self.basis), :, :, state].T

    def allowed_at(self, state: Array) -> Bool[Array, "A"] | None:
        return None if self.allowed is None else self.allowed[:, state]

    def noise(self, key: PRNGKeyArray) -> Noise:
        return uniform_noise(key, self.horizon)

    def roller(self) -> Roller:
        roll = path_roller(self)
        return lambda noise, policy: episodes_along(self, roll(noise, policy))

    def describe(self, world: World, episodes: Trajectory) -> Trajectory:
        return episodes

    @property
    def running(self) -> Bool[Array, "S"]:
        """The states in which an episode goes on."""
        return jnp.ones(self.states, bool) if self.terminal is None else ~self.terminal

    def visited(self) -> Visited:
        seen = jnp.broadcast_to(self.running, (len(self.feature_table), self.actions, self.states))
        seen = seen if self.allowed is None else seen & self.allowed
        observations = None
        if self.spaces is not None and self.widths is not None:
            observations = self.spaces.entries(np.arange(self.states) % (self.states - 1))
            # A width is 1/√(visits + λ), so it is below 1 once an action has been tried.
            seen &= self.widths < 1
        features = merged(jnp.swapaxes(self.whole_table, 1, 3))
        return Visited(observations, features, merged(seen.swapaxes(1, 2)))

    def mapped(self, function: Callable[[Array], Array]) -> "MDP":
        table = jnp.moveaxis(function(jnp.moveaxis(self.whole_table, 1, -1)), -1, 1)
        return self._with_table(table, None)

    def _with_table(self, table: Float[Array, "T d A S"], offset: Array | None) -> "MDP":
        return dataclasses.replace(
            self,
            feature_table=table if self.terminal is None else table * ~self.terminal,
            basis_table=self.basis if self.linear else None,
            outcome_table=None,
            offset=offset,
        )

    def covered_steps(self, policy: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """A policy's expected steps before any `unseen` outcome, and in all."""
        assert self.unseen is not None
        table, shown = policy.table(self), 1 - self.unseen

        def steps(table: Float[Array, "H A S"]) -> Float[Array, "H"]:
            reached = forward_pass(self, table, lambda h, x: self.push(h, x) @ self.running)
            return self.initial @ self.running + reached[:-1].sum()

        return steps(table * shown), steps(table)

    @kernel()
    def feature_scale(self) -> Float[Array, "d"]:
        rows = jnp.moveaxis(jax.lax.collapse(self.feature_table, 2), 2, 0)
        return value_units(rows, None if self.allowed is None else self.allowed.ravel())

    @kernel()
    def plan(self, theta: Float[Array, "*H d"], temperature: Array | None = None) -> Policy:
        if not self.sampled:
            return self._tabular(advantages(self, theta, temperature)[1])
        later = solve(self, linear_scores(theta, self.feature_table), temperature)[2]
        if not isinstance(self.dynamics, LowRank):
            raise ValueError("planning for continuous states needs a linear model of the dynamics")
        weights = jax.vmap(self.dynamics.weights)(jnp.arange(self.horizon), later)
        # Q is linear in the basis, which begins with the reward features.
        whole = weights.at[:, : self.dimension].add(theta)
        if self.confidence is None or self.dynamics.repair is None:
            return LinearPolicy(whole, temperature)
        level = jnp.sum(self.dynamics.repair.destination * later, 1) - later.min(1)
        return CautiousPolicy(whole, temperature, self.confidence, weights, level)

    @kernel()
    def plans(self, thetas: Float[Array, "B *H d"]) -> Policy:
        if self.sampled:
            return jax.vmap(self.plan)(thetas)
        return jax.vmap(self._tabular)(self._of_plans(lambda policy: policy, thetas))

    def _of_plans(self, measure: Callable[[Array], Array], thetas: Float[Array, "B *H d"]) -> Array:
        """Measure each reward's policy, which is optimal up to the rounding of its return."""

        def measured(weights: Float[Array, "T d *B"]) -> Array:
            return measure(solve(self, scores_by_step(weights, self.feature_table))[1])

        weights = thetas.reshape(len(thetas), math.prod(thetas.shape[1:-1]), self.dimension)
        if len(thetas) < LANES // 2:
            return jax.vmap(measured)(weights)
        return jnp.moveaxis(measured(jnp.moveaxis(weights, 0, -1)), -1, 0)

    def _tabular(self, table: Float[Array, "H A S"]) -> Policy:
        return TabularPolicy(jnp.swapaxes(table, 1, 2), self.spaces)

    @kernel()
    def optimal_features(self, thetas: Float[Array, "B *H d"]) -> Float[Array, "B *H d"]:
        def some(thetas: Array) -> Array:
            features = self._of_plans(lambda policy: expected_features(self, policy), thetas)
            return features if thetas.ndim == 3 else features.sum(1)

        return in_chunks(some, thetas, self.batch)

    @kernel()
    def policy_features(self, policy: Any) -> Float[Array, "H d"]:
        return expected_features(self, policy.table(self))


def feature_table(
    features: Float[ArrayLike, "*H S A d"],
    horizon: int,
    states: int | None = None,
    actions: int | None = None,
) -> Float[Array, "T d A S"]:
    """Check the user's features, and lay them out as `MDP` stores them."""
    array = checks.finite("features", features)
    sizes = (states, actions, None)
    checks.shape("features", array, {"[S, A, d]": sizes, "[H, S, A, d]": (horizon, *sizes)})
    if array.size == 0:
        raise ValueError(f"features has shape {array.shape}, but no axis may be empty")
    return jnp.swapaxes(array.reshape(-1, *array.shape[-3:]), 1, 3)


def checked_model(model: Any) -> Model:
    """The model itself, or a world's exact one."""
    if isinstance(model, Model):
        return model
    if not isinstance(model, World):
        hint = " Pass its .model or its .mdp." if hasattr(model, "__dict__") else ""
        raise ValueError(f"expected an MDP or a model, not {type(model).__name__}.{hint}")
    if model.exact is None:
        raise ValueError(
            "this simulator has no exact model: pass the model that explore() learns from it, or "
            "average the features of rollout()"
        )
    return model.exact


def finite_form(model: Any) -> MDP:
    """The same, for the algorithms that need its tables."""
    if not isinstance(model := checked_model(model), MDP):
        raise ValueError('this needs a table or a linear model: explore with planner="ridge"')
    return model


def acting_in(world: World, model: Model) -> Model:
    """The model, in the form whose plans act on the world's states."""
    if world.continuous and isinstance(model, MDP):
        return dataclasses.replace(model, sampled=True)
    return model
