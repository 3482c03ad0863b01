"""Tuned NumPy forms of the kernels: float32, incremental, vectorised, and linear in K.

Tables have the state last, as in the package, because NumPy's reductions gain from it too.
"""

from typing import NamedTuple

import numpy as np

FLOAT = np.float32


class Linear(NamedTuple):
    features: np.ndarray  # [S, A, d]
    measures: np.ndarray  # [d, S]
    initial: np.ndarray
    horizon: int

    def flat(self) -> np.ndarray:
        """The features as [d, A·S]."""
        return np.ascontiguousarray(self.features.T).reshape(len(self.measures), -1)


def random_linear(states: int, actions: int, dimension: int, horizon: int) -> Linear:
    generator = np.random.default_rng(0)
    features = generator.dirichlet(np.full(dimension, 0.2), (states, actions))
    measures = generator.dirichlet(np.full(states, 0.1), dimension)
    return Linear(
        features.astype(FLOAT), measures.astype(FLOAT), np.full(states, 1 / states, FLOAT), horizon
    )


def explore(mdp: Linear, episodes: int, bonus: float, ridge: float, seeds: range) -> tuple:
    """Algorithm 4 for several seeds at once: states [seeds,K,H+1] and actions [seeds,K,H].

    Like the package's default, it regresses V − max V.
    """
    (states, actions, dimension), horizon, count = mdp.features.shape, mdp.horizon, len(seeds)
    flat, sums, starts = mdp.flat(), mdp.measures.cumsum(1), mdp.initial.cumsum()
    factor = np.tile(np.eye(dimension, dtype=FLOAT) / ridge**0.5, (horizon, count, 1, 1))
    moments = np.zeros((horizon, count, states, dimension), FLOAT)
    squares = np.tile((flat**2).sum(0) / FLOAT(ridge), (horizon, count, 1))
    ceilings = np.arange(horizon, 0, -1, dtype=FLOAT)[:, None, None]
    uniforms = np.random.default_rng(seeds.start).random((episodes, horizon + 1, count), FLOAT)
    visited = np.empty((episodes, horizon + 1, count), np.intp)
    chosen = np.empty((episodes, horizon, count), np.intp)
    scores = np.empty((horizon, count, actions * states), FLOAT)
    tables = scores.reshape(horizon, count, actions, states)
    members, steps = np.arange(count), np.arange(horizon)[:, None]
    for path, taken, draws in zip(visited, chosen, uniforms, strict=True):
        bonuses = np.minimum(FLOAT(bonus) * np.sqrt(np.maximum(squares, 0)), ceilings)
        rewards, values = bonuses / FLOAT(horizon), np.zeros((count, states), FLOAT)
        for step in reversed(range(horizon)):
            top, q = values.max(1, keepdims=True), scores[step]
            weights = (values - top)[:, None] @ moments[step] @ factor[step] @ factor[step].mT
            np.dot(weights[:, 0], flat, out=q)
            q += top
            q += rewards[step]
            np.maximum(q, 0, out=q)
            q += bonuses[step]
            np.minimum(q, ceilings[step], out=q)
            values = tables[step].max(1)
        path[0] = starts[:-1].searchsorted(draws[0])
        if count == 1:
            state = path[0, 0]
            for step in range(horizon):
                action = taken[step, 0] = tables[step, 0, :, state].argmax()
                row = mdp.features[state, action].dot(sums)
                state = path[step + 1, 0] = row[:-1].searchsorted(draws[step + 1, 0])
        else:
            for step in range(horizon):
                taken[step] = tables[step, members, :, path[step]].argmax(1)
                rows = mdp.features[path[step], taken[step]] @ sums
                path[step + 1] = (rows[:, :-1] < draws[step + 1, :, None]).sum(1)
        seen = mdp.features[path[:-1], taken]
        whitened = seen[..., None, :] @ factor
        root = np.sqrt(1 + whitened @ whitened.mT)
        gain = factor @ whitened.mT / root
        factor -= gain / (1 + root) * whitened
        squares -= np.square(gain.reshape(-1, dimension) @ flat).reshape(squares.shape)
        moments[steps, members, path[1:]] += seen
    return visited.transpose(2, 0, 1), chosen.transpose(2, 0, 1)


def select_pairs(mdp: Linear, pairs: int, per_step: bool, starts: int, passes: int) -> np.ndarray:
    """The design at λ = 1, restarting the alternating search for each pair."""
    (states, actions, dimension), horizon = mdp.features.shape, mdp.horizon
    flat, generator = mdp.flat(), np.random.default_rng(0)
    size = dimension * (horizon if per_step else 1)
    factor, chosen = np.eye(size, dtype=FLOAT), np.empty((pairs, size), FLOAT)
    best = np.empty((horizon, 2 * starts, actions, states), bool)
    means = np.empty((2 * starts, horizon, dimension), FLOAT)
    for pair in range(pairs):
        whitened = generator.standard_normal((starts, size), FLOAT)
        for _ in range(passes):
            directions = (whitened @ factor.T).reshape(starts, -1, dimension)
            rewards = np.concatenate([-directions, directions])
            values = np.zeros((2 * starts, states), FLOAT)
            for step in reversed(range(horizon)):
                weights = rewards[:, step * per_step] + values @ mdp.measures.T
                q = (weights @ flat).reshape(-1, actions, states)
                values = q.max(1)
                np.equal(q, values[:, None], out=best[step])
            reached = mdp.initial[None]
            for step in range(horizon):
                means[:, step] = (best[step] * reached[:, None]).reshape(2 * starts, -1) @ flat.T
                reached = means[:, step] @ mdp.measures
            totals = means.reshape(2 * starts, -1) if per_step else means.sum(1)
            differences = totals[starts:] - totals[:starts]
            whitened = differences @ factor
        lengths = (whitened**2).sum(1)
        winner = lengths.argmax()
        chosen[pair], root = differences[winner], np.sqrt(1 + lengths[winner])
        factor -= np.outer(factor @ whitened[winner] / (root * (1 + root)), whitened[winner])
    return chosen


def plan(table: np.ndarray, rewards: np.ndarray, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Value iteration on a table [A·S, S] and rewards [A, S]: first values, and actions [H, S]."""
    values = np.zeros(table.shape[1], FLOAT)
    choices = np.empty((horizon, len(values)), np.intp)
    for step in reversed(range(horizon)):
        q = rewards + (table @ values).reshape(rewards.shape)
        choices[step], values = q.argmax(0), q.max(0)
    return values, choices
