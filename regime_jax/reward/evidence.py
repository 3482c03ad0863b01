"""The default estimate."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from regime_jax import checks
from regime_jax.reward.likelihood import Objective, inverse_root, objective_of
from regime_jax.reward.newton import step_length
from regime_jax.tracing import kernel, record


@record
class Posterior:
    theta: Float[Array, "*shape"]
    factor: Float[Array, "D D"]
    ridge: Float[Array, "*shape"]
    converged: Array

    def sample(self, key: PRNGKeyArray, count: int) -> Float[Array, "count *shape"]:
        noise = jax.random.normal(key, (count, self.theta.size), self.theta.dtype)
        return self.theta + (noise @ self.factor.T).reshape(count, *self.theta.shape)


def prior(shape: tuple[int, ...], scale: Array) -> Posterior:
    scale = jnp.broadcast_to(checks.floats("scale", scale), shape)
    scale = jnp.where(scale > 0, scale, 1)
    return Posterior(jnp.zeros_like(scale), jnp.diag(1 / scale.ravel()), scale**2, jnp.array(True))


def estimate(objective: Objective, unit: Array, start: Posterior) -> Posterior:
    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        theta, ridge, _, _, count = state
        current = objective.with_ridge(ridge)
        margins = objective.differences @ theta
        factor = inverse_root(current.information(margins), ridge)
        whitened = current.gradient(theta, margins) @ factor
        direction = -factor @ whitened
        shifts = objective.differences @ direction
        descent = whitened @ whitened
        theta += step_length(current, theta, margins, direction, shifts, descent) * direction
        determined = theta.size - ridge @ jnp.sum(factor**2, 1)
        chosen = unit * (determined + 1) / (unit @ theta**2 + 1)
        return theta, chosen, factor, descent + (chosen[0] / ridge[0] - 1) ** 2, count + 1

    first = (start.theta.ravel(), start.ridge.ravel(), start.factor, jnp.ones_like(unit[0]), 0)
    theta, ridge, factor, error, _ = jax.lax.while_loop(
        lambda state: (state[3] > 1e-4) & (state[4] < 50), advance, first
    )
    shape = start.theta.shape
    return Posterior(theta.reshape(shape), factor, ridge.reshape(shape), error <= 1e-4)


@kernel()
def posterior(
    differences: Array, labels: Array, *, scale: Array, start: Posterior | None = None
) -> Posterior:
    empty = prior(differences.shape[1:], scale)
    objective = objective_of(differences, labels, jnp.ones_like(labels))
    return estimate(objective, empty.ridge.ravel(), empty if start is None else start)
