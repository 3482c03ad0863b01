"""Policy search from simulated labels, beside the same optimiser on the true reward.

Run `python -m benchmarks.search`. Each MuJoCo run is a new process with nothing cached.
"""

import argparse
import json
import sys
import time

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import regime_jax as rj
from benchmarks import measure
from benchmarks.control import FIRST_SEED, timed
from regime_jax.pipeline.searching import search_last
from regime_jax.pipeline.trials import score

MUJOCO = ("HalfCheetah-v5", "Swimmer-v5", "Hopper-v5")
LABELS = 200
DRIVER_LABELS, DRIVER_SEEDS = 64, 32


class Paid(gymnasium.Wrapper):
    """Its one feature is its reward."""

    def step(self, action):
        outcome = self.env.step(action)
        self.paid = outcome[1]
        return outcome

    def features(self, observation, action, reached):
        return [self.paid]


def on_the_true_reward(key, task, theta, legs=4):
    """The score of a search that knows the reward, and so spends no step on questions."""
    learner = rj.Learner(task.mdp)
    dynamics, search = learner.init(key).dynamics, learner.config.planner
    # In several legs, as between rounds, so that the length of its episodes adapts.
    for leg in range(1, legs + 1):
        part = rj.PolicySearch(None, search.steps * leg // legs, search.hidden)
        dynamics, policy, *_ = search_last(
            jax.random.fold_in(key, leg), task.mdp, dynamics, None, theta, part
        )
    return *score(jax.random.fold_in(key, 0), task.mdp, task.theta, policy), dynamics.steps


def true_run(env, seed):
    task = rj.envs.from_gymnasium(lambda: Paid(gymnasium.make(env)))
    random, found, steps = on_the_true_reward(jax.random.key(seed), task, jnp.ones(1))
    numbers = {"value": found.mean, "random_value": random.mean, "steps_used": steps}
    print(json.dumps({name: float(number) for name, number in numbers.items()}))


def mujoco_rows(envs, seeds, rewards):
    ours = [
        "-c",
        "from regime_jax.cli import main; main()",
        "run",
        "--json",
        "--labels",
        str(LABELS),
    ]
    commands = {"labels": ours, "true": ["-m", "benchmarks.search", "--true-run"]}
    for env in envs:
        for reward in rewards:
            runs = [
                timed([sys.executable, *commands[reward], "--env", env, "--seed", str(seed)])
                for seed in range(FIRST_SEED, FIRST_SEED + seeds)
            ]
            column = {name: np.array([run[name] for run in runs]) for name in runs[0]}
            values = column["value"]
            yield [
                env,
                f"{LABELS} labels" if reward == "labels" else "true",
                f"{values.mean():,.0f} ± {values.std(ddof=1) / seeds**0.5:,.0f}",
                ", ".join(f"{value:,.0f}" for value in values),
                f"{column['random_value'].mean():.0f}",
                f"{column['steps_used'].max():,.0f}",
                f"{column['seconds'].max():.0f} s",
            ]


def driver_rows():
    def labelled(key, task):
        return rj.run(key, task, rj.Config(labels=DRIVER_LABELS)).gap

    def true(key, task):
        random, found, _ = on_the_true_reward(key, task, task.theta, legs=1)
        return jnp.maximum(task.optimal_value - found.mean, 0) / (task.optimal_value - random.mean)

    keys = [jax.random.split(jax.random.key(FIRST_SEED + seed)) for seed in range(DRIVER_SEEDS)]
    for name, gap in {f"{DRIVER_LABELS} labels": labelled, "true": true}.items():
        gap = jax.jit(gap)
        first = measure.once(lambda gap=gap: gap(keys[0][1], rj.envs.driver(keys[0][0])))
        start = time.perf_counter()
        gaps = np.array([gap(key, rj.envs.driver(for_task)) for for_task, key in keys])
        seconds = (time.perf_counter() - start) / len(keys)
        mean = f"{gaps.mean():.3f} ± {gaps.std(ddof=1) / len(gaps) ** 0.5:.3f}"
        yield [name, mean, f"{np.median(gaps):.3f}", *map(measure.duration, (seconds, first))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", nargs="*", default=[*MUJOCO, "driver"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rewards", nargs="*", default=["labels", "true"])
    parser.add_argument("--true-run", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.true_run:
        return true_run(given.env[0], given.seed)
    if envs := [env for env in given.env if env != "driver"]:
        header = ["Task", "Reward", "Mean return", "Each seed", "Random actions", "Most steps"]
        measure.print_table(
            [*header, "Longest time"], mujoco_rows(envs, given.seeds, given.rewards)
        )
    if "driver" in given.env:
        header = ["Driver's reward", "Mean gap", "Median gap", "Time", "First run"]
        measure.print_table(header, driver_rows())


if __name__ == "__main__":
    main()
