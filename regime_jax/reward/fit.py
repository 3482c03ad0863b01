"""The reward fit."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from regime_jax.reward.evidence import estimate, prior
from regime_jax.reward.likelihood import inverse_root, objective_of
from regime_jax.reward.newton import step_length
from regime_jax.tracing import kernel, record


@record
class Fit:
    theta: Array
    standard_errors: Array
    converged: Array
    separated: Array
    unidentified: Array
    rank: Array
    ridge: Array
    covariance: Array


@kernel("optimizer")
def fit_reward(
    differences,
    labels,
    *,
    weights=None,
    ridge=None,
    radius=None,
    optimizer=None,
    scale=None,
    max_iterations=50,
):
    shape = differences.shape[1:]
    objective = objective_of(differences, labels, 1.0 if weights is None else weights)
    if ridge is None:
        scale = jnp.max(jnp.abs(differences), 0, initial=0) if scale is None else scale
        empty = prior(shape, scale)
        ridge = estimate(objective, empty.ridge.ravel(), empty).ridge
    ridge = jnp.zeros(shape) + ridge
    objective = objective.with_ridge(ridge.ravel())
    rows = objective.differences

    def advance(state):
        theta, _, _, count = state
        margins = rows @ theta
        factor = inverse_root(objective.information(margins), objective.ridge)
        whitened = objective.gradient(theta, margins) @ factor
        direction, descent = -factor @ whitened, whitened @ whitened
        theta += direction * step_length(
            objective, theta, margins, direction, rows @ direction, descent
        )
        return theta, factor, descent, count + 1

    start = (0 * objective.ridge, jnp.diag(objective.ridge), 1.0, 0)
    theta, factor, descent, _ = jax.lax.while_loop(
        lambda state: (state[2] > 1e-5) & (state[3] < max_iterations), advance, start
    )
    theta = theta.reshape(shape)
    if radius is not None:
        theta *= jnp.minimum(1, radius / jnp.linalg.norm(theta, axis=-1, keepdims=True))
    signed = rows * (objective.weights * (objective.labels - 0.5))[:, None]
    separated = (signed > 0).any(0) != (signed < 0).any(0)
    return Fit(
        theta,
        jnp.linalg.norm(factor, axis=1).reshape(shape),
        descent <= 1e-5,
        separated.reshape(shape),
        (objective.weights @ rows**2 == 0).reshape(shape),
        jnp.linalg.matrix_rank(objective.information(0 * objective.labels)),
        ridge,
        factor @ factor.T,
    )
