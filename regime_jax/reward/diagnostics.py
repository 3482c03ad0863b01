"""What the labels leave open: directions that they cannot see, and directions that they separate.

Both are properties of the data, and do not depend on the ridge or on the weights' sizes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from regime_jax._core.batching import one_at_a_time, when
from regime_jax._core.factor import inverse_root
from regime_jax._core.linalg import safe_divide
from regime_jax._core.tracing import kernel
from regime_jax.reward.descent import Stopping
from regime_jax.reward.likelihood import Objective, gram, objective_of, usual_sizes
from regime_jax.reward.solvers import minimise

# A separated margin grows by about 1 in a step, so it cannot pass for converged at this.
SEPARATION_STOPPING = Stopping(tolerance=1e-3, limit=100)
# With no ridge, the margins of separated rows pass this on their way to infinity.
CERTAIN_MARGIN = 10
# Whitened, a direction that the rows span has size near 1, and one that they miss near 1e-7.
UNSEEN = 1e-4
# A feature takes part in a subspace when its axis has this squared projection on it.
INVOLVED = 1e-4
# While no variance is inflated this much by the other features, the rank is plainly full.
COLLINEAR = 1e3
# A row this many times the usual size would hide the others from the checks above.
EXTREME = 10

# The number of dimensions that some rows miss, and each feature's part in those.
Missed = tuple[Float[Array, ""], Float[Array, "D"]]


class Diagnosis(NamedTuple):
    rank: Int[Array, ""]
    unidentified: Bool[Array, "D"]
    separated: Bool[Array, "D"]
    separable: Bool[Array, ""]


@kernel()
def diagnose(
    differences: Float[Array, "N *shape"], labels: Float[Array, "N"], weights: Float[Array, "N"]
) -> Diagnosis:
    objective = balanced(objective_of(*jax.lax.stop_gradient((differences, labels, weights))))
    rows = objective.differences
    used = (objective.weights > 0).astype(rows.dtype)
    overlapping = used * ~certain_rows(objective, used)
    sizes = jnp.sqrt(used @ rows**2)
    sizes = jnp.where(sizes > 0, sizes, 1)
    none = jnp.zeros_like(sizes[0]), jnp.zeros_like(sizes)

    def missed(last: tuple[Missed, Array], some: Float[Array, "N"]) -> tuple[Any, Missed]:
        def computed() -> Missed:
            moments = gram(rows, some)
            whitening = inverse_root(moments, none[1])

            def counted() -> Missed:
                whitened = gram(rows @ whitening, some)
                basis = _null_space(whitened, whitening * sizes[:, None])
                return _nullity(whitened), jnp.sum(basis**2, 1)

            return when(collinear(whitening, jnp.diagonal(moments)), counted, none)

        found = when(some.any() & jnp.any(some != last[1]), computed, last[0])
        found = jax.tree.map(lambda *both: jnp.where(some.any(), *both), found, everything)
        return (found, some), found

    # Only the flags need an eigendecomposition, so a run, which reads none, compiles none.
    everything = none[0] + len(sizes), none[1] + 1
    sets = jnp.stack([used, overlapping])
    nullities, (unseen, unbounded) = jax.lax.scan(missed, (everything, 0 * used), sets)[1]
    # Leaving out the certain rows frees the separated directions. The doubling keeps one unbeaten
    # team from implicating the rest of a league, whose common level was free already.
    separated = unbounded > jnp.minimum(2 * unseen, (1 + unseen) / 2) + INVOLVED
    rank = rows.shape[1] - nullities[0].astype(jnp.int32)
    return Diagnosis(rank, unseen > INVOLVED, separated, nullities[1] > nullities[0])


def balanced(objective: Objective) -> Objective:
    """Scale the columns, and shrink any extreme row, which changes neither rank nor separation."""
    used = objective.weights > 0
    rows = jnp.where(used[:, None], objective.differences, 0)
    rows = safe_divide(rows, usual_sizes(rows, used))
    rows /= jnp.maximum(jnp.abs(rows).max(1, keepdims=True) / EXTREME, 1)
    return objective._replace(differences=rows, log_sizes=jnp.zeros_like(objective.labels))


def certain_rows(objective: Objective, used: Float[Array, "N"]) -> Bool[Array, "N"]:
    """The rows that the plain maximum-likelihood fit predicts with certainty."""
    decisive = (objective.labels == 0) | (objective.labels == 1)
    zero = jnp.zeros_like(objective.ridge)
    # Any doubt at all bounds a margin, so every soft label counts as a tie.
    plain = objective._replace(labels=jnp.where(decisive, objective.labels, 0.5), weights=used)
    margins = plain.differences @ minimise(plain, zero, None, SEPARATION_STOPPING).theta
    return (2 * plain.labels - 1) * margins > CERTAIN_MARGIN


def collinear(factor: Float[Array, "D D"], diagonal: Float[Array, "D"]) -> Bool[Array, ""]:
    """Whether a matrix may be singular, from its diagonal and its inverse's square root."""
    return jnp.any((jnp.sum(factor**2, 1) * diagonal > COLLINEAR) | (diagonal == 0))


def _nullity(moments: Float[Array, "D D"]) -> Float[Array, ""]:
    """The number of eigenvalues below `UNSEEN`, from one Cholesky factorisation."""
    factor = inverse_root(moments, jnp.full(len(moments), UNSEEN, moments.dtype))
    # Its eigenvalues are above a half for those. Each step takes them further towards 1 or 0.
    projector = jax.lax.while_loop(
        lambda state: (jnp.trace(state[0]) - jnp.sum(state[0] ** 2) > 0.2) & (state[1] < 20),
        lambda state: (
            state[0] @ state[0] @ (3 * jnp.eye(len(moments)) - 2 * state[0]),
            state[1] + 1,
        ),
        (UNSEEN * factor @ factor.T, 0),
    )[0]
    return jnp.round(jnp.trace(projector))


@one_at_a_time
def _null_space(moments: Float[Array, "D D"], axes: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """An orthonormal basis, padded with zero columns, of the directions that the rows miss.

    `moments` are the rows' along the whitening `axes`. Whitening first doubles the digits, so that
    float32 can tell correlated features from equal ones.
    """
    values, directions = jnp.linalg.eigh(moments)
    return jnp.linalg.qr(axes @ directions)[0] * (values < UNSEEN)


def free_directions(objective: Objective, factor: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """A basis of the directions that no label sees, when the ridge is too small to hold them.

    Rounding errors move θ freely along them. `factor` need only be roughly the Hessian's.
    """
    diagonal = objective.diagonal()
    lost = jnp.max(objective.ridge) <= 256 * jnp.finfo(diagonal.dtype).eps * jnp.max(diagonal)

    def basis() -> Float[Array, "D D"]:
        rows = (
            objective.differences * jnp.minimum(EXTREME * jnp.exp(-objective.log_sizes), 1)[:, None]
        )
        used = (objective.weights > 0).astype(rows.dtype)
        whitening = inverse_root(gram(rows, used), jnp.zeros_like(diagonal))
        return _null_space(gram(rows @ whitening, used), whitening)

    return when(lost & collinear(factor, diagonal), basis, jnp.zeros_like(factor))
