"""Argument checks. Shapes are always checked; values are checked when they are concrete."""

import difflib
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from regime_jax._core.tracing import is_traced

# Wide enough for float32 rounding over a long row, and far below any real mistake.
SUM_TOLERANCE = 1e-4
# The most numbers that one stage may keep: 8 GB in float32.
MAX_NUMBERS = 2 * 10**9
# A covariance of this many weights takes 1.6 GB, and a fit keeps several.
MAX_WEIGHTS = 20_000


def floats(name: str, value: Any) -> Array:
    """`value` in the default float type, so that 1, 1.0 and float32(1) compile once."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    if isinstance(value, jax.Array):
        return value if value.dtype == dtype and not value.weak_type else value.astype(dtype)
    if not isinstance(value, np.ndarray) and is_traced(value):
        return jnp.asarray(value, dtype)
    try:
        if value is None:
            raise TypeError("it is None")
        with np.errstate(over="ignore"):
            return jax.device_put(np.asarray(value, dtype))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None


def require(name: str, value: Any, holds: Callable[[np.ndarray], Any], rule: str) -> None:
    """Refuse the first entry of a concrete array for which `holds` is false."""
    if is_traced(value):
        return
    array = np.asarray(value)
    good = np.asarray(holds(array))
    if not good.all():
        index = np.unravel_index(np.argmin(good), good.shape)
        raise ValueError(f"{entry(name, index)} is {array[index]:g}, but {rule}")


def entry(name: str, index: tuple[Any, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def finite(name: str, value: Any) -> Array:
    array = floats(name, value)
    require(name, array, np.isfinite, "it must be finite")
    return array


def scalar(name: str, value: Any, *, positive: bool = False, most: float | None = None) -> Array:
    """One number that is at least 0 (or above it), and finite unless `most` is infinite."""
    array = floats(name, value)
    shape(name, array, {"a single number": ()})
    if positive:
        require(name, array, lambda x: x > 0, "it must be above 0")
    else:
        require(name, array, lambda x: x >= 0, "it must be 0 or more")
    if most is None:
        return finite(name, array)
    require(name, array, lambda x: x <= most, f"it must be at most {most:g}")
    return array


def count(name: str, value: Any, *, least: int = 1, most: int = 2**31 - 1) -> int:
    """A size. Sizes fix array shapes, so they cannot be traced."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} fixes array shapes, so it must be static under jit and vmap")
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if int(value) > most:
        raise ValueError(f"{name} is {value:,}, above the limit of {most:,}")
    return int(value)


def weight_count(shape: tuple[int, ...]) -> None:
    """Refuse a θ whose covariance would be too large."""
    count("the number of weights", math.prod(shape), least=0, most=MAX_WEIGHTS)


def storage(what: str, *sizes: int) -> None:
    """Refuse work that would keep too large an array, before any of it is done."""
    if (total := math.prod(sizes)) > MAX_NUMBERS:
        raise ValueError(
            f"{what} would take {4 * total / 1e9:,.0f} GB, above the limit of "
            f"{4 * MAX_NUMBERS / 1e9:.0f} GB"
        )


def shape(name: str, array: Any, allowed: dict[str, tuple[int | None, ...]]) -> None:
    """Refuse any shape but the allowed ones, given by their axes' names. None is any size."""
    for sizes in allowed.values():
        if len(sizes) == array.ndim and all(
            wanted in (None, given) for wanted, given in zip(sizes, array.shape, strict=True)
        ):
            return
    wanted = " or ".join(
        f"{axes} = {sizes}".replace("None", "any") if any(sizes) else axes
        for axes, sizes in allowed.items()
    )
    raise ValueError(f"{name} has shape {array.shape}, but should be {wanted}")


def distributions(name: str, value: Any) -> None:
    """The last axis holds probabilities that sum to 1."""
    if is_traced(value):
        return
    require(name, value, lambda x: np.isfinite(x) & (x >= 0), "it must be a probability")
    totals = np.asarray(value).sum(-1, dtype=np.float64)
    wrong = np.abs(totals - 1) > SUM_TOLERANCE
    if wrong.any():
        index = np.unravel_index(np.argmax(wrong), wrong.shape)
        raise ValueError(f"{entry(name, index)} sums to {totals[index]:.6g}, but must sum to 1")


def indices(name: str, value: Any, size: int) -> Array:
    """Whole numbers below `size`. JAX would clamp the others without a word."""
    if not is_traced(value):
        value = np.asarray(value)
        if value.dtype.kind not in "iuf":
            raise ValueError(f"{name} must be an array of whole numbers, not of {value.dtype}")
        rule = f"it must be a whole number from 0 to {size - 1}"
        require(name, value, lambda x: (x >= 0) & (x < size) & (x == np.floor(x)), rule)
        return jax.device_put(value.astype(np.int32))
    return jnp.asarray(value, jnp.int32)


def choice(name: str, value: Any, options: Iterable[str]) -> str:
    """One of `options`; a misspelt one is refused with the nearest."""
    options = list(options)
    if isinstance(value, str) and value in options:
        return value
    nearest = difflib.get_close_matches(str(value), options, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"unknown {name} {value!r}.{hint} The choices are: {', '.join(options)}")


def key(value: Any) -> Array:
    """One random key, old-style or typed."""
    if getattr(value, "shape", None) == (2,) and value.dtype == np.uint32:
        return jax.random.wrap_key_data(value)
    if not (isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)):
        raise ValueError(f"key must be made by jax.random.key(seed), not {type(value).__name__}")
    if value.ndim:
        raise ValueError(f"key has shape {value.shape}: pass one key, or use jax.vmap for many")
    return value


def step(value: Any, horizon: int) -> None:
    if not 0 <= count("step", value, least=-(2**31)) < horizon:
        raise ValueError(f"step is {value}, but the policy plans steps 0 to {horizon - 1}")


def episode_steps(name: str, number: int, steps: Any) -> np.ndarray:
    """One logged episode's values, as an array of finite numbers with a row for each step."""
    try:
        array = np.asarray(steps)
    except ValueError:
        raise ValueError(f"episode {number}'s {name} differ in shape from step to step") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"episode {number}'s {name} must be numbers, not of type {array.dtype}")
    if array.ndim == 0:
        raise ValueError(
            f"episode {number}'s {name} are one number. Give an array for each episode"
        )
    if array.size == 0:
        raise ValueError(f"episode {number} has no {name}")
    if not (sound := np.isfinite(array).reshape(len(array), -1).all(1)).all():
        at = sound.argmin()
        raise ValueError(f"episode {number}'s {name} are not finite at step {at}: {array[at]}")
    return array


def episode_length(number: int, observations: int, actions: int) -> None:
    """Refuse a logged episode that has not one more observation than actions."""
    if observations != actions + 1:
        lacking = ": the one after its last action is missing" if observations == actions else ""
        raise ValueError(
            f"episode {number} has {actions:,} actions and {observations:,} observations, but "
            f"needs {actions + 1:,}{lacking}"
        )


def theta(value: Any, horizon: int, dimension: int) -> Array:
    array = finite("theta", value)
    shape("theta", array, {"[d]": (dimension,), "[H, d]": (horizon, dimension)})
    return array
