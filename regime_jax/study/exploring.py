"""Algorithm 4 for an environment that JAX cannot trace: plan there, and step it here."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from regime_jax._core.tracing import kernel
from regime_jax.exploration.continuous import OptimisticPlan, Progress
from regime_jax.exploration.counts import EMPTY, Counts
from regime_jax.exploration.explorer import REPLAN_GROWTH
from regime_jax.exploration.optimism import PRACTICAL_BONUS, Optimism
from regime_jax.exploration.sampled import Samples
from regime_jax.mdp.dynamics import at
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import TabularPolicy, choose
from regime_jax.mdp.rollouts import Trajectory
from regime_jax.study.simulator import Actor, Played, Simulator
from regime_jax.study.views import Numbered, Smooth, actor

MOST_NUMBERS = 10**8

Play = Callable[[Actor], Played]


def explore_numbered(
    simulator: Simulator, view: Numbered, play: Play, *, horizon: int, episodes: int
) -> Counts:
    states, actions = view.states, simulator.actions
    _check_size("states × actions × steps", states * actions * horizon, MOST_NUMBERS // 10)
    blank = jnp.zeros((1, len(simulator.names), actions, states))
    terminal = jnp.arange(states) == states - 1
    counts = Counts.empty(blank, horizon, pooled=True, width=4, terminal=terminal, observed=True)
    for _ in range(episodes):
        played = play(actor(simulator, view, _most_uncertain(counts)))
        counts = counted(counts, simulator, view, played)
    return counts


def counted(counts: Counts, simulator: Simulator, view: Numbered, played: Played) -> Counts:
    horizon, length, end = counts.horizon, len(played.actions), view.states - 1
    states = np.full(horizon + 1, end, np.int32)
    # An episode that merely reaches the horizon has not shown that its last step ends anything.
    kept = length if played.terminated or length < horizon else length + 1
    states[:kept] = [view.see(simulator, seen) for seen in played.observations[:kept]]
    active = np.arange(horizon) < length
    steps = (_padded(played.actions, horizon), _padded(played.features, horizon), active)
    episode = Trajectory(*(array[None] for array in (states, *steps)))  # type: ignore[arg-type]
    # How many successors a pair has is not known beforehand, so the lists grow when one fills.
    while True:
        added, full = _add_counts(counts, episode)
        if not full:
            return added
        assert counts.successors is not None
        room = [(0, 0), (0, counts.successors.shape[1]), (0, 0), (0, 0)]
        _check_size("states × actions × successors", 2 * counts.counts.size)
        counts = dataclasses.replace(
            counts,
            counts=jnp.pad(counts.counts, room),
            successors=jnp.pad(counts.successors, room, constant_values=EMPTY),
        )


@kernel()
def _add_counts(counts: Counts, episode: Trajectory) -> tuple[Counts, Array]:
    added = counts.add(episode)
    return added, added.counts[:, -1].any()


@kernel()
def counted_model(counts: Counts) -> MDP:
    return counts.model(None, repaired=True)


@kernel()
def _most_uncertain(counts: Counts) -> TabularPolicy:
    optimism = Optimism(jnp.asarray(PRACTICAL_BONUS), None, counts.horizon)
    model = counts.model(optimism.ridge, repaired=False)
    assert model.widths is not None and model.terminal is not None
    widths = at(model.widths, 0) * ~model.terminal
    scores = optimism.plan(model.states, lambda step, values: (model.backup(step, values), widths))
    return TabularPolicy(choose(scores.transpose(1, 0, 2))[1].transpose(1, 2, 0))


def explore_smooth(
    simulator: Simulator,
    view: Smooth,
    play: Play,
    probes: list[Played],
    *,
    horizon: int,
    episodes: int,
) -> MDP:
    actions, rank = view.see(simulator, probes[0].observations[0]).shape
    _check_size("episodes × steps × actions × basis", episodes * horizon * actions * rank)
    _check_size("steps × basis × basis", horizon * rank * rank)
    optimism = Optimism(jnp.asarray(PRACTICAL_BONUS), None, horizon)
    progress = Progress.initial(rank, horizon)
    samples = Samples.empty(
        horizon=horizon, rank=rank, actions=actions, room=episodes, dimension=len(simulator.names)
    )
    bases: list[np.ndarray] = []

    def optimist(step: int, observation: object) -> Array:
        bases.append(view.see(simulator, observation))
        return _optimistic(progress.plan, optimism, step, bases[-1])

    for _ in range(episodes):
        if progress.growth >= np.log(REPLAN_GROWTH):
            progress = _replanned(progress, optimism, samples)
        bases.clear()
        taken = play(optimist).actions
        episode = _padded(np.array(bases), horizon), _padded(taken, horizon), len(taken)
        samples, progress = _add_samples(samples, progress, *episode)
    return kernel()(Samples.model)(samples)


_optimistic: Callable[..., Array] = kernel()(OptimisticPlan.probabilities)
_replanned = kernel()(Progress.replanned)


@kernel()
def _add_samples(
    samples: Samples,
    progress: Progress,
    basis: Float[np.ndarray, "H A r"],
    actions: Int[np.ndarray, "H"],
    length: int,
) -> tuple[Samples, Progress]:
    steps = jnp.arange(len(actions))
    added = samples.add(jnp.array([basis]), jnp.array([actions]), steps[None] < length)
    return added, progress.after(jnp.asarray(basis)[steps, actions])


def _padded(steps: np.ndarray, horizon: int) -> np.ndarray:
    return np.pad(steps, [(0, horizon - len(steps))] + [(0, 0)] * (steps.ndim - 1))


def _check_size(what: str, size: int, most: int = MOST_NUMBERS) -> None:
    if size > most:
        raise ValueError(
            f"the model is too large: {what} is {size:,}, above the limit of {most:,}. "
            "Lower --horizon or --episodes, or record trajectories and use --pool"
        )
