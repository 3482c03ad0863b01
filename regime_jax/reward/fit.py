"""The Bradley–Terry fit of a linear reward: step 4 of Algorithm 1."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from regime_jax._core import checks
from regime_jax._core.deferring import deferrable, deferred
from regime_jax._core.linalg import safe_divide, safe_norm, safe_sqrt
from regime_jax._core.tracing import is_plain, kernel, public, record
from regime_jax._core.units import difference_units
from regime_jax.reward import arguments, evidence, implicit, uncertainty
from regime_jax.reward.constraint import minimise_within
from regime_jax.reward.descent import Stopping, full_tolerance
from regime_jax.reward.diagnostics import Diagnosis, diagnose, free_directions
from regime_jax.reward.likelihood import Objective, objective_of
from regime_jax.reward.solvers import Solution, minimise

NEWTON_LIMIT = 200
OPTIMIZER_LIMIT = 10_000
# On fewer numbers the other fields take milliseconds, and compiling θ apart takes seconds.
LEAST_DEFERRED = 2**18

# What the solver finds: at a given ridge, or with the features' units at the chosen one.
Solved = Solution | tuple[Float[Array, "..."], evidence.Estimate]


@deferrable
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
        covariance: the Laplace posterior's, with the doubt about θ's size if the ridge is chosen.
            It takes no account of the radius.
        intervals: 95% ones. A separated weight's has no end away from 0.
        separable: the likelihood rises for ever in some direction. It costs less than `separated`.
    """

    theta: Float[Array, "*shape"]
    standard_errors: Float[Array, "*shape"]
    converged: Bool[Array, ""]
    separated: Bool[Array, "*shape"]
    unidentified: Bool[Array, "*shape"]
    rank: Int[Array, ""]
    ridge: Float[Array, "*shape"]
    covariance: Float[Array, "D D"]
    intervals: Float[Array, "*shape 2"] | None = None
    separable: Bool[Array, ""] | None = None


class Mode(NamedTuple):
    """The variance of θ is factor @ factor.T, plus `size_variance` · θθᵀ, plus `unseen`."""

    theta: Float[Array, "D"]
    factor: Float[Array, "D D"]
    ridge: Float[Array, "D"]
    converged: Bool[Array, ""]
    solved: Solved
    size_variance: Float[Array, ""] | float = 0.0
    unseen: Float[Array, "D D"] | float = 0.0


