"""The fit at a given ridge: the default quasi-Newton method, or the user's optax optimizer."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from regime_jax._core.batching import when
from regime_jax._core.factor import solve
from regime_jax._core.linalg import safe_divide
from regime_jax.reward.descent import (
    Progress,
    Stopping,
    beginning,
    descend,
    search_line,
    step_error,
)
from regime_jax.reward.likelihood import SAMPLE_ROWS, Objective

# The first Hessian comes from at least this many rows for each feature, and one row in so many.
SKETCH_ROWS, SKETCH_SHARE = 20, 6
# A Hessian costs as much as several steps, so it is recomputed only this often.
NEWTON_PERIOD = 10
EXTREME_ROW = 100
JUDGING_PERIOD = 64


class Secant(NamedTuple):
    """BFGS's memory: the inverse Hessian is factor @ factor.T."""

    factor: Float[Array, "D D"]
    step: Float[Array, "D"]
    gradient: Float[Array, "D"]
    stale: Bool[Array, ""]


class Solution(NamedTuple):
    """`factor` is the solver's last estimate of the inverse Hessian's square root."""

    theta: Float[Array, "D"]
    factor: Float[Array, "D D"]
    converged: Bool[Array, ""]


def minimise(
    objective: Objective,
    start: Float[Array, "D"],
    optimizer: optax.GradientTransformation | None,
    stopping: Stopping,
) -> Solution:
    solver = (
        quasi_newton(objective)
        if optimizer is None
        else judged(objective, optimizer, stopping.tolerance)
    )
    theta, progress = descend(objective, solver, start, stopping)
    factor = progress.memory.factor if optimizer is None else progress.memory[0]
    return Solution(theta, factor, progress.error <= stopping.tolerance)


def quasi_newton(objective: Objective) -> optax.GradientTransformation:
    """BFGS, started from the Hessian of a sample of rows and restarted from the exact one.

    An easy problem never pays for the exact Hessian; a hard one is solved as by Newton's method.
    """

    def init(theta: Float[Array, "D"]) -> Progress:
        rows = max(SKETCH_ROWS * len(theta), SAMPLE_ROWS, len(objective.labels) // SKETCH_SHARE)
        sample = objective.thinned(rows)
        zero = jnp.zeros_like(theta)
        memory = Secant(sample.factor(theta), zero, zero, jnp.array(False))
        # Most fits start at 0, and a pass over the data is a tenth of an easy fit.
        margins = when(jnp.any(theta), lambda: objective.differences @ theta, 0 * objective.labels)
        return beginning(margins, memory)

    def update(gradient: Array, progress: Progress, theta: Array) -> tuple[Array, Progress]:
        last = progress.memory
        factor = secant_update(last.factor, last.step, gradient - last.gradient, last.gradient)
        factor = when(last.stale, lambda: objective.factor(theta, progress.margins), factor)
        direction = -solve(factor, gradient)
        length, margins, error = search_line(
            objective, theta, progress.margins, gradient, direction
        )
        stale = (progress.iteration % NEWTON_PERIOD == NEWTON_PERIOD - 1) | (length < 0.1)
        # An extreme row's curvature vanishes within a few steps, and BFGS would remember it.
        stale |= objective.log_sizes.max(initial=0) > math.log(EXTREME_ROW)
        step = length * direction
        return step, progress.after(margins, error, Secant(factor, step, gradient, stale))

    return optax.GradientTransformation(init, update)


def secant_update(
    factor: Float[Array, "D D"],
    step: Float[Array, "D"],
    change: Float[Array, "D"],
    gradient: Float[Array, "D"],
) -> Float[Array, "D D"]:
    """BFGS on the square root, which rounding cannot make indefinite (Brodlie's product form).

    `step` went against the factor's image of `gradient`, and moved that gradient by `change`.
    """
    curvature = jnp.maximum(step @ change, 0)
    whitened = gradient @ factor
    along = safe_divide(whitened, jnp.sqrt(curvature) * jnp.linalg.norm(whitened))
    return factor - jnp.outer(step, along + safe_divide(change @ factor, curvature))


def judged(
    objective: Objective,
    optimizer: optax.GradientTransformation,
    tolerance: Float[Array, ""] | float,
) -> optax.GradientTransformation:
    """Run any optimizer, and judge its error by the Newton step that it has left to take.

    The optimizer sees the mean loss over features of unit size, so that a learning rate means the
    same on any data.
    """
    optimizer = optax.with_extra_args_support(optimizer)
    total = jnp.sum(objective.weights)
    total = jnp.where(total > 0, total, 1)
    units = jnp.sqrt((objective.weights @ objective.differences**2 + 4 * objective.ridge) / total)
    units = jnp.where(units > 0, units, 1)

    def mean_loss(scaled: Float[Array, "D"]) -> Float[Array, ""]:
        return objective.value(scaled / units) / total

    def init(theta: Float[Array, "D"]) -> Progress:
        memory = (jnp.diag(units), optimizer.init(theta * units))
        return beginning(objective.differences @ theta, memory)

    def update(gradient: Array, progress: Progress, theta: Array) -> tuple[Array, Progress]:
        factor, state = progress.memory
        due = progress.iteration % JUDGING_PERIOD == 0
        factor = when(due, lambda: objective.factor(theta, progress.margins), factor)
        shifts = -objective.differences @ solve(factor, gradient)
        error = step_error(objective, progress.margins, shifts)
        scaled, slope = theta * units, gradient / (units * total)
        step, state = optimizer.update(
            slope, state, scaled, value=mean_loss(scaled), grad=slope, value_fn=mean_loss
        )
        step = jnp.where(error > tolerance, step / units, 0)
        return step, progress.after(objective.differences @ (theta + step), error, (factor, state))

    return optax.GradientTransformation(init, update)
