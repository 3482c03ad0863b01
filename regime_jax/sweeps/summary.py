"""Means, intervals and label costs from a sweep's rows. Its axes are the columns before `seed`.

A cell is measured by its gap, or by its value if its task has no known optimum. A failed run counts
as random actions do, because leaving it out would flatter its method.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from regime_jax._core import checks

FAILED_GAP = 1.0
TASK_AXES = ("env", "env.name")
VALUE_COLUMNS = ("value", "random_value", "steps_used")
RESAMPLES = 1000
INTERVAL = (0.025, 0.975)
# Below this a gap is float32 rounding, and it has no logarithm worth using.
ZERO_GAP = 1e-6


class Curve(NamedTuple):
    """The mean along one axis with the others fixed, and the same for resampled seeds."""

    fixed: dict[str, Any]
    rows: pd.DataFrame
    x: Float[np.ndarray, "points"]
    means: Float[np.ndarray, "points"]
    resampled: Float[np.ndarray, "resamples points"]


def axes_of(rows: pd.DataFrame) -> list[str]:
    if not isinstance(rows, pd.DataFrame) or not {"seed", "gap", "failed"} <= set(rows.columns):
        raise ValueError("expected a sweep's table, with the columns seed, gap and failed")
    if rows.empty:
        raise ValueError("the table has no rows")
    names = list(rows.columns)
    return names[: names.index("seed")]


def shown(value: Any) -> str:
    """An axis's value as a spec spells it."""
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return "default"
    return str(value).lower() if isinstance(value, bool | np.bool_) else f"{value:.7g}"


def counted(rows: pd.DataFrame) -> pd.DataFrame:
    """Fill in the failed runs. Afterwards `gap` is NaN in exactly the cells that have no gap.

    A failed run gets a gap of 1, or in such a cell the mean `random_value` as its value.
    """
    axes = axes_of(rows)

    def typical(column: pd.Series) -> pd.Series:
        """Give each row its cell's mean, or its task's if the cell has nothing to average."""
        cell, task = (
            column.groupby([np.zeros(len(rows)), *(rows[name] for name in names)], dropna=False)
            for names in (axes, [axis for axis in axes if axis in TASK_AXES])
        )
        return cell.transform("mean").fillna(task.transform("mean"))

    # Tables that were joined can repeat their index.
    rows = rows.reset_index(drop=True)
    failed, gaps = rows["failed"], rows["gap"].astype(float)
    gapless = typical(gaps.isna().astype(float).mask(failed)) > 0
    rows = rows.assign(gap=gaps.mask(failed, FAILED_GAP).mask(gapless))
    if not gapless.any():
        return rows
    if "value" not in rows:
        raise ValueError("some runs have no gap, and the table has no value column to use instead")
    random = typical(rows["random_value"].astype(float)) if "random_value" in rows else np.nan
    return rows.assign(value=rows["value"].astype(float).mask(failed & gapless, random))


def measure_of(rows: pd.DataFrame) -> str:
    """Name the column that measures `counted` rows: "gap", or "value" if none has a gap."""
    return "value" if rows["gap"].isna().all() else "gap"


def with_gaps(rows: pd.DataFrame) -> pd.DataFrame:
    """Give the `counted` rows, and refuse a table in which some have no gap."""
    rows = counted(rows)
    if missing := int(rows["gap"].isna().sum()):
        raise ValueError(
            f"slopes and label costs need gaps, and {missing:,} of {len(rows):,} runs have none "
            "because their task's optimum is unknown. Supply it as optimal_value under [env]"
        )
    return rows


def failures_counted_as(rows: pd.DataFrame) -> str:
    """Say what the failed runs among `counted` rows count as. It is empty if there are none."""
    failed = rows[rows["failed"]]
    gapless = failed[failed["gap"].isna()]
    valued = len(gapless) and gapless["value"].count()
    counts = {
        "a gap of 1": len(failed) - len(gapless),
        "the return of random actions": valued,
        "missing": len(gapless) - valued,
    }
    return " or ".join(words for words, count in counts.items() if count)


