"""A finite MDP. A learned model is one too."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from regime_jax._core import checks
from regime_jax._core.tracing import record, static
from regime_jax.mdp.dynamics import Basis, Dynamics, LowRank, Step, combine


@record
class MDP:
    """Built by `tabular_mdp`, `sparse_mdp` or `linear_mdp`, or learned by `explore`.

    Attributes:
        feature_table: the expected reward features.
        basis_table: the features that dynamics and linear policies use, if they differ.
        outcome_table: the reward features of each outcome, where the outcome decides them.
        terminal: the states in which an episode is over.
        widths: a learned model's uncertainty ‖φ‖ in the Λ⁻¹ norm, for Algorithm 5's bonus.
        sampled: the states are samples of a continuous space, so plans must be linear in φ.
    """

    dynamics: Dynamics
    feature_table: Float[Array, "T d A S"]
    initial: Float[Array, "S"]
    horizon: int = static()
    basis_table: Basis | None = None
    outcome_table: Float[Array, "T d W A S"] | None = None
    terminal: Bool[Array, "S"] | None = None
    widths: Float[Array, "T A S"] | None = None
    sampled: bool = static(default=False)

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
    def linear(self) -> bool:
        return isinstance(self.dynamics, LowRank)

    @property
    def stationary(self) -> bool:
        """Whether the dynamics are the same at every step."""
        return self.dynamics.stationary and (not self.linear or len(self.basis) == 1)

    @property
    def features(self) -> Float[Array, "*H S A d"]:
        """The reward features, with a leading H axis only if they vary by step."""
        table = jnp.swapaxes(self.feature_table, 1, 3)
        return table[0] if len(table) == 1 else table

    @property
    def transitions(self) -> Float[Array, "*H S A S"]:
        """The full table, made on request, with a leading H axis only if it varies by step."""
        goals = jnp.eye(self.states, dtype=self.initial.dtype)

        def table(step: Step) -> Array:
            return jax.vmap(lambda goal: self.backup(step, goal))(goals).T

        return table(0) if self.stationary else jax.vmap(table)(jnp.arange(self.horizon))

    def backup(self, step: Step, values: Float[Array, "S"]) -> Float[Array, "A S"]:
        """The expected next-step value of each pair."""
        return self.dynamics.backup(step, values, self.basis)

    def push(self, step: Step, occupancy: Float[Array, "A S"]) -> Float[Array, "S"]:
        """The distribution of the next state."""
        return self.dynamics.push(step, occupancy, self.basis)

    def with_features(self, features: Float[ArrayLike, "*H S A d"]) -> "MDP":
        """The same dynamics with other reward features."""
        if self.sampled:
            raise ValueError(
                "a model of continuous states keeps its simulator's features: pass a simulator "
                "with the new ones, and the explored trajectories, to model_from_trajectories"
            )
        table = feature_table(features, self.horizon, self.states, self.actions)
        return dataclasses.replace(
            self,
            feature_table=table if self.terminal is None else table * ~self.terminal,
            basis_table=self.basis if self.linear else None,
            outcome_table=None,
        )

    def feature_scale(self) -> Float[Array, "d"]:
        """Each feature's natural unit: its range, or its size if it is constant."""
        highest, lowest = self.feature_table.max((0, 2, 3)), self.feature_table.min((0, 2, 3))
        size = jnp.maximum(jnp.abs(highest), jnp.abs(lowest))
        varies = highest - lowest > 1e-5 * size
        return jnp.where(varies, highest - lowest, jnp.where(size > 0, size, 1))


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


def linear_scores(
    weights: Float[Array, "*H d"], table: Float[Array, "T d A S"]
) -> Float[Array, "T A S"]:
    """w·φ for every pair: one table if neither varies by step, and H tables otherwise."""
    if len(table) == 1:
        return jax.vmap(combine, (0, None))(jnp.atleast_2d(weights), table[0])
    return jax.vmap(combine)(jnp.broadcast_to(weights, table.shape[:2]), table)
