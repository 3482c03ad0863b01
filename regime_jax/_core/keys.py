"""Random keys that are cheap to compile.

On a CPU each use of JAX's default generator, Threefry, is a loop of about ten kernels, where Philox
is one. So kernels draw with Philox. The keys that they pass on are Threefry's, because some of
`jax.random`'s samplers, which users' code may call, take no other kind.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key, PRNGKeyArray

from regime_jax._core.tracing import kernel


def philox(key: PRNGKeyArray) -> PRNGKeyArray:
    """Relabel a key's first 64 bits as a Philox key, to draw from."""
    return jax.random.wrap_key_data(jnp.resize(jax.random.key_data(key), (2,)), impl="philox4x32")


@kernel()
def fold_in(key: PRNGKeyArray, number: Any) -> PRNGKeyArray:
    """Derive a key from a key and a whole number."""
    bits = jax.random.key_data(jax.random.fold_in(philox(key), number))
    # Or else each kernel that reads the key would compile its own copy of the rounds.
    return jax.random.wrap_key_data(jax.lax.optimization_barrier(bits), impl="threefry2x32")


@kernel("count")
def split(key: PRNGKeyArray, count: int = 2, start: Any = 0) -> Key[Array, "count"]:
    """Derive the keys numbered from `start`. None depends on how many others there are."""
    return jax.vmap(fold_in, (None, 0))(key, start + jnp.arange(count))
