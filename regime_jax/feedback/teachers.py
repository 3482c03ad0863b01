"""Simulated labellers, after B-Pref (Lee et al. 2021).

A label is 1 if the second trajectory is preferred, 0 if the first, 0.5 for a tie, NaN if skipped.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, numbered_keys, public, record
from regime_jax.interfaces import Queries
from regime_jax.worlds.rewards import checked_reward


@record
class Teacher:
    """A labeller whose faults combine in the order: skip, discount, sample, flip, tie.

    A subclass may override `__call__`, or `judge`.

    Attributes:
        inverse_temperature: of the Bradley–Terry choice. If infinite, the higher return wins.
        mistake: the probability that the answer is flipped.
        equal: returns that differ by less than this are a tie.
        skip: there is no answer when both returns are below this.
        discount: step t counts discount^(H−1−t), so that late steps count most.
    """

    inverse_temperature: ArrayLike = 1.0
    mistake: ArrayLike = 0.0
    equal: ArrayLike = 0.0
    skip: ArrayLike = -np.inf
    discount: ArrayLike = 1.0

    @public
    def __call__(self, key: PRNGKeyArray, queries: Queries, theta: Any) -> Float[Array, "N"]:
        """Label the queries under a task's `theta`: weights, or a function of episodes."""
        if not isinstance(queries, Queries):
            raise ValueError(f"queries must be a result of collect, not {type(queries).__name__}")
        theta = checked_reward(theta, *queries.first.features.shape[-2:])
        sides = queries.first.features, queries.second.features
        changes = queries.second.minus(queries.first, per_step=True)
        if callable(theta):
            # A step's reward is one feature of weight 1.
            sides, theta = (theta(queries.first)[..., None], theta(queries.second)[..., None]), 1.0
            changes = sides[1] - sides[0]
        return self.judge(
            checks.key(key), *_returns(*sides, changes, theta, self.checked().discount)
        )

    def checked(self) -> "Teacher":
        """The five settings alone, checked and made float arrays."""
        threshold = checks.floats("skip", self.skip)
        checks.shape("skip", threshold, {"a single number": ()})
        checks.require("skip", threshold, lambda x: ~np.isnan(x), "it must be a return")
        return Teacher(
            checks.scalar("inverse_temperature", self.inverse_temperature, most=np.inf),
            checks.scalar("mistake", self.mistake, most=1),
            checks.scalar("equal", self.equal, most=np.inf),
            threshold,
            checks.scalar("discount", self.discount, most=1),
        )

    def judge(
        self, key: PRNGKeyArray, scores: Float[Array, "N 2"], perceived: Float[Array, "N"]
    ) -> Float[Array, "N"]:
        """Label pairs from both sides' true scores, and the difference as it is perceived."""
        return _judge(self.checked(), key, scores, perceived)


@kernel()
def _judge(teacher: Teacher, key: PRNGKeyArray, scores: Array, perceived: Array) -> Array:
    keys = numbered_keys(key, len(scores))
    draws = jax.vmap(lambda key: jax.random.uniform(key, (2,), jnp.float32))(keys)
    logits = jnp.where(perceived == 0, 0, teacher.inverse_temperature * perceived)
    second = (draws[:, 0] < jax.nn.sigmoid(logits)) ^ (draws[:, 1] < teacher.mistake)
    tied = jnp.abs(scores[:, 1] - scores[:, 0]) < teacher.equal
    labels = jnp.where(tied, 0.5, second.astype(scores.dtype))
    return jnp.where(scores.max(1) < teacher.skip, jnp.nan, labels)


@kernel()
def _returns(
    first: Array, second: Array, changes: Array, theta: Any, discount: Any
) -> tuple[Array, Array]:
    """Both sides' returns, and their difference as it is perceived."""
    returns = jnp.stack([jnp.sum(side * theta, (1, 2)) for side in (first, second)], 1)
    weights = discount ** jnp.arange(first.shape[1] - 1, -1, -1.0)
    return returns, jnp.sum(changes * theta, -1) @ weights


def bradley_terry(
    key: PRNGKeyArray, queries: Queries, theta: ArrayLike, *, inverse_temperature: ArrayLike = 1.0
) -> Float[Array, "N"]:
    """Prefers the second with probability σ(inverse_temperature × the difference in return)."""
    return Teacher(inverse_temperature)(key, queries, theta)


def mistake(
    key: PRNGKeyArray, queries: Queries, theta: ArrayLike, *, probability: ArrayLike = 0.1
) -> Float[Array, "N"]:
    """Bradley–Terry, with each answer flipped with `probability`."""
    return Teacher(mistake=probability)(key, queries, theta)


def equal(
    key: PRNGKeyArray, queries: Queries, theta: ArrayLike, *, threshold: ArrayLike
) -> Float[Array, "N"]:
    """Bradley–Terry, with a tie when the returns differ by less than `threshold`."""
    return Teacher(equal=threshold)(key, queries, theta)


def skip(
    key: PRNGKeyArray, queries: Queries, theta: ArrayLike, *, threshold: ArrayLike
) -> Float[Array, "N"]:
    """Bradley–Terry, with no answer when both returns are below `threshold`."""
    return Teacher(skip=threshold)(key, queries, theta)


def myopic(
    key: PRNGKeyArray, queries: Queries, theta: ArrayLike, *, discount: ArrayLike = 0.9
) -> Float[Array, "N"]:
    """Bradley–Terry on returns in which step t counts discount^(H−1−t)."""
    return Teacher(discount=discount)(key, queries, theta)
