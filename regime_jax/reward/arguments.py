"""Checks of the arguments that `fit_reward` and `posterior` share."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from regime_jax._core import checks
from regime_jax._core.padding import padded
from regime_jax._core.tracing import is_plain

CONVENTION = (
    "a label is 1 if the second is preferred, 0 if the first, 0.5 for a tie (or any probability) "
    "and NaN for a skip"
)


def comparisons(
    differences: Any, answers: Any, counts: Any
) -> tuple[Float[Array, "N *shape"], Float[Array, "N"], Float[Array, "N"]]:
    """Check the differences, labels and weights. A plain call's are padded with skipped rows."""
    plain = is_plain(differences, answers, counts)
    # A large array is converted and padded in one pass.
    direct = plain and isinstance(differences, np.ndarray) and differences.dtype.kind == "f"
    rows = differences if direct else checks.floats("differences", differences)
    checks.shape("differences", rows, {"[N, d]": (None,) * 2, "[N, H, d]": (None,) * 3})
    if 0 in rows.shape[1:]:
        raise ValueError(f"differences has shape {rows.shape}, so it has no features")
    checks.weight_count(rows.shape[1:])
    data = labels(answers, rows.shape[:1]), weights(counts, len(rows))
    if plain:
        rows, data = padded(rows, 0), (padded(data[0], np.nan), padded(data[1], 0))
    return checks.finite("differences", rows), *data


def labels(value: Any, shape: tuple[int, ...]) -> Float[Array, "N"]:
    try:
        array = checks.floats("labels", value)
    except ValueError as error:
        raise ValueError(f"{error}; {CONVENTION}") from None
    checks.shape("labels", array, {"[N]": shape})
    rule = f"{CONVENTION}. Recode any -1: it is a tie in some data sets and a loss in others"
    checks.require("labels", array, lambda x: ~((x < 0) | (x > 1)), rule)
    return array


def weights(value: Any, count: int) -> Float[Array, "N"]:
    return non_negative("weights", np.ones(count) if value is None else value, {"[N]": (count,)})


def non_negative(name: str, value: Any, allowed: dict[str, tuple[int | None, ...]]) -> Array:
    array = checks.floats(name, value)
    checks.shape(name, array, allowed)
    checks.require(
        name, array, lambda x: np.isfinite(x) & (x >= 0), "it must be finite and 0 or more"
    )
    return array


def scale(value: Any, shape: tuple[int, ...]) -> Float[Array, "..."]:
    allowed: dict[str, tuple[int | None, ...]] = {"a single number": (), "[d]": shape[-1:]}
    return non_negative("scale", value, allowed | ({"[H, d]": shape} if len(shape) > 1 else {}))
