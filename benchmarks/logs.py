"""Plans from logs alone, scored in the real environment. Run `python -m benchmarks.logs`."""

import time

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import regime_jax as rj
from benchmarks import measure
from benchmarks.control import FIRST_SEED

TABLE_SEEDS, PENDULUM_SEEDS = 500, 10
# The share of the logging policy's actions that are random. The rest are optimal.
RANDOMNESS = (0, 0.02, 0.1, 1)


def table_rows():
    for name in ("gridworld", "garnet"):
        for episodes in (200, 20):

            @jax.jit
            def gaps(seed, randomness, name=name, episodes=episodes):
                for_task, for_logs = jax.random.split(jax.random.key(seed))
                task = rj.envs.load(name, for_task)
                mdp, best = task.mdp, rj.plan(task.mdp, task.theta).probabilities
                logger = rj.TabularPolicy((1 - randomness) * best + randomness / mdp.actions)
                logs = rj.rollout(for_logs, mdp, logger, episodes=episodes)
                data = mdp.features, logs.states, logs.actions
                models = (rj.model_from_trajectories(*data, **x) for x in ({"pessimism": None}, {}))
                policies = logger, *(rj.plan(model, task.theta) for model in models)
                return jnp.array([rj.gap(mdp, task.theta, policy) for policy in policies])

            for randomness in RANDOMNESS:
                found = [gaps(FIRST_SEED + x, float(randomness)) for x in range(TABLE_SEEDS)]
                means = (f"{gap:.3f}" for gap in np.mean(found, 0))
                yield [name, episodes, f"{randomness:.0%}", *means]


def pendulum_logs(seed):
    """500 episodes of 200 steps: four in five act at random, and the rest push along, noisily."""
    random, env, logs = np.random.default_rng(seed), gymnasium.make("Pendulum-v1"), []
    for episode in range(500):
        seen, taken, paid = [env.reset(seed=int(random.integers(2**31)))[0]], [], []
        for _ in range(200):
            along = np.clip(2 * np.sign(seen[-1][2:]) + random.normal(size=1), -2, 2)
            taken.append(random.uniform(-2, 2, 1) if episode % 5 else along)
            observation, reward, *_ = env.step(taken[-1])
            seen.append(observation)
            paid.append(reward)
        logs.append((seen, taken, paid))
    return map(np.array, zip(*logs, strict=True))


def pendulum_row():
    runs = []
    for seed in range(FIRST_SEED, FIRST_SEED + PENDULUM_SEEDS):
        observations, actions, rewards = pendulum_logs(seed)
        start = time.perf_counter()
        task = rj.envs.from_logs(observations, actions, rewards, score_on="Pendulum-v1")
        result = rj.run(jax.random.key(seed), task, rj.Config(labels=64))
        numbers = result.value, rewards.sum(1).mean(), result.steps_used, result.coverage.uncovered
        runs.append([*map(float, numbers), time.perf_counter() - start])
    values, logged, steps, uncovered, seconds = np.transpose(runs)
    return [
        f"{values.mean():.1f} ± {values.std(ddof=1) / len(values) ** 0.5:.1f}",
        f"{values.min():.1f}",
        f"{logged.mean():.0f}",
        f"{steps.max():.0f}",
        f"{uncovered.max():.1%}",
        f"{seconds[0]:.0f} s, then {np.median(seconds):.0f} s",
    ]


if __name__ == "__main__":
    header = ["Task", "Episodes", "Random actions", "Logging policy's gap", "Trusting plan's"]
    measure.print_table([*header, "Default plan's"], table_rows())
    header = ["Pendulum: mean return", "Worst seed", "The logs' mean", "Further steps"]
    measure.print_table([*header, "Most uncovered", "Time"], [pendulum_row()])
