"""Learn a feature map through the pipeline, and count the labels that it saves on fresh tasks.

Run `python -m benchmarks.learned_features`. The tasks are garnets with 32 raw features, whose
rewards all lie in one hidden four-dimensional subspace. Gradient ascent on `learned_value` over
training tasks finds a linear map to four features. Fresh tasks are then run with noisy labels.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import regime_jax as rj
from benchmarks import measure

RAW, HIDDEN = 32, 4
TRAINING_TASKS, STEPS, BATCH, SEEDS = 64, 300, 16, 256
BUDGETS = (4, 8, 16, 32, 64, 128, 256, 512)
SUBSPACE = np.linalg.qr(np.random.default_rng(0).normal(size=(RAW, HIDDEN)))[0]


def draw_task(key: jax.Array) -> rj.Task:
    for_mdp, for_theta = jax.random.split(key)
    theta = SUBSPACE @ jax.random.normal(for_theta, (HIDDEN,)) * 1.5
    return rj.Task(rj.envs.garnet(for_mdp, dimension=RAW).mdp, theta)


def train(key: jax.Array, start: jax.Array) -> jax.Array:
    def example(key: jax.Array) -> tuple[rj.Task, rj.Queries]:
        task = draw_task(key)
        return task, rj.collect(key, task.mdp, rj.select_pairs(key, task.mdp, pairs=16))

    examples = jax.lax.map(example, jax.random.split(key, TRAINING_TASKS))
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, STEPS))

    def loss(weights: jax.Array, rows: jax.Array) -> jax.Array:
        def worth(task: rj.Task, queries: rj.Queries) -> jax.Array:
            return rj.learned_value(task.mdp.features @ weights, task, queries)

        return -jax.vmap(worth)(*jax.tree.map(lambda leaf: leaf[rows], examples)).mean()

    def step(carry: tuple, rows: jax.Array) -> tuple[tuple, None]:
        updates, state = optimizer.update(jax.grad(loss)(carry[0], rows), carry[1])
        return (carry[0] + updates, state), None

    batches = jax.random.randint(key, (STEPS, BATCH), 0, TRAINING_TASKS)
    return jax.lax.scan(step, (start, optimizer.init(start)), batches)[0][0]


@jax.jit
def curves(weights: jax.Array) -> jax.Array:
    """The gap `[seeds, budgets]` of a learner that sees only the mapped features."""

    def one(key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, 4)
        task = draw_task(keys[0])
        seen = task.mdp.with_features(task.mdp.features @ weights)
        design = rj.select_pairs(keys[1], seen, pairs=BUDGETS[-1])
        queries = rj.collect(keys[2], task.mdp, design)
        labels = rj.teachers.bradley_terry(keys[3], queries, task.theta)

        def gap(budget: jax.Array) -> jax.Array:
            asked = jnp.where(jnp.arange(BUDGETS[-1]) < budget, labels, jnp.nan)
            theta = rj.fit_reward(
                queries.differences @ weights, asked, scale=seen.feature_scale()
            ).theta
            return rj.gap(task.mdp, task.theta, rj.plan(seen, theta))

        return jax.lax.map(gap, jnp.array(BUDGETS))

    return jax.lax.map(one, jax.random.split(jax.random.key(99), SEEDS))


def labels_to_reach(gaps: np.ndarray, target: float, budgets=BUDGETS) -> float:
    curve = np.minimum.accumulate(gaps.mean(0))
    return np.exp(np.interp(-np.log(target), -np.log(curve), np.log(budgets), np.nan, np.nan))


if __name__ == "__main__":
    start = jax.random.normal(jax.random.key(0), (RAW, HIDDEN)) / RAW**0.5
    maps = {
        "32 raw features": jnp.eye(RAW),
        "4 random features": start,
        "4 learned features": train(jax.random.key(1), start),
        "the hidden subspace": jnp.asarray(SUBSPACE),
    }
    results = {name: np.asarray(curves(weights)) for name, weights in maps.items()}
    table = ([name, *(f"{gap:.3f}" for gap in gaps.mean(0))] for name, gaps in results.items())
    measure.print_table(["Mean gap at labels", *map(str, BUDGETS)], table)
    raw, learned = results["32 raw features"], results["4 learned features"]
    samples = np.random.default_rng(0).integers(SEEDS, size=(1000, SEEDS))
    for budget in (128, 256):
        needed = [
            labels_to_reach(learned[rows], raw[rows, BUDGETS.index(budget)].mean())
            for rows in samples
        ]
        low, middle, high = np.percentile(needed, [2.5, 50, 97.5])
        print(f"\nRaw features' gap at {budget} labels: {middle:.0f} ({low:.0f} to {high:.0f}).")
