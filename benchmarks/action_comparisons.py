"""The paper's claim for REGIME-action: `python -m benchmarks.action_comparisons`.

A random first state puts the episode in one of 16 copies of a linear MDP, each of which pays its
own stipend at every step. No action changes the copy, so the stipends widen the range of the
returns and leave every advantage as it was. As they grow, they decide most comparisons of
trajectories, which then say little about the rest of the reward.
"""

import jax
import jax.numpy as jnp
import numpy as np

import regime_jax as rj
from benchmarks import measure

COPIES, HORIZON, LABELS, SEEDS = 16, 4, 400, 256
RANGES = (0, 4, 16, 64, 256)


def task(key: jax.Array, spread: jax.Array) -> rj.Task:
    """The stipends are evenly spaced, and add `spread` to the range of the returns."""
    base = rj.envs.random_linear(key, states=6, actions=3, dimension=4, horizon=HORIZON)
    transitions = jnp.einsum("ce,sat->csaet", jnp.eye(COPIES), base.mdp.transitions)
    stipend = jnp.repeat(jnp.linspace(0, 1, COPIES), 6)[:, None, None] * jnp.ones((1, 3, 1))
    features = jnp.concatenate([jnp.tile(base.mdp.features, (COPIES, 1, 1)), stipend], -1)
    states = 6 * COPIES
    mdp = rj.tabular_mdp(
        transitions.reshape(states, 3, states), features, jnp.ones(states) / states, HORIZON
    )
    return rj.Task(mdp, jnp.concatenate([base.theta, jnp.full((HORIZON, 1), spread / HORIZON)], 1))


def gaps(method: str) -> np.ndarray:
    config = rj.Config(method, labels=LABELS, known_dynamics=True)

    def one(key: jax.Array) -> jax.Array:
        for_task, for_run = jax.random.split(key)
        return jax.lax.map(
            lambda spread: rj.run(for_run, task(for_task, spread), config).gap,
            jnp.array(RANGES, float),
        )

    return np.asarray(jax.lax.map(one, jax.random.split(jax.random.key(2024), SEEDS)))


def row(method: str) -> list[str]:
    return [method] + [
        f"{column.mean():.3f} ± {column.std() / SEEDS**0.5:.3f}" for column in gaps(method).T
    ]


if __name__ == "__main__":
    header = ["Mean gap at an added range of", *map(str, RANGES)]
    measure.print_table(header, map(row, ("regime", "regime-action")))
