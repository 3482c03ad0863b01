"""The Bradley–Terry fit of a linear reward: step 4 of Algorithm 1."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from regime_jax._core import checks
from regime_jax._core.linalg import safe_divide, safe_norm, safe_sqrt
from regime_jax._core.tracing import kernel, record
from regime_jax.reward import arguments, evidence, implicit
from regime_jax.reward.constraint import minimise_within
from regime_jax.reward.descent import Stopping, full_tolerance
from regime_jax.reward.diagnostics import Diagnosis, diagnose, free_directions
from regime_jax.reward.likelihood import objective_of
from regime_jax.reward.solvers import Solution, minimise

NEWTON_LIMIT = 200
OPTIMIZER_LIMIT = 10_000


@record
class Fit:
    """A fitted reward. `*shape` is that of one difference, and D is its size.

    Attributes:
        theta: the reward's weights.
        standard_errors: infinite for an unidentified weight that has no ridge.
        converged: false if the iteration limit was hit, or a traced input held a NaN.
        separated: the likelihood rises for ever along this weight, so only the ridge, the radius
            or rounding error gives it a size.
        unidentified: this feature never differs, or is a combination of others.
        rank: of the labelled differences.
        ridge: the penalty on each weight.
        covariance: the Laplace posterior's. It takes no account of the radius.
    """

    theta: Float[Array, "*shape"]
    standard_errors: Float[Array, "*shape"]
    converged: Bool[Array, ""]
    separated: Bool[Array, "*shape"]
    unidentified: Bool[Array, "*shape"]
    rank: Int[Array, ""]
    ridge: Float[Array, "*shape"]
    covariance: Float[Array, "D D"]


def fit_reward(
    differences: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    radius: ArrayLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    scale: ArrayLike | None = None,
    tolerance: ArrayLike | None = None,
    max_iterations: int | None = None,
) -> Fit:
    """Minimise Σ weight · negative log-likelihood + ridge/2 · ‖θ‖², within ‖θ_h‖ ≤ radius.

    It is differentiable in every array argument. Under `jit`, fields that go unused cost nothing.

    Args:
        differences: `[N, d]`, or `[N, H, d]` for a reward at each step: second minus first.
        labels: `[N]`. 1: the second is preferred. 0: the first. 0.5: a tie. NaN: skipped.
        weights: `[N]`, how many times each row counts.
        ridge: 0 is the plain maximum likelihood. Left out, it is chosen from the data.
        radius: the paper's B. Left out, there is no constraint.
        optimizer: any optax optimizer. Left out, a quasi-Newton method.
        scale: `[d]`, each feature's natural unit, for the chosen ridge only. Left out, it is the
            size of the feature's differences where they are not 0.
        tolerance: stop once a step changes no margin by more than this share. Left out, 7e-5 in
            float32 and 4e-10 in float64.
        max_iterations: for each solve. Left out, 200, or 10,000 with an `optimizer`.
    """
    differences, labels = arguments.comparisons(differences, labels)
    weights = arguments.weights(weights, len(labels))
    if ridge is not None:
        ridge = checks.scalar("ridge", ridge)
    if radius is not None:
        radius = checks.scalar("radius", radius, positive=True, most=np.inf)
    if scale is not None:
        scale = arguments.scale(scale, differences.shape[1:])
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            f"optimizer must be an optax optimizer, such as optax.adam(0.1), not {optimizer!r}"
        )
    if max_iterations is None:
        max_iterations = NEWTON_LIMIT if optimizer is None else OPTIMIZER_LIMIT
    stopping = Stopping(
        checks.scalar(
            "tolerance", full_tolerance() if tolerance is None else tolerance, positive=True
        ),
        checks.count("max_iterations", max_iterations),
    )
    # A kernel of its own is compiled once for all the ways of fitting the same shapes.
    diagnosis = diagnose(differences, labels, weights)
    return fitted(
        differences, labels, weights, ridge, radius, scale, optimizer, stopping, diagnosis
    )


@kernel("optimizer")
def fitted(
    differences: Float[Array, "N *shape"],
    labels: Float[Array, "N"],
    weights: Float[Array, "N"],
    ridge: Float[Array, ""] | None,
    radius: Float[Array, ""] | None,
    scale: Float[Array, "..."] | None,
    optimizer: optax.GradientTransformation | None,
    stopping: Stopping,
    diagnosis: Diagnosis,
) -> Fit:
    constant = jax.lax.stop_gradient
    shape, stopping = differences.shape[1:], constant(stopping)
    data = objective_of(differences, labels, weights)
    zero = jnp.zeros_like(data.ridge)
    found = None
    if ridge is None:
        scale = evidence.natural_scale(data, shape[-1]) if scale is None else scale
        scale = evidence.flat_scale(scale, shape)
        found = evidence.estimate(data, scale, zero, 1 + zero[0], stopping)
        ridge = evidence.chosen_ridge(data, scale, found)
    objective = minimised = data.with_ridge(zero + ridge)

    if radius is not None:
        steps = len(zero) // shape[-1]
        solution, minimised = minimise_within(objective, radius, steps, optimizer, stopping)
    elif found is None or optimizer is not None:
        solution = minimise(constant(objective), zero, optimizer, stopping)
    else:
        solution = Solution(found.theta, found.factor, found.converged)
    theta, converged = implicit.minimiser(minimised, solution.theta), solution.converged

    factor = objective.factor(objective.differences @ theta)
    if found is None:
        # Of the θ that fit equally well, return the shortest: the limit of a vanishing ridge.
        free = free_directions(constant(minimised), solution.factor)
        shortest = theta - free @ (theta @ free)
        inside = radius is None or jnp.all(safe_norm(shortest.reshape(shape)) <= radius)
        theta = jnp.where(inside, shortest, theta)
        factor -= free @ (free.T @ factor)
        covariance = factor @ factor.T + safe_divide(free @ free.T, ridge)
    else:
        converged &= found.converged
        factor = evidence.one_sided(factor, theta, found.share)
        covariance = factor @ factor.T

    unbounded = diagnosis.unidentified & (objective.ridge == 0)
    errors = jnp.where(unbounded, jnp.inf, safe_sqrt(jnp.diagonal(covariance)))
    return Fit(
        theta=theta.reshape(shape),
        standard_errors=errors.reshape(shape),
        converged=converged & jnp.all(jnp.isfinite(theta)),
        separated=diagnosis.separated.reshape(shape),
        unidentified=diagnosis.unidentified.reshape(shape),
        rank=diagnosis.rank,
        ridge=objective.ridge.reshape(shape),
        covariance=covariance,
    )
