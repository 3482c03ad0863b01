"""A covariance kept as a square root of its inverse, and norms that are safe at zero."""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# On CPU this many terms fuse with what is around them, and beat a reduction many times over.
UNROLLED = 8


def fold(operation: Any, terms: Array) -> Array:
    """Reduce the leading axis by a ufunc, such as `jnp.add`."""
    if len(terms) <= UNROLLED:
        return functools.reduce(operation, terms)
    return operation.reduce(terms, 0)


def safe_sqrt(square: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The square root, with value and gradient 0 at 0 and below."""
    positive = square > 0
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, square, 1)), 0)


def safe_norm(vectors: Float[Array, "*batch d"]) -> Float[Array, "*batch"]:
    return safe_sqrt(jnp.sum(vectors**2, -1))


def safe_divide(top: Array, bottom: Array) -> Array:
    """`top / bottom`, with value and gradient 0 where `bottom` is 0."""
    nonzero = bottom != 0
    return jnp.where(nonzero, top / jnp.where(nonzero, bottom, 1), 0)


def within_radius(vectors: Float[Array, "*batch d"], radius: Array) -> Float[Array, "*batch d"]:
    """Project each vector onto the ball."""
    norms = safe_norm(vectors)[..., None]
    outside = norms > radius
    return vectors * jnp.where(outside, radius, 1) / jnp.where(outside, norms, 1)


def rank_one_update(
    factor: Float[Array, "*batch d d"], vector: Float[Array, "*batch d"]
) -> tuple[Float[Array, "*batch d d"], Float[Array, "*batch d"]]:
    """Sherman–Morrison for Λ + xxᵀ, on the factor W of Λ⁻¹ = WWᵀ.

    An explicit float32 inverse drifts by several percent when the vectors lie in a subspace; its
    square root does not. Returns the new factor, and the g for which Λ⁻¹ falls by ggᵀ.
    """
    whitened = jnp.vecmat(vector, factor)
    root = jnp.sqrt(1 + jnp.sum(whitened**2, -1, keepdims=True))
    gain = jnp.matvec(factor, whitened) / root
    return factor - (gain / (1 + root))[..., :, None] * whitened[..., None, :], gain


def quadratic_form(
    factor: Float[Array, "*batch d d"], vectors: Float[Array, "*batch n d"]
) -> Float[Array, "*batch n"]:
    """xᵀΛ⁻¹x for each row x."""
    return jnp.sum((vectors @ factor) ** 2, -1)


def first_best(scores: Float[Array, "n"]) -> Int[Array, ""]:
    """The first of the scores that are best up to rounding, so that batching cannot change it."""
    best = scores.max()
    return jnp.argmax(scores >= best - 1e-4 * jnp.abs(best))