def groups(rows: pd.DataFrame, axes: list[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """The rows for each value of the axes, in the order in which they appear."""
    if not axes:
        yield {}, rows
        return
    for values, group in rows.groupby(axes, sort=False, dropna=False):
        yield dict(zip(axes, values, strict=True)), group


def summarise(rows: pd.DataFrame) -> pd.DataFrame:
    """For each cell: its mean gap with a standard error, its runs and failures, and its costs.

    A cell with no gap has its mean `value` instead, which `standard_error` is then about, and its
    mean `random_value` and `steps_used` if the rows have them.
    """
    rows, cells = counted(rows), []
    for fixed, group in groups(rows, axes_of(rows)):
        measure = measure_of(group)
        extras = [name for name in VALUE_COLUMNS if measure == "value" and name in rows]
        cells.append(
            fixed
            | {name: group[name].mean() for name in ("gap", *extras, *cost_columns(rows))}
            | {"standard_error": group[measure].sem()}
            | _counts(group)
        )
    table = pd.DataFrame(cells)
    # The measures come first, because pandas leaves out the middle columns when it prints.
    order = [*axes_of(rows), "gap", "value", "standard_error", "random_value", "runs", "failed"]
    return table.filter(list(dict.fromkeys([*order, *cost_columns(rows), *table])))


def curves(rows: pd.DataFrame, x: str) -> list[Curve]:
    """One for each value of the other axes. Seeds are resampled whole, since cells share them."""
    return counted_curves(counted(rows), x)


def counted_curves(rows: pd.DataFrame, x: str) -> list[Curve]:
    """Give the `curves` of rows that are already `counted`, such as one line of a figure."""
    axes = axes_of(rows)
    checks.choice("axis", x, axes)
    if not is_quantity(rows[x]):
        raise ValueError(f"{x} is not a finite number in every row, so no curve runs along it")
    if rows.duplicated([*axes, "seed"]).any():
        raise ValueError("a run appears twice. Put what tells them apart in a column before seed")
    found = []
    for fixed, group in groups(rows, [axis for axis in axes if axis != x]):
        runs = group.pivot(index="seed", columns=x, values=measure_of(group))
        points, means = runs.columns.to_numpy(float), runs.mean().to_numpy()
        found.append(Curve(fixed, group, points, means, _resampled(runs.to_numpy(), means)))
    return found


def is_quantity(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf" and bool(np.isfinite(column).all())


def interval(resampled: Float[np.ndarray, "resamples *rest"]) -> Float[np.ndarray, "2 *rest"]:
    # Without interpolation, because a target that is never reached costs infinity.
    return np.quantile(resampled, INTERVAL, axis=0, method="inverted_cdf")


def slopes(rows: pd.DataFrame, x: str = "labels") -> pd.DataFrame:
    """Each curve's slope on log axes, with its 95% interval. The paper's rate is −1/2."""
    table = []
    for curve in _log_curves(rows, x):
        gaps = np.maximum([curve.means, *curve.resampled], ZERO_GAP)
        slope, *others = np.polyfit(np.log(curve.x), np.log(gaps).T, 1)[0]
        low, high = interval(np.array(others))
        table.append(curve.fixed | {"slope": slope, "low": low, "high": high} | _counts(curve.rows))
    return pd.DataFrame(table)


def labels_to_reach(rows: pd.DataFrame, target: float) -> pd.DataFrame:
    """The labels at which each curve first reaches a mean gap, read off log axes.

    `labels`, and its 95% interval from `low` to `high`, are infinite if the largest budget is too
    few. If the smallest is enough they are that budget, and `at_most` is set. The episodes and
    rounds are those spent at that point.
    """
    checks.scalar("target", target, positive=True)
    table = []
    for curve in _log_curves(rows, "labels"):
        labels = _crossing(curve.x, curve.means, target)
        low, high = interval(
            np.array([_crossing(curve.x, each, target) for each in curve.resampled])
        )
        spent = curve.rows.groupby("labels")[cost_columns(rows)[1:]].mean()
        table.append(
            curve.fixed
            | {"labels": labels, "low": low, "high": high, "at_most": curve.means[0] <= target}
            | {name: np.interp(labels, curve.x, spent[name], right=np.nan) for name in spent}
            | _counts(curve.rows)
        )
    return pd.DataFrame(table)


def common_target(rows: pd.DataFrame) -> float:
    """The least mean gap that every curve reaches, rounded up to two digits."""
    cells = summarise(with_gaps(rows))
    others = [axis for axis in axes_of(rows) if axis != "labels"]
    gap = max(ZERO_GAP, *(group["gap"].min() for _, group in groups(cells, others)))
    unit = 10 ** (np.floor(np.log10(gap)) - 1)
    return float(f"{(gap // unit + 1) * unit:.2g}")


def _log_curves(rows: pd.DataFrame, x: str) -> list[Curve]:
    found = counted_curves(with_gaps(rows), x)
    if any(len(curve.x) < 2 or curve.x[0] <= 0 for curve in found):
        raise ValueError(f"every curve needs at least two values of {x}, all above 0")
    return found


def _crossing(x: np.ndarray, gaps: np.ndarray, target: float) -> float:
    reached = gaps <= target
    after = int(reached.argmax())
    if after == 0:
        return float(x[0]) if reached[0] else np.inf
    above, below = np.log([gaps[after - 1], max(gaps[after], min(ZERO_GAP, target))])
    return x[after - 1] * (x[after] / x[after - 1]) ** ((above - np.log(target)) / (above - below))


def _resampled(scores: Float[np.ndarray, "seeds points"], means: np.ndarray) -> np.ndarray:
    random, present, filled = np.random.default_rng(0), ~np.isnan(scores), np.nan_to_num(scores)
    resampled = np.tile(means, (RESAMPLES, 1))
    for row in resampled:
        times = np.bincount(random.integers(len(scores), size=len(scores)), minlength=len(scores))
        # An unfinished sweep lacks some seeds at some points.
        runs = times @ present
        np.divide(times @ filled, runs, out=row, where=runs > 0)
    return resampled


def _counts(rows: pd.DataFrame) -> dict[str, int]:
    return {"runs": len(rows), "failed": int(rows["failed"].sum())}


def cost_columns(rows: pd.DataFrame) -> list[str]:
    return ["labels_used", "episodes_used", "rounds_used" if "rounds_used" in rows else "rounds"]
