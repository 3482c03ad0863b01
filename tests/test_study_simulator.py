import functools
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from hypothesis import given
from hypothesis import strategies as st

from regime_jax import fit_reward, rollout, study, uniform_policy
from regime_jax.plots.film import Film, filmed_steps
from regime_jax.study import episodes
from regime_jax.study.live import jobs
from regime_jax.study.store import open_study
from regime_jax.worlds.python import PythonWorld
from tests.simulators import (
    Cart,
    Corridor,
    OwnCorridor,
    RewardedCart,
    Sea,
    Unseeded,
    corridor_features,
)
from tests.studies import random_pairs, read_rows, simulate_answers, stored_study, type_answers


def average_totals(env, policy, measure, horizon, episodes=50):
    totals = []
    for seed in range(episodes):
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
            assert view["times"] == list(range(steps + 1))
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
    best = jobs.report(str(corridor))["episode"]
    assert best["totals"][2] == 1 and len(best["media"]) == best["totals"][0] + 1
    with pytest.raises(ValueError, match="outside its space"):
        policy(0, 0)
    with pytest.raises(ValueError, match="steps 0 to 11"):
        policy(1, 12)


def test_a_study_of_format_1_opens_and_goes_on(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored" / "study-1", tmp_path / "old")
    assert study.status(folder).labellers == {"simulated": 8}
    assert study.import_answers(folder, folder / "queries.csv", labeller="simulated").repeated == 8
    actions = [study.load_policy(folder)(cell, 0) for cell in range(1, 8)]
    known, report = study.comparisons(folder), study.fit(folder)
    expected = fit_reward(known.differences, known.labels, scale=report.scale).theta
    np.testing.assert_allclose(report.theta, expected, atol=1e-3)
    assert [study.load_policy(folder)(cell, 0) for cell in range(1, 8)] == actions
    assert study.next_round(folder, pairs=40).pending == 40
    for row in read_rows(folder / "queries.csv")[7:9]:
        side = study.trajectories(folder, row["id"])["left"]
        assert (side["observations"][0], side["actions"].dtype.kind) == (3, "i")


def test_continuous_observations_with_dynamics_that_the_features_miss(tmp_path):
    study.new(tmp_path, env="tests.simulators:Cart", pairs=40, horizon=12, episodes=200)
    first = study.trajectories(tmp_path, read_rows(tmp_path / "queries.csv")[0]["id"])["left"]
    assert len(np.unique([seen["state"] for seen in first["observations"]], axis=0)) > 1
    simulate_answers(tmp_path, {"dock": 1, "pit": -1})
    report = study.fit(tmp_path)
    env, random = Cart(), np.random.default_rng(0)
    learned, chance = (
        average_totals(env, policy, lambda seen: env.features(seen, 0)["dock"], 12)
        for policy in (study.load_policy(tmp_path), lambda *_: random.integers(3))
    )
    assert learned > 6 and chance < 2

    def fitted(seen):
        return np.array(list(env.features(seen, 0).values())) @ report.theta

    real = [
        average_totals(env, policy, fitted, 11, episodes=1000)
        for policy in (study.load_policy(tmp_path), lambda *_: random.integers(3))
    ]
    assert report.value_gained == pytest.approx(
        real[0] - real[1], abs=5 * report.value_gained_error
    )
    assert 0 < report.value_gained_error < 0.1 * report.value_gained and not report.model_suspect


def test_a_study_with_no_features_learns_from_what_the_environment_showed(tmp_path):
    env = RewardedCart()
    assert study.new(tmp_path, env=RewardedCart, horizon=12, episodes=200).pairs == 8
    for _ in range(3):
        answers = {}
        for row in read_rows(tmp_path / "queries.csv"):
            sides = study.trajectories(tmp_path, row["id"])
            away = {
                k: sum(abs(x["state"][0] - 1) for x in v["observations"]) for k, v in sides.items()
            }
            answers[row["id"]] = min(away, key=away.get)
        study.import_answers(tmp_path, type_answers(tmp_path, answers))
        study.next_round(tmp_path)
    assert all(map(env.action_space.contains, sides["left"]["actions"]))
    assert all(map(env.observation_space.contains, sides["left"]["observations"]))
    assert row["left"].startswith("12 steps: mean state[0]=")
    assert "data:image/webp" in (tmp_path / "label.html").read_text(encoding="utf-8")
    report = study.fit(tmp_path)
    assert Path(report.picture).read_bytes().startswith(b"\x89PNG")
    learned, idle = (
        average_totals(env, policy, lambda seen: abs(seen["state"][0] - 1), 12)
        for policy in (study.load_policy(tmp_path), lambda *_: np.zeros(1, np.float32))
    )
    assert learned < 0.4 * idle


def test_a_continuous_study_of_format_1_keeps_its_policy_and_goes_on(tmp_path):
    folder = shutil.copytree(
        Path(__file__).parent / "stored" / "study-1-continuous", tmp_path / "old"
    )

    def actions():
        policy = study.load_policy(folder)
        return [
            policy({"state": np.array([x, 0])}, t) for x in (-1, -0.5, 0, 0.5, 1) for t in (0, 3)
        ]

    # As the release that stored it gave them.
    assert actions() == [2, 0, 2, 2, 2, 0, 2, 0, 2, 0]
    first = study.trajectories(folder, read_rows(folder / "queries.csv")[0]["id"])["left"]
    assert first["observations"].shape == (7, 2)
    assert study.next_round(folder, pairs=4).pending == 4
    assert actions() == [2, 0, 2, 2, 2, 0, 2, 0, 2, 0]
    assert study.fit(folder).value_gained > 0 and actions()[4] == 2


def test_a_study_of_format_2_keeps_its_policy_and_goes_on(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored" / "study-2", tmp_path / "old")
    policy = study.load_policy(folder)
    pushes = [policy({"state": np.array([x, 0])}).item() for x in (-1, -0.5, 0, 0.5, 1)]
    assert pushes == [-1, 1, 1, 1, 1]
    assert study.next_round(folder).pending == 8


@pytest.mark.parametrize("name", ["study-1", "study-1-continuous"])
def test_without_its_environment_a_study_is_fitted_and_says_not_to_rely_on_it(tmp_path, name):
    folder = shutil.copytree(Path(__file__).parent / "stored" / name, tmp_path / "old")
    manifest = folder / "study.json"
    manifest.write_text(manifest.read_text().replace("tests.simulators", "gone"))
    report = study.fit(folder)
    assert report.saved and np.isnan(report.value_gained_error) and not report.stop
    assert "model's own, because cannot load 'gone:" in report.advice


def test_the_deepest_treasure_is_found_and_no_stop_is_advised_before_it_could_be(tmp_path):
    theta, reports = {"treasure": 5, "step": -2.5}, {}
    for name, explored in {"hasty": 8, "usual": None}.items():
        study.new(
            tmp_path / name, env=Sea, horizon=25, pairs=40, episodes=explored, method="regime"
        )
        simulate_answers(tmp_path / name, theta)
        reports[name] = study.fit(tmp_path / name)
    assert not reports["hasty"].stop and "untried" in reports["hasty"].advice
    assert reports["hasty"].remaining_value_upper > reports["hasty"].value_gained
    study.new(tmp_path / "sea", env=Sea, horizon=25, pairs=40)
    for seed in range(2):
        simulate_answers(tmp_path / "sea", theta, seed)
        study.next_round(tmp_path / "sea", pairs=40)
    simulate_answers(tmp_path / "sea", theta)
    assert "untried" not in reports["usual"].advice + study.fit(tmp_path / "sea").advice
    policy = study.load_policy(tmp_path / "sea")
    assert average_totals(Sea(), policy, Sea().treasure, 25) == pytest.approx(23.7)


def test_code_from_a_script_and_bound_methods_outlive_their_process(tmp_path):
    script = """
import regime_jax as rj
from tests.simulators import Corridor, Scorer
class Mine(Corridor): pass
rj.study.new(%r, env=Mine, features=Scorer(coin=2).features, pairs=5, episodes=9, frames=False)
"""
    subprocess.run([sys.executable, "-c", script % str(tmp_path)], check=True)
    study.next_round(tmp_path, pairs=5)
    for row in read_rows(tmp_path / "queries.csv"):
        for side in study.trajectories(tmp_path, row["id"]).values():
            expected = np.c_[side["observations"][:-1] == 2, side["actions"]]
            np.testing.assert_array_equal(side["features"], expected)


def test_frames_show_what_happened_in_an_environment_that_ignores_its_seed(tmp_path):
    study.new(tmp_path, env=Unseeded, features=corridor_features, pairs=5, episodes=9)
    shown, frames = json.loads((tmp_path / "rounds" / "1.json").read_text()), set()
    for pair in shown["pairs"]:
        for side, view in zip(
            study.trajectories(tmp_path, pair["id"]).values(), pair["sides"], strict=True
        ):
            frames |= set(zip(side["observations"].tolist(), view["media"], strict=True))
    assert len(frames) == len({cell for cell, _ in frames}) > 2


def test_a_method_reads_the_state_of_the_environment_that_is_filmed(tmp_path):
    study.new(tmp_path, env="tests.simulators:OwnCorridor", pairs=5, episodes=9)
    for row in read_rows(tmp_path / "queries.csv"):
        for side in study.trajectories(tmp_path, row["id"]).values():
            np.testing.assert_array_equal(side["features"][:, 1], side["observations"][:-1] == 1)


@given(st.integers(1, 2000))
def test_a_short_episode_is_filmed_whole_and_a_long_one_evenly(length):
    steps = filmed_steps(length)
    assert (steps[0], steps[-1]) == (0, length) and len(set(np.diff(steps[:-1]))) <= 1
    assert len(steps) == length + 1 if length <= 64 else 33 <= len(steps) <= 65


@pytest.mark.parametrize(("length", "expected"), [(9, [*range(10)]), (79, [*range(0, 79, 2), 79])])
def test_the_frames_of_an_episode_depend_on_its_length_and_not_the_horizon(length, expected):
    class Clock(Corridor):
        def step(self, action):
            self.time += 1
            return 1, 0, self.time == length, False, {}

        def render(self):
            return np.full((1, 1, 3), self.time, np.uint8)

    world = PythonWorld.of(Clock, None, 500)
    live, replayed = (Film(world, Clock, lambda image: image.getpixel((0, 0))[0]) for _ in "12")
    episode = rollout(jax.random.key(0), live.world, uniform_policy(world))
    assert live.of(episode) == replayed.of(episode) == {step: step for step in expected}


def test_the_frames_of_format_1_get_their_steps(tmp_path):
    stored_study(tmp_path / "old", random_pairs(1), horizon=200)
    side = {"title": "9 steps", "cells": [], "media": list("abcd")}
    stored = {"version": 1, "pairs": [{"sides": [side, side | {"cells": [3, 4], "media": []}]}]}
    (tmp_path / "old" / "rounds" / "1.json").write_text(json.dumps(stored))
    (pair,) = open_study(tmp_path / "old").shown_round(1)["pairs"]
    assert [side["times"] for side in pair["sides"]] == [[0, 4, 8, 9], [1, 2]]


def test_the_world_of_an_id_is_built_once_and_filmed_without_features(tmp_path, monkeypatch):
    spec = EnvSpec("Corridor-v0", OwnCorridor, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, "Corridor-v0", spec)
    built, build = [], PythonWorld.of
    monkeypatch.setattr(PythonWorld, "of", lambda *parts: built.append(parts) or build(*parts))
    assert study.new(tmp_path, env="Corridor-v0", pairs=5, episodes=9).features == ["time", "coin"]
    assert len(built) == 1 and open_study(tmp_path).shown_round(1)["media"]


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
        (Corridor, "tests.simulators:Scorer.features", "give an instance's"),
        ("tests.simulators:Hall", None, "cannot load 'tests.simulators:Hall'"),
        ("builtins:dict", None, "must give a gymnasium.Env"),
        (
            Corridor,
            functools.partial(corridor_features, reached=threading.Lock()),
            "cannot keep your features",
        ),
        (Corridor, "tests.simulators:not_finite", "must be a finite number"),
        (Corridor, "tests.simulators:one_argument", r"must take \(observation, action\)"),
    ],
)
def test_refusals(tmp_path, env, features, message):
    with pytest.raises(ValueError, match=message):
        study.new(tmp_path / "study", env=env, features=features)
    assert not (tmp_path / "study").exists()
