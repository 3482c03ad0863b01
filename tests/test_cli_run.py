import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import regime_jax as rj
from tests import examples


def regime(*arguments):
    command = [
        sys.executable,
        "-c",
        "from regime_jax.cli import main; main()",
        *map(str, arguments),
    ]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_command_reports_what_run_gives(tmp_path):
    options = ["run", "--env", "garnet", "--labels", 32, "--episodes", 100, "--seed", 3]
    printed = json.loads(regime(*options, "--json").stdout)
    for_task, for_run = jax.random.split(jax.random.key(3))
    result = rj.run(for_run, rj.envs.garnet(for_task), rj.Config(labels=32, episodes=100))
    assert printed["gap"] == pytest.approx(float(result.gap), abs=1e-4)
    assert printed["labels_used"] == 32
    report = regime(*options, "--plot", tmp_path / "run.png")
    assert f"{printed['gap']:.3f}" in report.stdout
    assert "Exploring" in report.stderr
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_runs_a_python_environment_and_saves_and_films_its_policy(tmp_path):
    files = ["--save", tmp_path / "policy.npz", "--gif", tmp_path / "run.gif"]
    options = ["--env", "tests.simulators:Gated", "--labels", 100, "--episodes", 30]
    outcome = regime("run", *options, *files, "--plot", tmp_path / "run.png", "--json")
    printed = json.loads(outcome.stdout)
    assert (printed["value"], printed["gap"], printed["steps_used"] % 3) == (5, None, 0)
    assert printed["random_value"] == pytest.approx(2.5, abs=0.2)
    assert "Trying the policy" in outcome.stderr
    assert [rj.load(tmp_path / "policy.npz")(cell, cell) for cell in range(3)] == [2, 1, 2]
    with Image.open(tmp_path / "run.gif") as film:
        assert film.n_frames == 4


def test_the_command_says_when_nothing_was_learned(tmp_path):
    transitions, features, initial = examples.tabular(0)
    path = tmp_path / "flat.npz"
    np.savez(
        path,
        transitions=transitions,
        features=0 * features,
        initial=initial,
        horizon=2,
        theta=[1, 2, 3],
    )
    assert (
        "Nothing was learned"
        in regime("run", "--env", path, "--labels", 8, "--known-dynamics").stdout
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--env", "gridwold"], "Did you mean 'gridworld'"),
        (["--env", "missing.npz"], "missing.npz"),
        (["--env", "Pendulum-v1", "--known-dynamics"], "needs a table"),
        (["--gif", "nowhere/run.gif"], "the folder nowhere does not exist"),
        (["--labels", "-3"], "labels must be at least 1"),
        (["--seed", "-1"], "seed must be at least 0"),
    ],
)
def test_bad_options_get_a_message_and_no_traceback(options, message):
    outcome = regime("run", *options)
    assert outcome.returncode == 1
    assert message in outcome.stderr
    assert "Traceback" not in outcome.stderr
