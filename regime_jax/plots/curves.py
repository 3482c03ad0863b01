"""A sweep's figures. One axis picks the colour, and each value of the others gets a panel."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from regime_jax._core import checks
from regime_jax.plots.figures import COLOURS, GUIDE, MARKERS, panels, text
from regime_jax.sweeps import summary

MOST_PANELS = 24
MOST_LINES = 16
MOST_TICKS = 8
GUIDES = {"labels": "$N^{-1/2}$", "episodes": "$K^{-1/2}$"}

Line = tuple[str, dict[str, Any], pd.DataFrame]
# Where to draw, the column that measures its runs, and each line's name, style and rows.
Panel = tuple[Axes, str, list[Line]]


def gap_curves(rows: pd.DataFrame, x: str = "labels", *, lines: str | None = None) -> Figure:
    """The mean gap along a numeric axis, on log axes, with 95% bootstrap bands over seeds.

    Along labels or episodes a dashed guide falls as the inverse square root. A mean gap of zero is
    drawn as a hollow marker on the bottom edge. `lines` is "method" by default, if that varies.
    Cells with no gap get panels of their mean return, on a linear axis.
    """
    checks.choice("axis", x, summary.axes_of(rows))
    means, rows = summary.summarise(rows)["gap"], summary.counted(rows)
    figure, layout = _arranged(rows, x, lines)
    positive = means[means > summary.ZERO_GAP]
    limits = (positive.min() / 2, positive.max() * 1.7) if len(positive) else (1e-3, 1)
    points = np.unique(rows[x])
    for panel, measure, members in layout:
        if measure == "gap":
            _draw_gaps(panel, members, x, points, limits)
        else:
            for member in members:
                _draw_curve(panel, member, x)
            panel.set_ylabel("mean return")
        panel.set(xscale="log" if points[0] > 0 else "linear", xlabel=text(x))
        _mark(panel, points)
        _legend(panel)
    figure.supxlabel(_caption(rows, "Bands: 95% bootstrap intervals"), fontsize="small")
    return figure


def _draw_curve(panel: Axes, line: Line, x: str, floor: float = -np.inf) -> summary.Curve:
    """Draw a line's means and their band, both raised to `floor`, and give the unraised curve."""
    name, style, group = line
    (curve,) = summary.counted_curves(group, x)
    low, high = np.maximum(summary.interval(curve.resampled), floor)
    means = np.maximum(curve.means, floor)
    panel.fill_between(curve.x, low, high, color=style["color"], alpha=0.18, linewidth=0)
    panel.plot(curve.x, means, label=name, markersize=4.5, clip_on=False, **style)
    return curve


def _draw_gaps(
    panel: Axes, members: list[Line], x: str, points: np.ndarray, limits: tuple[float, float]
) -> None:
    """Draw curves of gaps on a log axis, with their zeros and the guide."""
    (floor, ceiling), drawn = limits, []
    for member in members:
        curve = _draw_curve(panel, member, x, floor)
        gaps, zero = np.maximum(curve.means, floor), curve.means <= summary.ZERO_GAP
        if zero.any():
            hollow: dict[str, Any] = member[1] | {"linestyle": "", "markerfacecolor": "white"}
            panel.plot(curve.x[zero], gaps[zero], clip_on=False, **hollow)
        drawn.append(np.log(gaps) + np.log(np.maximum(curve.x, 1)) / 2)
    if x in GUIDES and points[0] > 0:
        guide = np.exp(np.concatenate(drawn).mean()) / np.sqrt(points)
        panel.plot(points, guide, "--", color=GUIDE, linewidth=1, label=GUIDES[x], zorder=1)
    panel.set(yscale="log", ylim=limits, ylabel="mean gap")
    _plain_ticks(panel.yaxis, ceiling / floor)


def label_cost(
    rows: pd.DataFrame, target: float | None = None, *, lines: str | None = None
) -> Figure:
    """The labels needed to reach a mean gap, with the episodes and rounds that went with them.

    By default the target is the least gap that every curve reaches.
    """
    checks.choice("axis", "labels", summary.axes_of(rows))
    rows = summary.with_gaps(rows)
    target = summary.common_target(rows) if target is None else target
    figure, layout = _arranged(rows, "labels", lines)
    fewest, most = rows["labels"].min(), rows["labels"].max()
    for panel, _, members in layout:
        for place, (_, style, group) in enumerate(members):
            cost = summary.labels_to_reach(group, target).iloc[0]
            span = np.minimum([cost["low"], cost["high"], cost["labels"]], group["labels"].max())
            if np.isinf(cost["labels"]):
                marker, note = ">", f"over {group['labels'].max():,} labels"
            else:
                marker = "<" if cost["at_most"] else style["marker"]
                rounds = round(cost[summary.cost_columns(rows)[-1]])
                note = (
                    f"{'at most ' * bool(cost['at_most'])}{cost['labels']:,.0f} labels, "
                    f"{cost['episodes_used']:,.0f} episodes, {rounds} round{'s' * (rounds != 1)}"
                )
            panel.plot(span[:2], [place, place], color=style["color"], linewidth=2)
            if np.isinf(cost["high"]):
                panel.plot(span[1], place, ">", color=style["color"], markersize=5)
            panel.plot(span[2], place, marker, color=style["color"], markersize=7)
            where = panel.get_yaxis_transform()
            panel.text(0.02, place - 0.2, note, transform=where, fontsize="x-small", color="0.25")
        panel.set_yticks(range(len(members)), [name for name, _, _ in members])
        panel.set(xscale="log", xlim=(fewest / 1.2, most * 1.2), ylim=(len(members) - 0.5, -0.7))
        panel.set_xlabel(f"labels to reach a mean gap of {target:g}")
        _mark(panel, np.unique(rows["labels"]))
    figure.supxlabel(_caption(rows, "Bars: 95% bootstrap intervals"), fontsize="small")
    return figure


