"""Rewards that are not linear in the given features: the linear fit, a network, and an ensemble.

Run `python -m benchmarks.neural`. Labels are simulated, and gaps are exact.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

import regime_jax as rj
from benchmarks import measure
from benchmarks.learned_features import labels_to_reach

ROUND = 16
BUDGETS = (16, 32, 48, 64, 96, 128, 192)
# The ensemble's gaps at these budgets are the targets.
TARGETS = (128, 192)
# Tuning used the seeds below 1,000.
FIRST_SEED = 1000
LEARNERS = {
    "linear, `adaptive`": rj.Config("adaptive", max(BUDGETS)),
    "ensemble, `disagreement`": rj.Config("disagreement", max(BUDGETS), reward="neural"),
    "network, `adaptive`": rj.Config("adaptive", max(BUDGETS), reward="neural"),
}


def hills(key):
    """A 9×9 grid whose features are a cell's coordinates, with a reward of four random bumps."""
    places, heights = jax.random.split(key)
    cells = jnp.stack(jnp.divmod(jnp.arange(81), 9), 1) / 4 - 1
    features = jnp.repeat(cells[:, None], 5, 1)
    centres = jax.random.uniform(places, (4, 2), minval=-1)
    bumps = jnp.exp(-jnp.sum((features[..., None, :] - centres) ** 2, -1) / (2 * 0.35**2))
    sizes = jnp.array([1, 1, -1, -1]) * jax.random.uniform(heights, (4,), minval=0.3)
    return rj.envs.gridworld(key, size=9).mdp.with_features(features), bumps @ sizes


def interactions(key):
    """A garnet whose reward has a wave, a product and a kink in its four features."""
    for_task, for_reward = jax.random.split(key)
    mdp = rj.envs.garnet(for_task, states=60, dimension=4).mdp
    a, b, c, d = jnp.moveaxis(mdp.features @ jax.random.normal(for_reward, (4, 4)), -1, 0)
    return mdp, (jnp.sin(2 * a) + b * c - jnp.abs(d)) / 2


TASKS = {"hills": hills, "interactions": interactions}


def curve(make, config):
    """A function from a seed to the gap at each budget."""

    def parts(seed):
        for_task, key = jax.random.split(jax.random.key(seed))
        mdp, rewards = make(for_task)
        return key, rj.Learner(mdp, config), rewards

    @jax.jit
    def begin(seed):
        key, learner, _ = parts(seed)
        return learner.init(key)

    @jax.jit
    def label(seed, state):
        key, learner, rewards = parts(seed)
        state, queries = learner.ask(key, state, ROUND)
        truth = lambda ran: rewards[ran.states[:, :-1], ran.actions]  # noqa: E731
        labels = rj.Teacher()(jax.random.fold_in(key, 100 + state.rounds), queries, truth)
        return learner.tell(state, queries, labels)

    @jax.jit
    def score(seed, state):
        key, learner, rewards = parts(seed)
        truth = learner.world.with_features(rewards[..., None])
        return rj.gap(truth, jnp.ones(1), learner.result(key, state).policy)

    def gaps(seed):
        state = begin(seed)
        for asked in range(ROUND, max(BUDGETS) + 1, ROUND):
            state = label(seed, state)
            if asked in BUDGETS:
                yield float(score(seed, state))

    return lambda seed: list(gaps(seed))


def label_ratio(ours, baseline):
    """Our labels over the baseline's, for its gaps at the `TARGETS`, with a bootstrap interval."""

    def ratio(rows):
        targets = (baseline[rows, BUDGETS.index(budget)].mean() for budget in TARGETS)
        needed = [labels_to_reach(ours[rows], target, BUDGETS) for target in targets]
        return np.exp(np.mean(np.log(np.divide(needed, TARGETS))))

    samples = np.random.default_rng(0).integers(len(ours), size=(1000, len(ours)))
    # A curve that never reaches a target needs more labels than were run.
    ratios = np.nan_to_num([ratio(rows) for rows in (slice(None), *samples)], nan=np.inf)
    low, high = np.quantile(ratios[1:], [0.025, 0.975], method="nearest")
    return f"{ratios[0]:.2f} ({low:.2f}–{high:.2f})"


def rows(tasks, seeds):
    for task in tasks:
        found = {}
        for name, config in LEARNERS.items():
            gaps = curve(TASKS[task], config)
            gaps(0)
            start = time.perf_counter()
            found[name] = np.array([gaps(FIRST_SEED + seed) for seed in range(seeds)])
            seconds = measure.duration((time.perf_counter() - start) / seeds)
            means = (f"{gap:.3f}" for gap in found[name].mean(0))
            ours = name.startswith("network")
            ratio = label_ratio(found[name], found["ensemble, `disagreement`"]) if ours else ""
            yield [task, name, *means, ratio, seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--seeds", type=int, default=96)
    given = parser.parse_args()
    header = [
        "Task",
        "Mean gap at labels",
        *map(str, BUDGETS),
        "Labels over the ensemble's",
        "Time",
    ]
    measure.print_table(header, rows(given.tasks, given.seeds))


if __name__ == "__main__":
    main()
