"""One run's picture: the true reward and policy against the learned ones."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from regime_jax._core.tracing import kernel
from regime_jax.interfaces import Policy
from regime_jax.mdp.dynamics import linear_scores
from regime_jax.mdp.finite import MDP, finite_form
from regime_jax.mdp.passes import forward_pass
from regime_jax.mdp.policies import uniform_policy
from regime_jax.mdp.rollouts import rollout
from regime_jax.pipeline.run import Result
from regime_jax.pipeline.task import Grid, Task
from regime_jax.planning.exact import plan
from regime_jax.plots.figures import COLOURS, GUIDE, panels, text
from regime_jax.plots.rewards import reward_picture
from regime_jax.worlds.rewards import step_rewards

# More weights than this are points, because their names would overlap.
MOST_BARS = 24
MOST_POINTS = 4000
# A network is drawn on this many episodes of each policy.
REPORTED = 16
# In a larger grid the arrows would hide the reward.
MOST_ARROW_CELLS = 900


def run_report(task: Task, result: Result) -> Figure:
    """True against learned weights and rewards, and on a grid both rewards with their policies.

    Rewards are shown less their mean at each step: a constant changes no comparison.
    "regime-action" learns no reward, so only its policy is shown, against the optimal one.
    With generic features it is the learned reward over the observations.
    """
    if not isinstance(task, Task) or not isinstance(result, Result) or np.ndim(result.gap):
        raise ValueError("run_report takes a Task, and the Result of one run on it")
    if result.reward_map is not None:
        figure = reward_picture(result.reward_map)
        figure.suptitle(f"The learned reward. {_headline(result)}")
        return figure
    if result.network is not None:
        return _network_report(task, result)
    if result.theta.shape[-1] != task.mdp.dimension:
        raise ValueError("the result comes from a task with another number of features")
    rewarded = result.rewarded
    finite = task.mdp.exact is not None and not callable(task.theta)
    count = rewarded + finite + 2 * (finite and task.grid is not None)
    figure, axes = panels(count, columns=2 if rewarded else 3)
    if rewarded:
        _draw_weights(axes[0], task, np.asarray(result.theta))
    if finite:
        mdp, panel = finite_form(task.mdp), axes[rewarded]
        true, learned = (_centred_rewards(mdp, theta) for theta in (task.theta, result.theta))
        if rewarded:
            _draw_agreement(panel, true, learned, "reward")
            panel.set_title("Each state and action, less the mean")
        else:
            _draw_visits(panel, task, result.policy)
        if task.grid is not None:
            _draw_grids(axes[-2:], task, result, true, learned if rewarded else None)
    figure.suptitle(_headline(result))
    return figure


def _network_report(task: Task, result: Result) -> Figure:
    """True against learned rewards, on the steps of the policy and of random actions."""
    assert result.network is not None
    policies, (figure, (panel,)) = (result.policy, uniform_policy(task.mdp)), panels(1, columns=1)
    ran = [rollout(jax.random.key(0), task.mdp, each, episodes=REPORTED) for each in policies]
    true = np.concatenate([np.asarray(step_rewards(task.theta, x))[x.active] for x in ran])
    learned = np.concatenate([np.asarray(result.network(x.features))[x.active] for x in ran])
    _draw_agreement(panel, true - true.mean(), learned - learned.mean(), "reward")
    panel.set_title("Steps of the policy and of random actions, less the mean")
    figure.suptitle(_headline(result))
    return figure


def _headline(result: Result) -> str:
    score = f"Gap {result.gap:.3g}" if np.isfinite(result.gap) else f"Return {result.value:.4g}"
    score = score if np.isfinite(result.value) else "No score"
    return f"{score} after {result.labels_used:,} labels and {result.episodes_used:,} episodes"


def _centred_rewards(mdp: MDP, theta: Array) -> Float[np.ndarray, "T A S"]:
    rewards = np.asarray(linear_scores(theta, mdp.whole_table))
    return rewards - rewards.mean((1, 2), keepdims=True)


def _draw_visits(panel: Axes, task: Task, policy: Policy) -> None:
    mdp = finite_form(task.mdp)
    best, learned = (np.asarray(_conduct(mdp, each)[1]) for each in (plan(mdp, task.theta), policy))
    _draw_agreement(panel, best, learned, "policy")
    panel.set(title="Share of the time in each state", xlabel="optimal policy")


def _draw_weights(panel: Axes, task: Task, learned: Float[np.ndarray, "*H d"]) -> None:
    # An environment's own reward has no weights.
    true, learned = np.broadcast_arrays(np.nan if callable(task.theta) else task.theta, learned)
    if np.isnan(true).all() and (true.ndim == 2 or len(true) > MOST_BARS):
        panel.plot(learned.ravel(), "o", color=COLOURS[0], markersize=3)
        panel.set(title="Weights", xlabel="feature", ylabel="learned weight")
        return
    if true.ndim == 2 or len(true) > MOST_BARS:
        _draw_agreement(panel, true, learned, "weight")
        panel.set_title("Weights at each step" if true.ndim == 2 else "Weights")
        return
    rows = np.arange(len(true))
    if not callable(task.theta):
        panel.barh(rows - 0.2, true, 0.4, color=GUIDE, label="true")
    panel.barh(rows + 0.2, learned, 0.4, color=COLOURS[0], label="learned")
    names = task.feature_names or [f"feature {row}" for row in rows]
    panel.set_yticks(rows, [text(name[:30]) for name in names], fontsize="small")
    panel.axvline(0, color="black", linewidth=0.6)
    panel.invert_yaxis()
    panel.set(title="Weights", xlabel="weight")
    panel.legend(frameon=False, fontsize="small")


def _draw_agreement(panel: Axes, true: np.ndarray, learned: np.ndarray, name: str) -> None:
    true, learned = (part.ravel() for part in np.broadcast_arrays(true, learned))
    shown = np.random.default_rng(0).permutation(true.size)[:MOST_POINTS]
    panel.scatter(true[shown], learned[shown], s=14, color=COLOURS[0], alpha=0.6, linewidths=0)
    panel.axline((0, 0), slope=1, color=GUIDE, linestyle="--", linewidth=1)
    panel.set(xlabel=f"true {name}", ylabel=f"learned {name}")


def _draw_grids(
    axes: list[Axes], task: Task, result: Result, true: np.ndarray, learned: np.ndarray | None
) -> None:
    assert task.grid is not None
    mdp = finite_form(task.mdp)
    second = "True reward, learned policy" if learned is None else "Learned reward and policy"
    learned = true if learned is None else learned
    limit = np.nanmax(np.abs([true.mean((0, 1)), learned.mean((0, 1))])) or 1
    sides = (
        ("True reward, optimal policy", true, plan(mdp, task.theta)),
        (second, learned, result.policy),
    )
    for panel, (title, rewards, policy) in zip(axes, sides, strict=True):
        image = _draw_grid(panel, task.grid, rewards.mean((0, 1)), limit, *_conduct(mdp, policy))
        panel.set(title=title, xticks=[], yticks=[])
        panel.set_xlabel("arrows: first action; rings: time spent", fontsize="small")
    axes[1].figure.colorbar(image, ax=axes[1], label="reward, less the mean")


@kernel()
def _conduct(mdp: MDP, policy: Any) -> tuple[Float[Array, "A S"], Float[Array, "S"]]:
    """A policy's first actions, and the share of an episode that it spends in each state."""
    table = policy.table(mdp)
    return table[0], forward_pass(mdp, table, lambda _, occupancy: occupancy.sum(0)).mean(0)


