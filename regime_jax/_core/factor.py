"""Factorisations: the square root of an inverse Hessian that may be singular, and eigenvectors."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax._core.batching import one_at_a_time

# The jitter in units of rounding error: where it starts, its growth, and where it gives up.
FIRST_JITTER = 4
JITTER_GROWTH = 16
LAST_JITTER = 2**14
LARGEST_SUBSTITUTION = 256


@jax.custom_jvp
@one_at_a_time
def inverse_root(information: Float[Array, "D D"], ridge: Float[Array, "D"]) -> Float[Array, "D D"]:
    """The upper triangular W for which WWᵀ = (information + diag(ridge))⁻¹.

    A ridge that would be lost in the information's rounding is raised until the factorisation is
    sound. A feature with neither information nor ridge gets variance 1.
    """
    rounding = jnp.finfo(ridge.dtype).eps * jnp.diagonal(information)
    identity = jnp.eye(len(ridge), dtype=ridge.dtype)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        jitter = state[1]
        added = jnp.maximum(ridge, jitter * rounding)
        added = jnp.where(added + jnp.diagonal(information) > 0, added, 1)
        lower = jax.lax.linalg.cholesky(information + identity * added, symmetrize_input=False)
        # No exact pivot is below what was added, so a smaller one is rounding error.
        sound = jnp.all(jnp.diagonal(lower) ** 2 >= added / 2)
        return lower, jitter * JITTER_GROWTH, ~sound & (jitter < LAST_JITTER)

    first = (information, jnp.asarray(FIRST_JITTER, ridge.dtype), jnp.array(True))
    lower = jax.lax.while_loop(lambda state: state[2], attempt, first)[0]
    return lower_inverse(lower).T


def lower_inverse(lower: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """Invert a lower triangular matrix."""
    if len(lower) > LARGEST_SUBSTITUTION:
        return triangular_inverse(lower)
    return jax.lax.platform_dependent(lower, cpu=substitution, default=triangular_inverse)


def triangular_inverse(lower: Float[Array, "D D"]) -> Float[Array, "D D"]:
    identity = jnp.eye(len(lower), dtype=lower.dtype)
    return jax.lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def substitution(lower: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """The same without BLAS, whose threads stall for milliseconds when the cores are busy."""

    def add_row(row: Array, inverse: Array) -> Array:
        unit = jnp.arange(len(lower)) == row
        return inverse.at[row].set((unit - lower[row] @ inverse) / lower[row, row])

    return jax.lax.fori_loop(0, len(lower), add_row, jnp.zeros_like(lower))


@inverse_root.defjvp
def inverse_root_tangent(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    factor = inverse_root(*primals)
    change = factor.T @ (tangents[0] + jnp.diag(tangents[1])) @ factor
    return factor, -factor @ (jnp.triu(change) + jnp.triu(change, 1)) / 2


@one_at_a_time
def eigen(symmetric: Float[Array, "D D"]) -> tuple[Float[Array, "D"], Float[Array, "D D"]]:
    """The eigenvalues, least first, and the eigenvectors as columns."""
    return tuple(jnp.linalg.eigh(symmetric))


def solve(factor: Float[Array, "D D"], vector: Float[Array, "D"]) -> Float[Array, "D"]:
    """The inverse Hessian times a vector."""
    return factor @ (vector @ factor)
