"""The prior that the labels choose.

On features of unit size, each weight has the hyperbolic prior exp(−√(1 + αθ²)). It is normal near
0 and has exponential tails, so a few large weights do not loosen the prior on the rest, and it is
log-concave, so the fit has one optimum. α is MacKay's fixed point of the Laplace evidence.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from regime_jax._core.batching import when
from regime_jax._core.factor import inverse_root, solve
from regime_jax._core.linalg import safe_divide, safe_norm
from regime_jax.reward import implicit
from regime_jax.reward.descent import Progress, Stopping, beginning, descend, search_line
from regime_jax.reward.likelihood import PARALLEL_ELEMENTS, Objective, gram
from regime_jax.reward.solvers import minimise
from regime_jax.reward.unanimity import revised_units
from regime_jax.reward.walls import within_walls

# The hyperprior is worth this many weights of size 1, which keeps α off 0 and ∞.
HYPERPRIOR = 1
# The share of α that a veto keeps.
VETO_SHARE = 1e-6
# From this many rows for each weight, a Hessian costs many steps.
MANY_ROWS = 50
# The labels' information is computed again once the margins have moved by this share.
MAX_DRIFT = 0.02


class Estimate(NamedTuple):
    """The posterior's mode and the square root of its covariance, on features of unit size."""

    theta: Float[Array, "D"]
    factor: Float[Array, "D D"]
    precision: Float[Array, ""]
    converged: Bool[Array, ""]


class Memory(NamedTuple):
    """The last step's factor and α. `drift` is how far the margins are from the `information`'s."""

    factor: Float[Array, "D D"]
    precision: Float[Array, ""]
    next_precision: Float[Array, ""]
    information: Float[Array, "D D"]
    drift: Float[Array, ""]
    stale: Bool[Array, ""]


def in_units(data: Objective, scale: Float[Array, "D"]) -> tuple[Objective, Float[Array, "D"]]:
    """The labels on features of unit size, under the prior at α = 1, and those units.

    Its ridge is 1 for an ordinary weight, and falls with the chance of a veto.
    """
    units, ordinary = revised_units(data, scale)
    rows = jnp.where(data.weights[:, None] > 0, data.differences, 0) / units
    ridge, tail = jnp.maximum(ordinary, VETO_SHARE), jnp.ones((), rows.dtype)
    return data._replace(differences=rows, ridge=ridge, tail=tail), units


def at_precision(objective: Objective, precision: Float[Array, ""]) -> Objective:
    return objective.with_ridge(precision * objective.ridge)


def estimate(
    objective: Objective, theta: Float[Array, "D"], precision: Float[Array, ""], stopping: Stopping
) -> Estimate:
    """Solve for θ and α together, from the given ones. This carries no gradient."""
    objective, theta, precision = jax.lax.stop_gradient((objective, theta, precision))
    rows, size = objective.differences.shape
    if rows >= MANY_ROWS * size and rows * size >= PARALLEL_ELEMENTS:
        # α then hardly moves θ, so this comes close without a Hessian of all the rows.
        theta = minimise(at_precision(objective, precision), theta, None, stopping).theta
    solver = evidence_newton(objective, precision, stopping.tolerance)
    theta, progress = descend(objective, solver, theta, stopping)
    last = progress.memory
    return Estimate(theta, last.factor, last.precision, progress.error <= stopping.tolerance)


def determined(objective: Objective, theta: Array, factor: Float[Array, "D D"]) -> Float[Array, ""]:
    """The number of weights that the labels and the hyperprior determine."""
    return jnp.sum(1 - objective.stiffness(theta) * jnp.sum(factor**2, 1)) + HYPERPRIOR


def prior_energy(objective: Objective, theta: Array, precision: Array) -> Float[Array, ""]:
    """The weights' squared size under the prior. At the best α it equals `determined`."""
    return objective.pull(theta) @ theta + precision * HYPERPRIOR