def _draw_grid(
    panel: Axes, grid: Grid, rewards: np.ndarray, limit: float, first: Array, visits: Array
) -> AxesImage:
    shape, cells = grid.terrain.shape, grid.terrain.size
    image = panel.imshow(rewards[:cells].reshape(shape), cmap="RdBu", vmin=-limit, vmax=limit)
    panel.spines[:].set_visible(False)
    rows, columns = np.divmod(np.arange(cells), shape[1])
    ink = np.where(np.abs(rewards[:cells]) > 0.6 * limit, "white", "black")
    cell_area = (170 / max(shape)) ** 2
    time = np.sqrt(np.asarray(visits)[:cells].clip(0))
    panel.scatter(columns, rows, cell_area * time, facecolors="none", edgecolors=COLOURS[4])
    if cells > MOST_ARROW_CELLS:
        return image
    for (down, right), shares in zip(grid.moves, np.asarray(first)[:, :cells], strict=True):
        used = shares > 0.05
        where, reach = (columns[used], rows[used]), 0.4 * np.sqrt(shares[used])
        if down == right == 0:
            panel.scatter(*where, cell_area * reach**2 / 4, ink[used], linewidths=0)
        elif used.any():
            arrows = (right * reach, down * reach)
            panel.quiver(
                *where, *arrows, color=ink[used], angles="xy", units="xy", scale=1, width=0.05
            )
    return image
