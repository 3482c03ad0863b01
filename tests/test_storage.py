import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import regime_jax as rj
from tests import examples
from tests.test_continuous import walk

KEY = jax.random.key(0)


def test_what_is_saved_comes_back_whole(tmp_path):
    task = rj.envs.gridworld(KEY)
    saved = {"task": task, "policies": [rj.plan(task.mdp, task.theta), rj.uniform_policy(task.mdp)]}
    rj.save(tmp_path / "key", KEY)
    assert rj.load(tmp_path / "key") == KEY
    rj.save(tmp_path / "all", saved)
    loaded = rj.load(tmp_path / "all")
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    jax.tree.map(assert_array_equal, loaded, saved)


@pytest.mark.parametrize("name", ["tabular", "linear"])
def test_format_1_still_opens_and_continues(name):
    saved = rj.load(Path(__file__).parent / "stored" / "format_1.npz")
    features, measures, initial = examples.linear(0)
    mdp = {
        "tabular": rj.tabular_mdp(features @ measures, features, initial, 3),
        "linear": rj.linear_mdp(features, measures, initial, 3),
    }[name]
    assert rj.gap(mdp, saved["theta"], saved["policy"]) < 1e-5
    assert rj.gap(mdp, saved["theta"], rj.plan(saved[name].model, saved["theta"])) < 0.1
    resumed = rj.explore(KEY, mdp, episodes=5, resume=saved[name])
    assert resumed.trajectories.actions.shape == (105, 3)


def test_format_1s_results_settings_and_continuous_explorations_open():
    saved = rj.load(Path(__file__).parent / "stored" / "format_1_run.npz")
    task, result = rj.envs.river_swim(horizon=4), saved["result"]
    assert rj.gap(task.mdp, task.theta, result.policy) == pytest.approx(float(result.gap), abs=1e-6)
    again = rj.run(KEY, task, saved["config"].replace(episodes=10))
    assert again.labels_used == result.labels_used
    assert again.optimal_value == pytest.approx(float(result.optimal_value), abs=1e-5)
    assert len(rj.plots.run_report(task, result).axes) == 2
    resumed = rj.explore(KEY, walk(), episodes=4, resume=saved["exploration"]).trajectories
    assert_array_equal(resumed.actions, rj.explore(KEY, walk(), episodes=8).trajectories.actions)


def test_format_2_opens_and_its_learner_goes_on():
    stored = Path(__file__).parent / "stored"
    saved, task = rj.load(stored / "format_2.npz"), rj.envs.river_swim(horizon=4)
    learner = rj.Learner(task.mdp, rj.Config(labels=8, episodes=10))
    state = learner.tell(saved["state"], saved["queries"], np.ones(8))
    assert (saved["queries"].differences @ learner.result(KEY, state).theta).sum() > 0
    gap = rj.gap(task.mdp, task.theta, saved["result"].policy)
    assert gap == pytest.approx(float(saved["result"].gap), abs=1e-6)
    assert (
        len(rj.explore(KEY, task.mdp, episodes=1, resume=saved["exploration"]).trajectories.actions)
        == 11
    )
    assert rj.sweeps.summarise(rj.sweeps.load(stored / "sweep-2")).runs.tolist() == [2, 2]


def test_a_failed_save_keeps_the_old_file(tmp_path):
    rj.save(tmp_path / "policy.npz", [1])
    with pytest.raises(ValueError, match="cannot save a function"):
        rj.save(tmp_path / "policy.npz", [print])
    assert rj.load(tmp_path / "policy.npz") == [1]
    assert len(list(tmp_path.iterdir())) == 1


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "other.npz"
    for arrays, message in [
        ({"x": 1}, "not written by"),
        ({"regime_jax": json.dumps({"format": 99})}, "Upgrade"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=message):
            rj.load(path)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ValueError, match=r"not an \.npz file"):
        rj.load(path)
