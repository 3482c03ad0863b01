"""Fitting comparisons that were collected elsewhere, from one CSV file."""

import functools
import math
import os
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from regime_jax.io.tables import Table, folded, read_table, readings
from regime_jax.study.episodes import checked_names
from regime_jax.study.history import LABELS
from regime_jax.study.weights import Weights, weigh

CONVENTION = (
    "1 if the second is preferred, 0 if the first, 0.5 for a tie, and empty if skipped. "
    "Name other labels with --first-label, --second-label and --tie-label"
)
SKIPS = ("", "skip", "na", "n/a", "nan")


def fit_table(
    path: str | os.PathLike[str],
    *,
    label: str = "label",
    columns: Sequence[str] = (),
    first: Sequence[str] = (),
    second: Sequence[str] = (),
    first_label: str | None = None,
    second_label: str | None = None,
    tie_label: str | None = None,
    weight: str | None = None,
    ridge: float | None = None,
) -> Weights:
    """Fit `columns` of differences (second minus first), or the paired `first` and `second`.

    With no `ridge` this is the plain maximum likelihood fit, as statistics packages report it,
    unless that is infinite. Then the ridge is chosen from the data.
    """
    if len(first) != len(second) or (first and columns):
        raise ValueError("give --columns, or else --first and --second with as many columns each")
    table = read_table(path, [label, *columns, *first, *second, *filter(None, [weight])])
    labels = _labels(table, label, first_label, second_label, tie_label)
    wanted = [*first, *second] or columns or table.numeric_columns(besides=[label, weight, "id"])
    if not wanted:
        raise ValueError(f"{path} has no column of numbers besides {label!r}: nothing was learned")
    names = checked_names(list(map(_shared_name, first, second)) or wanted)
    table, labels = table.select(~np.isnan(labels)), labels[~np.isnan(labels)]
    values = table.numbers([*wanted, *filter(None, [weight])])
    counts = values[:, -1] if weight else np.ones(len(labels))
    for row in np.flatnonzero(counts < 0)[:1]:
        raise table.error(row, f"the weight {counts[row]:g} is below 0")
    size = len(names)
    differences = values[:, size : 2 * size] - values[:, :size] if first else values[:, :size]

    fit = functools.partial(
        weigh, names, differences, labels, pairs=np.arange(len(labels)), counts=counts
    )
    result = fit(ridge=0.0 if ridge is None else ridge)
    if ridge is None and result.separated:
        result = fit(ridge=None)
        result.notes.append("The plain fit is infinite, so a ridge chosen from the data was used.")
    return result


def _labels(
    table: Table, column: str, first: str | None, second: str | None, tie: str | None
) -> Float[np.ndarray, "rows"]:
    named = {_meaning(word): value for word, value in [(first, 0), (second, 1), (tie, 0.5)] if word}
    if len(named) < sum(map(bool, (first, second, tie))):
        raise ValueError("--first-label, --second-label and --tie-label must differ")
    # A label that is named replaces the usual ones for the same outcome.
    usual: dict[str | float, float] = {0: 0, 1: 1, 0.5: 0.5, "first": 0, "second": 1}
    usual |= LABELS.items()
    known: dict[str | float, float] = dict.fromkeys(SKIPS, math.nan)
    known |= {word: value for word, value in usual.items() if value not in named.values()} | named
    cells = table.text(column)
    values = {cell: known.get(_meaning(cell)) for cell in set(cells)}
    for row, cell in enumerate(cells):
        if values[cell] is None:
            raise table.error(row, f"the label {cell!r} is unknown. A label is {CONVENTION}")
    return np.array([values[cell] for cell in cells], float)


def _meaning(cell: str) -> str | float:
    """1, 1.0 and 1,0 are one label, and so are `Left` and `left`."""
    return min(readings(cell).values(), key=abs, default=folded(cell))


def _shared_name(first: str, second: str) -> str:
    """`price` for price_A and price_B, or for left_price and right_price."""
    words = [name.replace(".", "_").replace(" ", "_").split("_") for name in (first, second)]
    shared = [one for one, other in zip(*words, strict=False) if folded(one) == folded(other)]
    return "_".join(shared) or f"{second} - {first}"
