"""Label costs, their intervals and the figure, from the label benchmark's rows."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator

from regime_jax.plots.figures import COLOURS, GUIDE, MARKERS, panels, save
from regime_jax.sweeps import summary

TARGET_LABELS = np.array([128, 256, 512])
OURS = ("adaptive", "regime-pool")
# Losses below this are float32 rounding.
ROUNDING = 1e-4


class Cost(NamedTuple):
    """A cost for the seeds as they are, then for each bootstrap resample of them.

    `bound` is ">" or "<" if a curve ended before it met a target, or began below one.
    """

    values: np.ndarray
    bound: str = ""

    def over(self, other: "Cost") -> "Cost":
        flipped = other.bound.translate(str.maketrans("<>", "><"))
        return Cost(self.values / other.values, _joint([self.bound, flipped]))

    def shown(self, style: str) -> str:
        low, high = summary.interval(self.values[1:])
        if self.bound:
            return f"{self.bound} {self.values[0]:{style}}"
        return f"{self.values[0]:{style}} ({low:{style}}–{high:{style}})"


def geometric_mean(costs: list[Cost]) -> Cost:
    mean = np.exp(np.log([cost.values for cost in costs]).mean(0))
    return Cost(mean, _joint([cost.bound for cost in costs]))


def _joint(bounds: list[str]) -> str:
    kinds = set(bounds) - {""}
    return "≈" if len(kinds) > 1 else "".join(kinds)


def curves_of(rows: pd.DataFrame) -> dict[str, summary.Curve]:
    """One task's curves by method. They share their resamples of the seeds."""
    return {curve.fixed["method"]: curve for curve in summary.curves(rows, "labels")}


def target_gaps(curve: summary.Curve) -> np.ndarray:
    return np.array([curve.means, *curve.resampled])[:, np.isin(curve.x, TARGET_LABELS)]


def best_of(curves: dict[str, summary.Curve], rivals: tuple[str, ...]) -> str:
    return min(rivals, key=lambda name: np.log(target_gaps(curves[name])[0]).mean())


def label_cost(curve: summary.Curve, reference: summary.Curve) -> Cost:
    """The geometric mean of the labels that reach the reference's gaps at `TARGET_LABELS`."""
    gaps = np.array([curve.means, *curve.resampled])
    if curve is reference:
        return Cost(np.full(len(gaps), np.exp(np.log(TARGET_LABELS).mean())))
    labels = np.array(
        [
            [summary._crossing(curve.x, each, target) for target in targets]
            for each, targets in zip(gaps, target_gaps(reference), strict=True)
        ]
    )
    bound = _joint(
        [">" * np.isinf(labels[0]).any().item(), "<" * (min(labels[0]) <= curve.x[0]).item()]
    )
    return Cost(np.exp(np.log(np.minimum(labels, curve.x[-1])).mean(1)), bound)


def costs_against(rows: pd.DataFrame, rivals: tuple[str, ...]) -> tuple[str, dict[str, Cost]]:
    """One task's best rival, and every method's cost of matching it."""
    curves = curves_of(rows)
    best = best_of(curves, rivals)
    return best, {name: label_cost(curve, curves[best]) for name, curve in curves.items()}


def cost_table(rows: pd.DataFrame, rivals: tuple[str, ...]) -> pd.DataFrame:
    """Each method's labels on each task, with the episodes and rounds that went with them."""
    table: dict[str, dict[str, str]] = {}
    for task, group in rows.groupby("task", sort=False):
        for method, cost in costs_against(group, rivals)[1].items():
            spent = group[group["method"] == method].groupby("labels").mean(numeric_only=True)
            episodes, rounds = (
                np.interp(cost.values[0], spent.index, spent[name])
                for name in ("episodes_used", "rounds")
            )
            exact = np.ptp(cost.values) == 0 and not cost.bound
            labels = f"**{cost.values[0]:.0f}**" if exact else cost.shown(",.0f")
            table.setdefault(method, {})[task] = f"{labels}; {episodes:,.0f}; {rounds:,.0f}"
    return pd.DataFrame(table).T.rename_axis("labels; episodes; rounds")


