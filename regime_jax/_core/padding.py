"""Rounding a number of rows up, so that a plain call on growing data seldom compiles.

Each compiled size holds about a thousand memory maps for good, of the 65,530 that Linux allows.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

LEAST_ROOM = 256
# Above this many rows, padding is kept to a quarter of them.
DOUBLING_ROOM = 4096
# JAX takes a NumPy array without a copy if it begins at a multiple of this many bytes.
ALIGNMENT = 64


def room_for(rows: int) -> int:
    """Round up to a power of two, or for many rows to one of four sizes between two powers."""
    power = max(LEAST_ROOM, 1 << (rows - 1).bit_length())
    return power if power <= DOUBLING_ROOM else -(-rows // (power // 8)) * (power // 8)


def padded(rows: Any, fill: float, dtype: Any = float) -> Array:
    """Copy concrete rows into an array with a round number of them."""
    shape = (room_for(len(rows)), *np.shape(rows)[1:])
    kind = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    size = kind.itemsize * int(np.prod(shape))
    memory = np.empty(size + ALIGNMENT, np.uint8)
    array = memory[-memory.ctypes.data % ALIGNMENT :][:size].view(kind).reshape(shape)
    with np.errstate(over="ignore"):
        array[: len(rows)], array[len(rows) :] = rows, fill
    return jax.device_put(array)
