import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from regime_jax import study
from regime_jax.study import episodes
from tests.simulators import Cart, Corridor, corridor_features
from tests.studies import read_rows, simulate_answers


def average_totals(env, policy, measure, horizon):
    totals = []
    for seed in range(50):
        observation, _ = env.reset(seed=seed)
        totals.append(0)
        for step in range(horizon):
            observation, _, terminated, truncated, _ = env.step(policy(observation, step))
            totals[-1] += measure(observation)
            if terminated or truncated:
                break
    return np.mean(totals)


@pytest.fixture(scope="module")
def corridor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corridor")
    study.new(folder, env=Corridor, features=corridor_features, pairs=40, episodes=100)
    return folder


def test_whole_episodes_of_different_lengths_are_stored_with_their_frames(corridor):
    shown = json.loads((corridor / "rounds" / "1.json").read_text())
    lengths = set()
    for pair in shown["pairs"]:
        sides = study.trajectories(corridor, pair["id"]).values()
        for side, view in zip(sides, pair["sides"], strict=True):
            cells, steps = side["observations"], len(side["actions"])
            lengths.add(steps)
            assert len(cells) == len(view["media"]) == steps + 1
            assert set(side["actions"]) <= {-1, 0, 1}
            assert side["totals"].tolist() == [steps, np.sum(cells[:-1] == 1), cells[-1] == 8]
    assert len(lengths) > 1 and max(lengths) == 12 and len(shown["media"]) == 8


def test_two_rounds_teach_the_way_out(corridor):
    theta = {"time": -0.2, "coin": -0.5, "exit": 2}
    simulate_answers(corridor, theta)
    assert study.next_round(corridor, pairs=40).pending == 40
    simulate_answers(corridor, theta)
    report = study.fit(corridor)
    assert (report.features, report.labels_used) == (list(theta), 80)
    policy = study.load_policy(corridor)
    assert average_totals(Corridor(), policy, lambda cell: cell == 8, 12) > 0.9
    with pytest.raises(ValueError, match="outside its space"):
        policy(0, 0)
    with pytest.raises(ValueError, match="steps 0 to 11"):
        policy(1, 12)


def test_a_study_of_format_1_opens_and_goes_on(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored" / "study-1", tmp_path / "old")
    assert study.status(folder).labellers == {"simulated": 8}
    assert study.import_answers(folder, folder / "queries.csv", labeller="simulated").repeated == 8
    actions = [study.load_policy(folder)(cell, 0) for cell in range(1, 8)]
    np.testing.assert_allclose(study.fit(folder).theta, [-0.138, -0.109, 1.013], atol=0.01)
    assert [study.load_policy(folder)(cell, 0) for cell in range(1, 8)] == actions
    assert study.next_round(folder, pairs=40).pending == 40


def test_continuous_observations_with_dynamics_that_the_features_miss(tmp_path):
    study.new(tmp_path, env="tests.simulators:Cart", pairs=40, horizon=12, episodes=200)
    first = study.trajectories(tmp_path, read_rows(tmp_path / "queries.csv")[0]["id"])["left"]
    assert len(np.unique(first["observations"], axis=0)) > 1
    simulate_answers(tmp_path, {"dock": 1, "pit": -1})
    study.fit(tmp_path)
    env, random = Cart(), np.random.default_rng(0)
    learned, chance = (
        average_totals(env, policy, lambda seen: env.features(seen, 0)["dock"], 12)
        for policy in (study.load_policy(tmp_path), lambda *_: random.integers(3))
    )
    assert learned > 6 and chance < 2


def test_a_method_reads_the_state_of_the_environment_that_is_filmed(tmp_path):
    study.new(tmp_path, env="tests.simulators:OwnCorridor", pairs=5, episodes=9)
    for row in read_rows(tmp_path / "queries.csv"):
        for side in study.trajectories(tmp_path, row["id"]).values():
            np.testing.assert_array_equal(side["features"][:, 1], side["observations"][:-1] == 1)


def test_too_many_frames_are_refused_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(episodes, "MOST_PAGE_BYTES", 1000)
    with pytest.raises(ValueError, match="--no-frames"):
        study.new(tmp_path / "s", env=Corridor, features=corridor_features, pairs=40, episodes=9)
    assert not (tmp_path / "s" / "study.json").exists()
    monkeypatch.undo()
    study.new(tmp_path / "s", env=Corridor, features=corridor_features, pairs=40, episodes=9)


@pytest.mark.parametrize(
    ("env", "features", "message"),
    [
        (Corridor, None, "needs a feature function"),
        ("CartPole-v1", None, "--features module:attribute"),
        ("Pendulum-v1", corridor_features, "Discrete actions"),
        ("tests.simulators:Hall", None, "cannot load 'tests.simulators:Hall'"),
        ("builtins:dict", None, "must give a gymnasium.Env"),
        (Corridor, lambda observation, action: [1], "module-level"),
        (Corridor, "tests.simulators:not_finite", "must be a finite number"),
        (Corridor, "tests.simulators:one_argument", r"must take \(observation, action\)"),
        ("CartPole-v1", "tests.simulators:of_outcome", "without the next observation"),
        ("tests.simulators:OwnCart", None, "depend on the observation and the action alone"),
    ],
)
def test_refusals(tmp_path, env, features, message):
    with pytest.raises(ValueError, match=message):
        study.new(tmp_path / "study", env=env, features=features)
    assert not (tmp_path / "study").exists()
