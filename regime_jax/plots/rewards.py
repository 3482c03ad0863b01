"""A learned reward as a picture over the observations."""

import itertools

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from regime_jax.pipeline.reward_map import RewardMap
from regime_jax.plots.figures import COLOURS, GUIDE, panels, text

MAX_ENTRIES = 4
BINS = 16


def reward_picture(learned: RewardMap) -> Figure:
    """The reward of a step over the two entries that explain most of it, and along each entry.

    It is averaged over the actions. Only its differences and its sign mean anything: its size
    grows with how consistent the answers were.
    """
    seen = np.asarray(learned.seen)
    points, rewards = np.asarray(learned.observations)[seen], np.asarray(learned.rewards)[seen]
    rewards = rewards.mean(1)
    bins = [_bins(column) for column in points.T]

    def explained(*entries: int) -> float:
        means = pd.Series(rewards).groupby([bins[entry] for entry in entries]).transform("mean")
        return float(np.var(means.to_numpy()))

    shown = sorted(sorted(range(len(bins)), key=explained, reverse=True)[:MAX_ENTRIES])
    count = len(shown) + (len(shown) > 1)
    figure, axes = panels(count, columns=2 if count == 4 else 3)
    if len(shown) > 1:
        across, up = max(itertools.combinations(shown, 2), key=lambda pair: explained(*pair))
        low, high = np.quantile(rewards, [0.01, 0.99])
        size = np.clip(20_000 / len(points), 6, 200)
        cloud = axes[0].scatter(
            points[:, across], points[:, up], size, rewards, vmin=low, vmax=high, linewidths=0
        )
        axes[0].set(xlabel=text(learned.names[across]), ylabel=text(learned.names[up]))
        figure.colorbar(cloud, ax=axes[0], label="reward of a step")
    for panel, entry in zip(axes[-len(shown) :], shown, strict=True):
        _draw_profile(panel, points[:, entry], rewards, bins[entry])
        panel.set(xlabel=text(learned.names[entry]), ylabel="reward of a step")
    figure.suptitle("The learned reward, at the observations that were seen")
    return figure


def _bins(values: Float[np.ndarray, "S"]) -> np.ndarray:
    if len(np.unique(values)) <= 4 * BINS:
        return values
    return np.digitize(values, np.linspace(values.min(), values.max(), BINS + 1)[1:-1])


def _draw_profile(panel: Axes, values: np.ndarray, rewards: np.ndarray, bins: np.ndarray) -> None:
    means = pd.DataFrame({"value": values, "reward": rewards}).groupby(bins).mean()
    panel.scatter(values, rewards, 4, GUIDE, alpha=0.25, linewidths=0, rasterized=True)
    panel.plot(means["value"], means["reward"], "o-", color=COLOURS[0], markersize=3)
