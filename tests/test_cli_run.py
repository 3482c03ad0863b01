import json
import subprocess
import sys

import jax
import numpy as np
import pytest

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
        (["--env", "Blackjack-v1"], "no transition table"),
        (["--labels", "-3"], "labels must be at least 1"),
        (["--seed", "-1"], "seed must be at least 0"),
    ],
)
def test_bad_options_get_a_message_and_no_traceback(options, message):
    outcome = regime("run", *options)
    assert outcome.returncode == 1
    assert message in outcome.stderr
    assert "Traceback" not in outcome.stderr