def ratios(
    rows: pd.DataFrame, method: str, rivals: tuple[str, ...], below: str | None = None
) -> dict[str, str]:
    """`method`'s labels over `below`'s (by default the best rival's), at the best rival's gaps."""
    found, names = {}, {}
    for task, group in rows.groupby("task", sort=False):
        best, costs = costs_against(group, rivals)
        found[task], names[task] = costs[method].over(costs[below or best]), below or best
    cells = {task: f"{cost.shown('.2f')}, {names[task]}" for task, cost in found.items()}
    return cells | {"geometric mean": geometric_mean(list(found.values())).shown(".2f")}


def mean_gaps(rows: pd.DataFrame) -> dict[str, Cost]:
    """Each method's mean gap on one task at one budget."""
    return {
        name: Cost(np.maximum(target_gaps(curve)[:, 0], summary.ZERO_GAP))
        for name, curve in curves_of(rows).items()
    }


def effort_table(rows: pd.DataFrame) -> pd.DataFrame:
    """At one budget: each variant's mean gap over that of its method's defaults."""
    table = {}
    for task, group in rows.groupby("task", sort=False):
        gaps = mean_gaps(group)
        table[task] = {
            name: gap.over(gaps[name.split(",")[0]]).shown(".2f")
            for name, gap in gaps.items()
            if name not in OURS
        }
    return pd.DataFrame(table).rename_axis("gap over the default's")


def condition_table(rows: pd.DataFrame) -> pd.DataFrame:
    """At one budget: adaptive's mean gap over that of the best rival, on the same seeds."""
    table: dict[str, dict[str, str]] = {}
    for condition, tasks in rows.groupby("condition", sort=False):
        found, cells = [], {}
        for task, group in tasks.groupby("task", sort=False):
            gaps = mean_gaps(group)
            ours = gaps.pop("adaptive")
            best = min(gaps, key=lambda name: gaps[name].values[0])
            found.append(ours.over(gaps[best]))
            cells[task] = f"{found[-1].shown('.2f')}, {best}"
        table[condition] = cells | {"geometric mean": geometric_mean(found).shown(".2f")}
    return pd.DataFrame(table).T.rename_axis("gap over the best rival's")


def stopping_table(rows: pd.DataFrame) -> pd.DataFrame:
    """How often the 90% bound held, and its mean."""
    rows = rows.assign(held=rows["loss"] <= rows["upper"] + ROUNDING)
    means = rows.groupby(["task", "labels"], sort=False)[["held", "upper"]].mean()
    cells = means.apply(lambda row: f"{row['held']:.0%}; {row['upper']:.2g}", axis=1)
    return cells.unstack(sort=False).rename_axis("held; mean bound")


def markdown(table: pd.DataFrame) -> str:
    lines = [[table.index.name or "", *table.columns], ["---"] * (1 + len(table.columns))]
    lines += [[name, *row] for name, row in table.iterrows()]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def draw(rows: pd.DataFrame, path: Path) -> None:
    figure, axes = panels(rows["task"].nunique(), 2)
    for panel, (task, group) in zip(axes, rows.groupby("task", sort=False), strict=True):
        for number, (name, curve) in enumerate(curves_of(group).items()):
            colour, ours = (*COLOURS, GUIDE, "0.7")[number], name in OURS
            line = "-" if curve.rows["rounds"].max() > 1 else "--"
            style = {"color": colour, "marker": MARKERS[number % len(MARKERS)], "markersize": 3.5}
            panel.plot(
                curve.x, curve.means, line, label=name, linewidth=2.4 if ours else 1, **style
            )
            band = summary.interval(curve.resampled)
            panel.fill_between(curve.x, *band, color=colour, alpha=0.2 if ours else 0.07, lw=0)
        ticks = np.unique(group["labels"])
        panel.set(xscale="log", yscale="log", xlabel="labels", ylabel="mean gap", title=task)
        panel.set_xticks(ticks, map(str, ticks))
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.minorticks_off()
    figure.legend(
        *axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3,
        frameon=False,
        title=f"Dashed: one labelling round. Bands: 95% intervals, {rows['seed'].nunique()} seeds",
    )
    save(figure, path)
