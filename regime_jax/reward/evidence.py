"""The ridge that the data choose.

The prior is θ·scale ~ N(0, 1/precision), and the precision is MacKay's fixed point of the Laplace
evidence. Features that the labels establish beyond doubt are released from most of the ridge.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from regime_jax._core.factor import solve
from regime_jax._core.linalg import safe_divide, safe_norm
from regime_jax.reward import implicit
from regime_jax.reward.descent import Progress, Stopping, beginning, descend, search_line
from regime_jax.reward.likelihood import Objective

# A feature is established when removing it would cost this many nats.
ESTABLISHED_NATS = 12
# The share of the ridge that it keeps. With less, weights that separate the labels together
# would grow until no label had any curvature left, and the posterior would forget them all.
ESTABLISHED_SHARE = 0.1
# The share if, as well, no label contradicts it: then the ridge alone would decide its size.
UNOPPOSED_SHARE = 1e-4
# The hyperprior is worth this many weights of size 1, which keeps the precision off 0 and ∞.
HYPERPRIOR = 1


class Estimate(NamedTuple):
    """The ridge is precision · share · scale²."""

    theta: Float[Array, "D"]
    factor: Float[Array, "D D"]
    precision: Float[Array, ""]
    share: Float[Array, "D"]
    converged: Bool[Array, ""]


def estimate(
    objective: Objective,
    scale: Float[Array, "D"],
    theta: Float[Array, "D"],
    precision: Float[Array, ""],
    stopping: Stopping,
) -> Estimate:
    """Solve for θ and the precision together, from the given ones. This carries no gradient."""
    objective, scale, theta, precision = jax.lax.stop_gradient((objective, scale, theta, precision))
    share = ridge_shares(objective, scale)
    solver = evidence_newton(objective, scale, share, precision)
    theta, progress = descend(objective, solver, theta, stopping)
    factor, precision, _ = progress.memory
    return Estimate(theta, factor, precision, share, progress.error <= stopping.tolerance)


def ridge_shares(objective: Objective, scale: Float[Array, "D"]) -> Float[Array, "D"]:
    """The share of the ridge that each feature keeps.

    The cost of removal is that of the likelihood's expansion at θ = 0. Unlike the expansion at the
    fit, it does not vanish under separation, and it does not depend on a warm start.
    """
    zero = jnp.zeros_like(objective.labels)
    factor = objective.with_ridge(scale**2).factor(zero)
    score = objective.slopes(zero) @ objective.differences
    established = solve(factor, score) ** 2 > 2 * ESTABLISHED_NATS * jnp.sum(factor**2, 1)
    unanimous_score = objective.weights @ jnp.abs(objective.differences) / 2
    unopposed = jnp.abs(score) > 0.9999 * unanimous_score
    share = jnp.where(unopposed, UNOPPOSED_SHARE, ESTABLISHED_SHARE)
    return jnp.where(established, share, 1).astype(scale.dtype)


def preferred_precision(
    theta: Float[Array, "D"],
    factor: Float[Array, "D D"],
    ridge: Float[Array, "D"],
    scale: Float[Array, "D"],
) -> Float[Array, ""]:
    """The number of weights that the labels determine, over their squared size."""
    determined = jnp.sum(1 - ridge * jnp.sum(factor**2, 1))
    return (determined + HYPERPRIOR) / (jnp.sum((scale * theta) ** 2) + HYPERPRIOR)


def evidence_newton(
    objective: Objective,
    scale: Float[Array, "D"],
    share: Float[Array, "D"],
    start: Float[Array, ""],
) -> optax.GradientTransformation:
    """A Newton step in θ, then one in the log precision. It adds its own ridge to the gradient."""

    def init(theta: Float[Array, "D"]) -> Progress:
        return beginning(objective.differences @ theta, (jnp.diag(scale), start, start))

    def update(gradient: Array, progress: Progress, theta: Array) -> tuple[Array, Progress]:
        precision = progress.memory[2]
        ridge = precision * share * scale**2
        penalised, gradient = objective.with_ridge(ridge), gradient + ridge * theta
        factor = penalised.factor(progress.margins)
        direction = -solve(factor, gradient)
        length, margins, error = search_line(
            penalised, theta, progress.margins, gradient, direction
        )
        theta = theta + length * direction
        excess = jnp.log(preferred_precision(theta, factor, ridge, scale) / precision)
        # A larger precision shrinks θ, which asks for a larger one still: anticipate that.
        pull = scale**2 * theta
        feedback = pull @ solve(factor, ridge * theta) / (pull @ theta + HYPERPRIOR)
        change = jnp.clip(excess / jnp.maximum(1 - feedback, 0.5), -2, 2)
        memory = (factor, precision, precision * jnp.exp(change))
        return length * direction, progress.after(margins, error + jnp.abs(change), memory)

    return optax.GradientTransformation(init, update)


def chosen_ridge(
    objective: Objective, scale: Float[Array, "D"], found: Estimate
) -> Float[Array, "D"]:
    """The estimate's ridge, with its gradient with respect to the data and the scale."""
    inputs = (objective, scale, found.share, found.theta)
    return implicit.root(imbalance, found.precision[None], inputs) * found.share * scale**2


def imbalance(
    precision: Float[Array, "1"],
    objective: Objective,
    scale: Float[Array, "D"],
    share: Float[Array, "D"],
    theta: Float[Array, "D"],
) -> Float[Array, "1"]:
    objective = objective.with_ridge(precision * share * scale**2)
    theta = implicit.minimiser(objective, theta)
    factor = objective.factor(objective.differences @ theta)
    return precision - preferred_precision(theta, factor, objective.ridge, scale)


def one_sided(
    factor: Float[Array, "D D"], theta: Float[Array, "D"], share: Float[Array, "D"]
) -> Float[Array, "D D"]:
    """Hold an unopposed weight's standard deviation to a quarter of its size.

    Its likelihood is a wall on one side and flat on the other. The Laplace approximation sees only
    the flat side, and would give half of its samples the sign that the labels rule out.
    """
    narrowing = jnp.minimum(1, safe_divide(jnp.abs(theta), 4 * safe_norm(factor)))
    return factor * jnp.where(share == UNOPPOSED_SHARE, narrowing, 1)[:, None]


def natural_scale(objective: Objective, features: int) -> Float[Array, "features"]:
    """Each feature's size where it occurs, √(ΣΔ⁴ / ΣΔ²), pooled over steps.

    It is 1 for an indicator however rare, and smooth in the differences.
    """
    rows = objective.differences.reshape(
        len(objective.labels), len(objective.ridge) // features, features
    )
    weights = objective.weights[:, None, None]
    rows = jnp.where(weights > 0, rows, 0)
    # Fourth powers would overflow in the feature's own units.
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(rows), (0, 1), initial=0))
    squares = safe_divide(rows, largest) ** 2
    ratio = safe_divide(jnp.sum(weights * squares**2, (0, 1)), jnp.sum(weights * squares, (0, 1)))
    return largest * jnp.sqrt(jnp.where(ratio > 0, ratio, 1))


def flat_scale(scale: Float[Array, "..."], shape: tuple[int, ...]) -> Float[Array, "D"]:
    """One unit for each weight. A feature that never varies has no unit, so it gets 1."""
    return jnp.broadcast_to(jnp.where(scale == 0, 1, scale), shape).ravel()