def gap_distribution(rows: pd.DataFrame, *, lines: str | None = None) -> Figure:
    """The share of runs within each gap, which shows the bad runs that a mean hides.

    Cells with no gap get panels of their returns, on a linear axis.
    """
    rows = summary.counted(rows)
    figure, layout = _arranged(rows, None, lines)
    for panel, measure, members in layout:
        for name, style, group in members:
            look = {"color": style["color"], "linestyle": style["linestyle"]}
            scores = group[measure].dropna().clip(lower=0 if measure == "gap" else None)
            if len(scores):
                panel.ecdf(scores, label=name, **look)
        if measure == "gap":
            panel.set_xscale("symlog", linthresh=1e-3, linscale=0.4)
            panel.set(xlabel="gap", ylabel="share of runs within it")
            panel.set_xlim(0, max(1.05, 1.05 * rows["gap"].max()))
            panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: summary.shown(value)))
        else:
            panel.set(xlabel="return", ylabel="share of runs at or below it")
        panel.set_ylim(0, 1.02)
        _legend(panel)
    shown = " and ".join(sorted({f"{panel.get_xlabel()}s" for panel in figure.axes}))
    figure.supxlabel(_caption(rows, shown.capitalize()), fontsize="small")
    return figure


def _arranged(rows: pd.DataFrame, x: str | None, lines: str | None) -> tuple[Figure, list[Panel]]:
    """Share `counted` rows out among panels and lines. Gaps and returns never share a panel."""
    others = [axis for axis in summary.axes_of(rows) if axis != x]
    varied = [axis for axis in others if rows[axis].nunique(dropna=False) > 1]
    if lines is None:
        lines = next((axis for axis in varied if axis.endswith("method")), next(iter(varied), None))
    coloured = [] if lines is None else [checks.choice("axis for the lines", lines, others)]
    names = [_name(fixed) for fixed, _ in summary.groups(rows, coloured)]
    split = [
        (fixed, part)
        for fixed, both in summary.groups(rows, [axis for axis in varied if axis != lines])
        for _, part in both.groupby(both["gap"].isna())
    ]
    if len(split) > MOST_PANELS or len(names) > MOST_LINES:
        raise ValueError(
            f"the figure would have {len(split)} panels of {len(names)} lines, and the limits are "
            f"{MOST_PANELS} and {MOST_LINES}. Keep one value of some of {', '.join(varied)}"
        )
    figure, axes = panels(len(split), columns=2 if len(split) == 4 else 3)
    layout = []
    for panel, (fixed, part) in zip(axes, split, strict=True):
        panel.set_title("\n".join(_name({axis: fixed[axis]}) for axis in fixed), fontsize="medium")
        members = []
        for value, group in summary.groups(part, coloured):
            name, failed = _name(value), int(group["failed"].sum())
            number = names.index(name)
            style = {
                "color": COLOURS[number % len(COLOURS)],
                "marker": MARKERS[number % len(MARKERS)],
                "linestyle": ("-", ":", "-.")[number // len(COLOURS)],
            }
            members.append((f"{name} ({failed:,} failed)" if failed else name, style, group))
        layout.append((panel, summary.measure_of(part), members))
    return figure, layout


def _name(fixed: dict[str, Any]) -> str:
    return ", ".join(
        text(value if isinstance(value, str) else f"{axis} = {summary.shown(value)}")
        for axis, value in fixed.items()
    )


def _mark(panel: Axes, points: np.ndarray) -> None:
    """Put the ticks where the sweep has its points, if they are few."""
    if len(points) <= MOST_TICKS:
        panel.set_xticks(points, [summary.shown(point) for point in points])
        panel.set_xticks([], minor=True)


def _plain_ticks(axis: Axis, ratio: float) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio < 300 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: summary.shown(value)))
    axis.set_minor_formatter(NullFormatter())


def _legend(panel: Axes) -> None:
    # Listed by hand, because matplotlib drops a name that begins with an underscore.
    named = [line for line in panel.lines if not str(line.get_label()).startswith("_child")]
    if named:
        panel.legend(
            named, [str(line.get_label()) for line in named], frameon=False, fontsize="small"
        )


def _caption(rows: pd.DataFrame, shown: str) -> str:
    failed = int(rows["failed"].sum())
    counted = f"{failed:,} of {len(rows):,} runs failed"
    if failed:
        counted += f", counted as {summary.failures_counted_as(rows)}"
    return f"{shown} over {rows['seed'].nunique():,} seeds.\n{counted}."
