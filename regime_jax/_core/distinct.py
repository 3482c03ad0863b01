"""Finding the different rows of an array under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def distinct_rows(rows: Float[Array, "U n"], most: int) -> tuple[Array, Int[Array, "U"]]:
    """The different rows, padded to `most`, and each row's place among them, by a 64-bit hash."""
    bits = jax.lax.bitcast_convert_type(rows.astype(jnp.float32), jnp.uint32)
    odd = np.random.default_rng(0).integers(2**32, size=(2, 2, rows.shape[1]), dtype=np.uint32) | 1
    mixed = (bits[:, None] ^ bits[:, None] >> 16) * odd[0]
    hashes = jnp.sum((mixed ^ mixed >> 15) * odd[1], -1, dtype=jnp.uint32)
    _, firsts, places = jnp.unique(hashes, True, True, axis=0, size=most)
    return rows[firsts], places.ravel()