@public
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

    It is differentiable in every array argument. Under `jit`, and on large data, fields that are
    never read cost nothing.

    Args:
        differences: `[N, d]`, or `[N, H, d]` for a reward at each step: second minus first.
        labels: `[N]`. 1: the second is preferred. 0: the first. 0.5: a tie. NaN: skipped.
        weights: `[N]`, how many times each row counts.
        ridge: 0 is the plain maximum likelihood. Left out, it is chosen from the data.
        radius: the paper's B. Left out, there is no constraint.
        optimizer: any optax optimizer. Left out, a quasi-Newton method.
        scale: `[d]`, each feature's natural unit, for the chosen ridge only. Left out, it is the
            size of the feature's large differences, which a few extreme rows do not move.
        tolerance: stop once a step changes no margin by more than this share. Left out, 7e-5 in
            float32 and 4e-10 in float64.
        max_iterations: for each solve. Left out, 200, or 10,000 with an `optimizer`.
    """
    differences, labels, weights = arguments.comparisons(differences, labels, weights)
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
    data = differences, labels, weights

    def whole(solved: Solved | None = None) -> Fit:
        # A kernel of its own is compiled once for all the ways of fitting the same shapes.
        given: Any = *data, ridge, radius, scale, optimizer, stopping, diagnose(*data), solved
        return fitted(*given)[0]

    usual = radius is None and optimizer is None and is_plain(data, ridge, scale, stopping)
    if not usual or differences.size < LEAST_DEFERRED:
        return whole()
    theta, solved = theta_alone(*data, ridge, scale, stopping)
    return deferred(Fit, lambda: whole(solved), theta=theta)


@kernel()
def theta_alone(
    differences: Float[Array, "N *shape"],
    labels: Float[Array, "N"],
    weights: Float[Array, "N"],
    ridge: Float[Array, ""] | None,
    scale: Float[Array, "..."] | None,
    stopping: Stopping,
) -> tuple[Float[Array, "*shape"], Solved]:
    """Fit θ, and keep what the solver found for the other fields. The compiler drops the rest."""
    data = differences, labels, weights
    fit, solved = fitted(*data, ridge, None, scale, None, stopping, diagnose(*data), None)
    return fit.theta, solved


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
    solved: Solved | None,
) -> tuple[Fit, Solved]:
    """Make the whole fit. If it is `solved` already, no solver is compiled or run."""
    shape, stopping = differences.shape[1:], jax.lax.stop_gradient(stopping)
    data = objective_of(differences, labels, weights)
    known: Any = solved
    if ridge is not None:
        objective = data.with_ridge(data.ridge + ridge)
        found = at_ridge(objective, shape, radius, optimizer, stopping, known)
    else:
        if known is not None:
            scale = known[0]
        scale = difference_units(differences, data.weights) if scale is None else scale
        found = at_chosen_ridge(data, shape, scale, stopping, known and known[1])
        if radius is not None or optimizer is not None:
            again = at_ridge(data.with_ridge(found.ridge), shape, radius, optimizer, stopping)
            found = found._replace(theta=again.theta, converged=found.converged & again.converged)

    theta, unseen = found.theta, found.unseen + jnp.zeros_like(found.factor)
    # Squares in a feature's own units could underflow.
    unit = jax.lax.stop_gradient(jnp.abs(found.factor).max(1))
    unit = jnp.where(unit > 0, unit, 1)
    variances = jnp.sum((found.factor / unit[:, None]) ** 2, 1)
    variances += safe_divide(jnp.diagonal(unseen), unit**2)
    unbounded = diagnosis.unidentified & (found.ridge == 0)
    local, errors = (
        unit * safe_sqrt(variances + more)
        for more in (0, found.size_variance * (theta / unit) ** 2)
    )
    # An error of 0 is an underflow, of a feature too small for its square to be held.
    differs = jnp.any((data.differences != 0) & (data.weights[:, None] > 0), 0)
    sound = jnp.isfinite(theta) & ((errors > 0) | ~differs)
    local, errors = jnp.where(unbounded, jnp.inf, jnp.stack([local, errors]))
    covariance = found.factor @ found.factor.T + found.size_variance * jnp.outer(theta, theta)
    intervals = uncertainty.intervals(theta, local, errors, diagnosis.separated)
    fit = Fit(
        theta=theta.reshape(shape),
        standard_errors=errors.reshape(shape),
        converged=found.converged & sound.all(),
        separated=diagnosis.separated.reshape(shape),
        unidentified=diagnosis.unidentified.reshape(shape),
        rank=diagnosis.rank,
        ridge=found.ridge.reshape(shape),
        covariance=covariance + unseen,
        intervals=intervals.reshape(*shape, 2),
        separable=diagnosis.separable,
    )
    return fit, found.solved


def at_chosen_ridge(
    data: Objective,
    shape: tuple[int, ...],
    given: Float[Array, "..."],
    stopping: Stopping,
    found: evidence.Estimate | None,
) -> Mode:
    """The mode under the prior that the labels choose, and the ridge that has the same mode."""
    base, scale = evidence.in_units(data, evidence.flat_scale(given, shape))
    zero = jnp.zeros_like(scale)
    found = found or evidence.estimate(base, zero, 1 + zero[0], stopping)
    precision = evidence.chosen_precision(base, found)
    objective = evidence.at_precision(base, precision)
    theta = implicit.minimiser(objective, found.theta)
    factor = uncertainty.covariance_factor(objective, theta, zero[:, None])
    mean, factor = evidence.corrected(base, precision, theta, factor, found.factor)
    return Mode(
        mean / scale,
        factor / scale[:, None],
        objective.ridge * objective.share(theta) * scale**2,
        found.converged,
        (given, found),
        uncertainty.size_variance(objective, mean, precision),
    )


def at_ridge(
    objective: Objective,
    shape: tuple[int, ...],
    radius: Float[Array, ""] | None,
    optimizer: optax.GradientTransformation | None,
    stopping: Stopping,
    solution: Solution | None = None,
) -> Mode:
    """The minimiser within the radius. Of the θ that fit equally well, it is the shortest."""
    constant, minimised, ridge = jax.lax.stop_gradient, objective, objective.ridge
    if radius is None:
        start = jnp.zeros_like(ridge)
        solution = solution or minimise(constant(objective), start, optimizer, stopping)
    else:
        steps = len(ridge) // shape[-1]
        solution, minimised = minimise_within(objective, radius, steps, optimizer, stopping)
    free, theta = free_directions(constant(minimised), solution.factor), solution.theta
    if radius is None and optimizer is None:
        theta = uncertainty.polished(constant(objective), solution, free)
    theta = implicit.minimiser(minimised, theta)
    shortest = theta - free @ (theta @ free)
    inside = radius is None or jnp.all(safe_norm(shortest.reshape(shape)) <= radius)
    return Mode(
        jnp.where(inside, shortest, theta),
        uncertainty.covariance_factor(objective, theta, free),
        ridge,
        solution.converged,
        solution,
        unseen=safe_divide(free @ free.T, ridge),
    )