def evidence_newton(
    objective: Objective, start: Float[Array, ""], tolerance: Float[Array, ""] | float
) -> optax.GradientTransformation:
    """A Newton step in θ, then one in log α."""

    def init(theta: Float[Array, "D"]) -> Progress:
        blank = jnp.diag(theta)
        memory = Memory(blank, start, start, blank, jnp.zeros_like(start), jnp.array(True))
        return beginning(objective.differences @ theta, memory)

    def update(_: Array, progress: Progress, theta: Array) -> tuple[Array, Progress]:
        last: Memory = progress.memory
        precision = last.next_precision
        current = at_precision(objective, precision)
        gradient = current.gradient(theta, progress.margins)
        information = when(
            last.stale,
            lambda: gram(current.differences, current.curvatures(progress.margins)),
            last.information,
        )
        factor = inverse_root(information, current.stiffness(theta))
        direction = -solve(factor, gradient)
        length, margins, error = search_line(current, theta, progress.margins, gradient, direction)
        step = length * direction
        pull, energy = current.pull(theta + step), prior_energy(current, theta + step, precision)
        count = determined(current, theta, factor)
        excess = jnp.log(count / energy)
        # A larger α shrinks θ, which asks for a larger one still: anticipate that.
        feedback = pull @ solve(factor, pull) / energy
        change = jnp.clip(excess / jnp.maximum(1 - feedback, 0.5), -2, 2)
        # An error in the information moves α only through the weights that the prior determines.
        drift = jnp.where(last.stale, 0, last.drift) + error
        stale = (drift > MAX_DRIFT) | (
            drift * (len(theta) + HYPERPRIOR - count) > tolerance * count
        )
        memory = Memory(factor, precision, precision * jnp.exp(change), information, drift, stale)
        return step, progress.after(margins, error + jnp.abs(change), memory)

    return optax.GradientTransformation(init, update)


def chosen_precision(objective: Objective, found: Estimate) -> Float[Array, ""]:
    """The estimate's α, with its gradient with respect to the data."""
    return implicit.root(imbalance, found.precision[None], (objective, found.theta))[0]


def imbalance(
    precision: Float[Array, "1"], objective: Objective, theta: Float[Array, "D"]
) -> Float[Array, "1"]:
    objective = at_precision(objective, precision[0])
    theta = implicit.minimiser(objective, theta)
    count = determined(objective, theta, objective.factor(theta))
    return jnp.log(prior_energy(objective, theta, precision) / count)


def corrected(
    base: Objective,
    precision: Float[Array, ""],
    theta: Float[Array, "D"],
    factor: Float[Array, "D D"],
    rough: Float[Array, "D D"],
    clearance: float | None = None,
) -> tuple[Float[Array, "D"], Float[Array, "D D"]]:
    """The Laplace approximation at the mode `theta`, mended where the likelihood is one-sided."""
    ordinary = base.ridge > 0.5
    objective = at_precision(base, precision)
    mean, factor = within_walls(objective, theta, factor, rough, ordinary, clearance)
    return mean, one_sided(base, precision, theta, factor)


def one_sided(
    base: Objective, precision: Array, theta: Float[Array, "D"], factor: Float[Array, "D D"]
) -> Float[Array, "D D"]:
    """Narrow a veto, so that two standard deviations reach where its labels lose two nats.

    Its likelihood is an exponential wall on one side, and flat on the other. The Laplace
    approximation sees only the flat side, and would give samples the sign that the labels rule out.
    """
    slopes = jnp.abs(at_precision(base, precision).pull(theta))
    curvatures = base.curvatures(base.differences @ theta) @ base.differences**2
    steepness = safe_divide(curvatures, slopes)
    distance = safe_divide(jnp.log1p(2 * safe_divide(steepness, slopes)), steepness)
    narrowing = jnp.minimum(1, safe_divide(distance, 2 * safe_norm(factor)))
    narrowing = jnp.where(steepness > 0, narrowing, 1)
    # At α = 1, the ridge is the chance of being no veto.
    return factor * (narrowing + base.ridge * (1 - narrowing))[:, None]


def flat_scale(scale: Float[Array, "..."], shape: tuple[int, ...]) -> Float[Array, "D"]:
    """One unit for each weight. A feature that never varies has no unit, so it gets 1."""
    return jnp.broadcast_to(jnp.where(scale == 0, 1, scale), shape).ravel()
