"""A covariance kept as a square root of its inverse, and norms that are safe at zero."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from regime_jax._core.factor import inverse_root, lower_inverse

# On CPU this many terms fuse with what is around them, and beat a reduction many times over.
UNROLLED = 8


def fold(operation: Any, terms: Array, unrolled: int = UNROLLED) -> Array:
    """Reduce the leading axis by a ufunc, such as `jnp.add`."""
    if len(terms) <= unrolled:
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


def low_rank_update(
    factor: Float[Array, "m d"], whitened: Float[Array, "n d"]
) -> tuple[Float[Array, "m d"], Float[Array, "n n"]]:
    """Woodbury's update for Λ + XᵀX, on the factor W of Λ⁻¹ = WWᵀ. `whitened` is XW.

    For one row it is Sherman–Morrison. An explicit float32 inverse drifts by several percent when
    the rows lie in a subspace; its square root does not. Returns the new factor,
    and the U for which UUᵀ = (I + XΛ⁻¹Xᵀ)⁻¹.
    """
    products, identity = whitened @ whitened.T, jnp.eye(len(whitened), dtype=factor.dtype)
    if len(whitened) == 1:
        root = jax.lax.rsqrt(1 + products)
        mixing = root**2 / (1 + root)
    else:
        root = inverse_root(products, jnp.diagonal(identity))
        mixing = root @ lower_inverse(identity + root.T) @ root.T
    return factor - (factor @ whitened.T) @ (mixing @ whitened), root


def rank_one_update(
    factor: Float[Array, "*batch d d"], vector: Float[Array, "*batch d"]
) -> tuple[Float[Array, "*batch d d"], Float[Array, "*batch d"]]:
    """`low_rank_update` for Λ + xxᵀ. Returns the new factor, and the g by whose ggᵀ Λ⁻¹ falls."""
    if vector.ndim > 1:
        return jax.vmap(rank_one_update)(factor, vector)
    whitened = (vector @ factor)[None]
    updated, root = low_rank_update(factor, whitened)
    return updated, (factor @ whitened.T)[:, 0] * root[0, 0]


def quadratic_form(
    factor: Float[Array, "*batch d d"], vectors: Float[Array, "*batch n d"]
) -> Float[Array, "*batch n"]:
    """xᵀΛ⁻¹x for each row x."""
    return jnp.sum((vectors @ factor) ** 2, -1)


def first_best(scores: Float[Array, "n"]) -> Int[Array, ""]:
    """The first of the scores that are best up to rounding, so that batching cannot change it."""
    best = scores.max()
    return jnp.argmax(scores >= best - 1e-4 * jnp.abs(best))
