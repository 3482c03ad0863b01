"""Every public function, called plainly and under `jit`, and how cost grows with each size.

Run `python -m benchmarks.interfaces`. The sizes are not those that any kernel was tuned on.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

import regime_jax as rj
from benchmarks import measure, numpy_peer

KEY = jax.random.key(0)
# S, A, d, H, K, N
SIZES = {"small": (13, 3, 5, 7, 150, 70), "large": (700, 6, 24, 15, 3000, 1500)}
COMPILATIONS = []


def calls(
    states: int, actions: int, dimension: int, horizon: int, episodes: int, pairs: int
) -> dict:
    """Each function with its array arguments, which are NumPy's where a user would supply them."""
    partial = functools.partial
    features, measures, initial, _ = numpy_peer.random_linear(states, actions, dimension, horizon)
    table, theta = features @ measures, np.random.default_rng(0).normal(size=dimension)
    linear, tabular = (
        rj.linear_mdp(features, measures, initial, horizon),
        rj.tabular_mdp(table, features, initial, horizon),
    )
    lists = (np.argsort(-table)[..., :3], np.full((states, actions, 3), 1 / 3), features, initial)
    found = rj.explore(KEY, linear, episodes=episodes)
    model, logged = found.model, jax.device_get(found.trajectories)
    design = rj.select_pairs(KEY, model, pairs=pairs)
    queries = rj.collect(KEY, linear, design)
    data = jax.device_get((queries.differences, rj.teachers.bradley_terry(KEY, queries, theta)))
    policy, task = jax.device_get(rj.plan(model, theta)), rj.Task(linear, theta)
    belief = rj.posterior(*data, scale=model.feature_scale())
    weights = rj.LogLinearPolicy(np.random.default_rng(0).normal(size=(16, 2, horizon, dimension)))
    config = rj.Config(labels=pairs, episodes=episodes)
    learner = rj.Learner(linear, config.replace(method="adaptive"))
    state, asked = learner.ask(KEY, learner.init(KEY))
    answers = np.asarray(rj.teachers.bradley_terry(KEY, asked, theta))
    told = learner.tell(state, asked, answers)
    return {
        "tabular_mdp": (partial(rj.tabular_mdp, horizon=horizon), table, features, initial),
        "sparse_mdp": (partial(rj.sparse_mdp, horizon=horizon), *lists),
        "linear_mdp": (partial(rj.linear_mdp, horizon=horizon), features, measures, initial),
        "explore, linear": (partial(rj.explore, episodes=episodes), KEY, linear),
        "explore, dense": (partial(rj.explore, episodes=episodes // 10), KEY, tabular),
        "explore, sparse": (
            partial(rj.explore, episodes=episodes),
            KEY,
            rj.sparse_mdp(*lists, horizon),
        ),
        "model_from_trajectories": (
            partial(rj.model_from_trajectories, linear=True),
            features,
            logged.states,
            logged.actions,
        ),
        "select_pairs": (partial(rj.select_pairs, pairs=pairs), KEY, model),
        "select_log_linear_pairs": (
            partial(rj.select_log_linear_pairs, pairs=10, radius=50),
            KEY,
            model,
        ),
        "select_action_pairs": (
            partial(rj.actions.select_action_pairs, pairs=pairs // 10),
            KEY,
            model,
        ),
        "pick_pairs": (partial(rj.pick_pairs, pairs=32), KEY, logged.features.sum(1)),
        "collect": (rj.collect, KEY, linear, design),
        "bradley_terry": (rj.teachers.bradley_terry, KEY, queries, theta),
        "fit_reward": (rj.fit_reward, *data),
        "remaining_value": (rj.remaining_value, KEY, model, belief),
        "plan": (rj.plan, model, theta),
        "plan_log_linear": (partial(rj.plan_log_linear, radius=50), model, theta),
        "value": (rj.value, model, theta, policy),
        "gap": (rj.gap, linear, theta, policy),
        "feature_expectations": (rj.feature_expectations, model, policy),
        "action_probabilities": (rj.action_probabilities, model, policy),
        "optimistic_features": (partial(rj.optimistic_features, bonus=0.1), model, policy),
        "rollout": (partial(rj.rollout, episodes=episodes), KEY, linear, policy),
        "information": (rj.information, model, weights),
        "learned_value": (rj.learned_value, features, task, queries),
        "run": (rj.run, KEY, task, config),
        "run, adaptive": (rj.run, KEY, task, config.replace(method="adaptive")),
        "Learner.ask": (learner.ask, KEY, told),
        "Learner.tell": (learner.tell, state, asked, answers),
        "Learner.result": (learner.result, KEY, told),
    }


def timings(function: Callable, *arguments: object) -> list[str]:
    measure.once(lambda: function(*arguments))
    COMPILATIONS.clear()
    plain = measure.best(lambda: function(*arguments), 0.2)
    assert not COMPILATIONS, "a second plain call compiled again"
    jitted, inputs = jax.jit(function), jax.device_put(arguments)
    measure.once(lambda: jitted(*inputs))
    return [measure.duration(plain), measure.duration(measure.best(lambda: jitted(*inputs), 0.2))]


def growth() -> Iterator[list[str]]:
    """A whole run's time and working memory at ten times each size."""

    def cost(
        states: int = 200, episodes: int = 1000, labels: int = 100, seeds: int = 2
    ) -> np.ndarray:
        config = rj.Config(labels=labels, episodes=episodes)
        inputs = (
            jax.random.split(KEY, seeds),
            rj.envs.random_linear(KEY, states=states, dimension=12),
        )
        runs = jax.jit(jax.vmap(lambda key, task: rj.run(key, task, config).gap, (0, None)))
        program = runs.lower(*inputs).compile()
        return np.array(
            [measure.best(lambda: program(*inputs)), program.memory_analysis().temp_size_in_bytes]
        )

    base = cost()
    for name, size in {"episodes": 10_000, "labels": 1000, "states": 2000, "seeds": 20}.items():
        yield [name, *(f"× {ratio:.1f}" for ratio in cost(**{name: size}) / base)]


def note_compilation(event: str, seconds: float, **details: object) -> None:
    if event.endswith("backend_compile_duration"):
        COMPILATIONS.append(seconds)


if __name__ == "__main__":
    jax.monitoring.register_event_duration_secs_listener(note_compilation)
    small, large = (calls(*size) for size in SIZES.values())
    header = ["Function", *(f"{size}, {way}" for size in SIZES for way in ("plain", "jit"))]
    measure.print_table(
        header, ([name, *timings(*small[name]), *timings(*large[name])] for name in small)
    )
    print()
    measure.print_table(["Ten times the", "Time", "Memory"], growth())
