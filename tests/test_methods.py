"""The ways of choosing comparisons: their definitions, their costs, and that they save labels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import regime_jax as rj
from benchmarks import labels_report, labels_runs
from regime_jax._core.tracing import take
from regime_jax.design.dps import dps
from regime_jax.design.rpo_explore import rpo_explore
from regime_jax.pipeline.config import Asking, Exploring
from regime_jax.pipeline.learner import explore_stage
from regime_jax.pipeline.run import label_stage, prepare
from regime_jax.reward import prior

KEY = jax.random.key(0)
TASK = rj.envs.garnet(KEY)
known = functools.partial(rj.Config, known_dynamics=True, labels=64)


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
    # Slow code must not be reused by other tests.
    jax.clear_caches()


@functools.cache
def runs(method):
    """Episodes, rounds and gaps on 40 tasks. The benchmark's runner compiles the fit only once."""
    rows = [
        labels_runs.one_seed(seed, labels_runs.STANDARD, "garnet", known(method), (64,))[0]
        for seed in range(40)
    ]
    return rows[0]["episodes_used"], rows[0]["rounds"], np.array([row["gap"] for row in rows])


def asked(key, task, config):
    task, config = prepare(task, config)
    dynamics = explore_stage(key, task.mdp, config.stage(Exploring))
    return label_stage(key, task, dynamics, config.stage(Asking), config.teacher, True)


@pytest.mark.parametrize(
    ("method", "episodes", "rounds", "share"),
    [
        ("adaptive", 8192, 8, 0.35),
        ("mutual-information", 8192, 64, 0.35),
        ("regime-pool", 1024, 1, 0.7),
        ("dps", 128, 64, 1),
        ("rpo-explore", 128, 1, 1),
        ("random-reward", 128, 1, 1),
    ],
)
def test_a_method_reports_its_costs_and_beats_random_actions(method, episodes, rounds, share):
    assert runs(method)[:2] == (episodes, rounds)
    assert runs(method)[2].mean() < share * runs("uniform")[2].mean()


def test_adaptive_improves_a_poor_model_and_maps_over_seeds():
    config = rj.Config("adaptive", labels=20, episodes=1, rounds=3, pool=402)
    found = jax.vmap(lambda key: asked(key, TASK, config))(jax.random.split(KEY, 2))
    assert found.answers.labels.shape == (2, 20)
    assert found.dynamics.episodes.tolist() == [1 + 3 * 402] * 2
    for seed in range(2):
        assert rj.gap(TASK.mdp, TASK.theta, rj.plan(take(found.model, seed), TASK.theta)) < 0.05


def test_rpo_explore_draws_from_the_inverse_of_the_realised_differences():
    differences = np.random.default_rng(0).normal(size=(5, 8))
    chain = rpo_explore(KEY, rj.Knowledge(TASK.mdp, prior((8,), 1.0), ridge=jnp.array(2.0)), 5)
    state, before = chain.propose(KEY, functools.reduce(chain.observe, differences, chain.state))
    drawn = jax.vmap(lambda key: chain.propose(key, state)[1].theta)(jax.random.split(KEY, 20_000))
    expected = np.linalg.inv(2 * np.eye(8) + differences.T @ differences)
    np.testing.assert_allclose(np.cov(drawn[:, 1].T), expected, atol=0.02)
    np.testing.assert_array_equal(drawn[0, 0], before.theta[1])


def test_dps_duels_independent_posterior_samples():
    posterior = rj.posterior(np.eye(2).repeat(20, 0), np.arange(40) % 4 > 0, scale=1.0)
    knowledge = rj.Knowledge(TASK.mdp, posterior, options={"dps_spread": jnp.array(2.0)})
    rewards = np.asarray(dps(KEY, knowledge, 20_000).policies.theta).reshape(-1, 4)
    expected = np.kron(np.eye(2), 4 * posterior.factor @ posterior.factor.T)
    np.testing.assert_allclose(rewards.mean(0), np.tile(posterior.theta, 2), atol=0.03)
    np.testing.assert_allclose(np.cov(rewards.T), expected, atol=0.04)


def test_a_chain_sees_each_pairs_outcome():
    bandit = rj.tabular_mdp(np.ones((1, 2, 1)), [[[0.0], [1.0]]], [1.0], 1)

    def reverse(key, knowledge, pairs):
        def propose(key, last):
            return last, rj.OptimalFor(jnp.stack([last, -last]))

        return rj.Chain(jnp.ones(1), propose, lambda _, difference: difference)

    result = asked(KEY, rj.Task(bandit, np.ones(1)), known(reverse, labels=4))
    np.testing.assert_array_equal(result.answers.differences[:, 0], [-1, 1, -1, 1])


@pytest.mark.parametrize(
    ("pick", "runs", "message"),
    [
        (lambda _: np.zeros((3, 2)), 1, r"pairs of shape \(3, 2\)"),
        (lambda _: np.full((64, 2), 4), 2, "from 0 to 3"),
        (lambda _: np.zeros((64, 2)), 0, "runs must be at least 1"),
    ],
)
def test_a_bad_pool_is_refused(pick, runs, message):
    with pytest.raises(ValueError, match=message):
        asked(KEY, TASK, known(lambda *_: rj.Pool(rj.OptimalFor(jnp.ones((2, 8))), pick, runs)))


def test_the_benchmark_measures_what_run_gives():
    for seed in range(3):
        task, key = labels_runs.seeded("garnet", seed)
        short = labels_runs.one_seed(seed, labels_runs.STANDARD, "garnet", known("dps"), (16, 64))[
            0
        ]
        result = rj.run(key, task, known("dps", labels=16))
        for name in ("gap", "episodes_used", "rounds"):
            assert short[name] == pytest.approx(float(getattr(result, name)), abs=1e-3)


def test_label_costs_are_read_off_known_curves():
    rows = pd.DataFrame(
        {"task": "toy", "method": method, "labels": labels, "seed": seed}
        | {"gap": seed * cost / labels, "failed": False}
        for method, cost in {"ours": 0.3, "rival": 1, "poor": 9}.items()
        for labels in 2 ** np.arange(4, 11)
        for seed in (1, 2, 3)
    )
    rivals = ("rival", "poor")
    assert labels_report.ratios(rows, "ours", rivals)["toy"] == "0.30 (0.30–0.30), rival"
    assert labels_report.ratios(rows, "poor", rivals)["toy"] == "> 4.00, rival"
