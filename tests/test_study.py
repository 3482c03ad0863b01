import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import regime_jax as rj
from regime_jax.cli import study as commands
from regime_jax.study.live import jobs
from regime_jax.study.store import open_study
from tests.studies import read_rows, simulate_answers, type_answers, write_rows


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    rj.study.new(folder, env="gridworld", pairs=20, seed=3)
    return folder


@pytest.fixture
def grid(original, tmp_path):
    return shutil.copytree(original, tmp_path / "grid")


@pytest.fixture
def regime(monkeypatch):
    monkeypatch.setattr(commands, "reuse_compiled_code", lambda: None)

    def regime(*arguments):
        run = CliRunner().invoke(commands.app, list(map(str, arguments)), catch_exceptions=False)
        assert run.exit_code == 0, run.output
        return json.loads(run.output) if "--json" in arguments else run.output

    return regime


def pool_study(tmp_path, text, **settings):
    (tmp_path / "pool.csv").write_text(text)
    rj.study.new(tmp_path / "study", pool=tmp_path / "pool.csv", **settings)
    return tmp_path / "study"


def test_answers_imported_in_a_new_process_give_the_fit_in_memory(grid, tmp_path, regime):
    random = np.random.default_rng(0)
    ids = random.permutation(open_study(grid).ids())[:15]
    choices = random.integers(3, size=15)
    rows = zip(ids, np.array(["left", "tie", "right"])[choices], strict=True)
    code = "from regime_jax.cli.study import app; app()"
    file = write_rows(tmp_path / "answers.csv", rows)
    subprocess.run([sys.executable, "-c", code, "import", grid, file], check=True)

    pairs = [rj.study.trajectories(grid, pair) for pair in ids]
    differences = [x["right"]["features"].sum(0) - x["left"]["features"].sum(0) for x in pairs]
    report = regime("fit", grid, "--json")
    # Each terrain's indicator has the range 1.
    expected = rj.fit_reward(np.array(differences), choices / 2, scale=1)
    np.testing.assert_allclose(report["theta"], expected.theta, atol=1e-4)
    assert (report["labels_used"], regime("status", grid, "--json")["pending"]) == (15, 5)


def test_action_comparisons_that_could_not_teach_the_task_are_refused(tmp_path):
    with pytest.raises(ValueError, match="100% of them are not"):
        rj.study.new(tmp_path, env="gridworld", method="regime-action")


@pytest.mark.parametrize("method", ["adaptive", "regime", "regime-action"])
def test_a_study_and_a_run_given_the_same_answers_agree(tmp_path, method):
    env = "river_swim" if method == "regime-action" else "garnet"
    task = rj.envs.load(env, jax.random.key(5))
    rounds, size = (2, 12) if method == "adaptive" else (1, 24)
    config = rj.Config(method, labels=24, episodes=60, rounds=rounds, teacher=rj.Teacher(np.inf))
    result = rj.run(jax.random.split(jax.random.key(5))[1], task, config)
    rj.study.new(tmp_path, env=env, seed=5, method=method, pairs=size, episodes=60)
    for done in range(size, 25, size):
        study, asked = open_study(tmp_path), np.asarray(result.differences[:done])
        # A study shuffles the sides.
        swapped = np.sum(study.differences() * asked, 1) < 0
        signs = 1 - 2 * swapped[:, None]
        np.testing.assert_allclose(study.differences() * signs, asked, atol=1e-5)
        words = np.where((np.asarray(result.labels[:done]) > 0) ^ swapped, "right", "left")
        answers = dict(zip(study.ids(), words, strict=True))
        rj.study.import_answers(tmp_path, type_answers(tmp_path, answers))
        if done < 24:
            rj.study.next_round(tmp_path, pairs=size)
    report = rj.study.fit(tmp_path)
    np.testing.assert_allclose(report.theta, result.theta.ravel(), atol=1e-3)
    gap = rj.gap(task.mdp, task.theta, rj.study.load_policy(tmp_path))
    assert gap == pytest.approx(float(result.gap), abs=1e-3)


@pytest.mark.parametrize(("kind", "result"), [("task", "policy.npz"), ("pool", "ranking.csv")])
def test_studies_of_format_1_open_and_go_on(tmp_path, kind, result):
    folder = shutil.copytree(Path(__file__).parent / "stored" / f"study-1-{kind}", tmp_path / "old")
    answered = rj.study.status(folder).answered
    if kind == "task":
        assert rj.study.load_policy(folder)(0, 0) == 1
    report = rj.study.fit(folder)
    assert (report.labels_used, report.saved) == (answered, str(folder / result))
    assert report.value_gained > 0
    more = 10 if kind == "task" else None
    assert rj.study.next_round(folder, pairs=4, episodes=more).pending == 4
    np.testing.assert_allclose(rj.study.fit(folder).theta, report.theta, atol=1e-4)


def test_a_gymnasium_tables_episodes_end_in_its_own_observations(tmp_path):
    rj.study.new(tmp_path, env="FrozenLake-v1", pairs=10, horizon=20, episodes=300, method="regime")
    for pair in open_study(tmp_path).ids():
        for side in rj.study.trajectories(tmp_path, pair).values():
            last, won = side["observations"][-1], side["totals"][1] == 1
            assert (last == 15) == won and (
                len(side["actions"]) == 20 or last in (5, 7, 11, 12, 15)
            )
    # Each step has a frame, which shows its state.
    moments = set()
    for pair in open_study(tmp_path).shown_round(1)["pairs"]:
        sides = rj.study.trajectories(tmp_path, pair["id"]).values()
        for side, view in zip(sides, pair["sides"], strict=True):
            assert view["times"] == list(range(len(side["observations"])))
            moments |= set(zip(view["media"], side["observations"], strict=True))
    # Gymnasium draws no one in a hole.
    moments = {(frame, state) for frame, state in moments if state not in (5, 7, 11, 12)}
    assert len(moments) == len(dict(moments)) > 3


def test_a_seed_fixes_the_study(original, tmp_path):
    for seed in (3, 4):
        rj.study.new(tmp_path / str(seed), env="gridworld", pairs=20, seed=seed)
    assert read_rows(tmp_path / "3" / "queries.csv") == read_rows(original / "queries.csv")
    foreign = type_answers(tmp_path / "4", dict.fromkeys(open_study(tmp_path / "4").ids(), "left"))
    with pytest.raises(ValueError, match="another study"):
        rj.study.import_answers(tmp_path / "3", foreign)


def test_rounds_improve_the_policy_and_lower_what_remains(grid, regime):
    task = rj.envs.gridworld(jax.random.key(3))
    theta = dict(zip(task.feature_names, task.theta.tolist(), strict=True))
    before = rj.study.fit(grid)
    assert before.saved is None and before.notes[0].startswith("Nothing was learned")
    for seed in range(4):
        simulate_answers(grid, theta, seed)
        regime("next", grid, "--pairs", 20)
    after = rj.study.fit(grid)
    assert after.labels_used == 80 and rj.study.status(grid).pending == 20
    assert 0 <= after.remaining_value_upper < before.remaining_value_upper
    policy = rj.load(after.saved)
    assert rj.gap(task.mdp, task.theta, policy) < 0.2
    assert policy.probabilities[0, 24, rj.study.load_policy(grid)(24, 0)] > 0
    assert "More labels could still gain" in regime("fit", grid)
    # The organiser's view plays the saved policy: from the centre, and worth more than chance.
    best = jobs.report(str(grid))["episode"]
    assert (best["cells"][0], len(best["cells"])) == (24, 14)
    assert best["totals"] @ after.theta > rj.value(
        task.mdp, after.theta, rj.uniform_policy(task.mdp)
    )


def test_the_true_reward_is_stored_nowhere(original):
    secret = rj.envs.gridworld(jax.random.key(3)).theta[0].item()
    for file in original.rglob("*.npz"):
        arrays = np.load(file, allow_pickle=False).values()
        assert not any(array.dtype.kind == "f" and np.any(array == secret) for array in arrays)


def test_a_study_is_never_overwritten(grid):
    with pytest.raises(ValueError, match=r"already has study\.json"):
        rj.study.new(grid, env="gridworld")


def test_export_brings_back_answered_pairs_for_a_second_opinion(grid, regime):
    pair = open_study(grid).ids()[0]
    assert "1 new" in regime("import", grid, type_answers(grid, {pair: "left"}))
    for options in ([], ["--answered"]):
        regime("export", grid, *options)
        assert (pair in (grid / "label.html").read_text(encoding="utf-8")) == bool(options)
    assert read_rows(grid / "queries.csv")[0]["answer"] == "left"


def test_the_commands_say_how_to_name_answers_and_rename_them(grid, regime):
    assert "No row has anything" in regime("import", grid, grid / "queries.csv")
    sheet = type_answers(grid, {open_study(grid).ids()[0]: "left"})
    assert "regime study rename" in regime("import", grid, sheet)
    assert regime("rename", grid, "", "labeler-a", "--file", sheet) == "Answers by labeler-a: 1\n"
    renamed = regime("rename", grid, "labeler-a", "labeller-a", "--json")
    assert renamed["labellers"] == {"labeller-a": 1}
    assert "under another name, and stay there" in regime("import", grid, sheet)


def test_nothing_accrues_after_an_episode_ends(tmp_path):
    steps = [f"{name},{step},1" for name, n in [("short", 2), ("long", 5)] for step in range(n)]
    folder = pool_study(tmp_path, "\n".join(["id,step,constant", *steps]), pairs=20)
    differences = open_study(folder).differences()
    # Both orders appear, because the sides are shuffled.
    assert sorted(set(differences[:, 0])) == [-3, 3]


def test_a_pool_is_ranked_and_no_pair_is_asked_twice(tmp_path):
    rows = np.random.default_rng(0).normal(size=(10, 2))
    lines = [f"=run{i},{speed},{cost},fine" for i, (speed, cost) in enumerate(rows)]
    folder = pool_study(tmp_path, "\n".join(["id,speed,cost,note", *lines]), pairs=20)
    rj.study.next_round(folder, pairs=20)
    sheet = read_rows(folder / "queries.csv")
    assert len({frozenset((row["left"], row["right"])) for row in sheet}) == 40
    assert all(row["left"].startswith("'=run") for row in sheet)
    simulate_answers(folder, {"speed": 5, "cost": -5})
    assert rj.study.fit(folder).held_out_accuracy > 0.8
    # The best four are too close for 40 labels to tell apart.
    best = {f"'=run{index}" for index in np.argsort(rows @ [1, -1])[-4:]}
    assert {row["id"] for row in read_rows(folder / "ranking.csv")[:4]} == best
    with pytest.raises(ValueError, match="no environment"):
        rj.study.load_policy(folder)


@pytest.mark.parametrize(
    ("text", "pairs", "message"),
    [
        ("id,x\na,1\nb,2\na,3", 1, "row 4: 'a' repeats row 2. If rows are steps"),
        ("x,media\n1,gone.png\n2,", 1, "row 2: .*gone.png does not exist"),
        ("x,media\n1,pool.csv\n2,", 1, "row 2: 'pool.csv' is not a picture or clip"),
        ("x\n1", 1, "2 to 1,000,000 trajectories"),
        ("x\n1\n1", 1, "nothing to ask"),
        ("1,2\n3,4\n5,6", 1, "no row of column names"),
        ("x\n1\n2", 10**6, "above the limit of 20,000"),
    ],
)
def test_pool_refusals(tmp_path, text, pairs, message):
    with pytest.raises(ValueError, match=message):
        pool_study(tmp_path, text, pairs=pairs)
    assert not (tmp_path / "study").exists()


def test_a_pools_later_rounds_compile_nothing(tmp_path, caplog):
    lines = [f"{x},{y}" for x, y in np.random.default_rng(0).normal(size=(10, 2))]
    folder = pool_study(tmp_path, "\n".join(["speed,cost", *lines]), pairs=20)
    rj.study.next_round(folder, pairs=20)
    with jax.log_compiles():
        rj.study.next_round(folder, pairs=20)
    assert "Compiling" not in caplog.text


def test_a_fit_that_learns_nothing_leaves_no_earlier_result(tmp_path):
    folder = pool_study(tmp_path, "id,speed,cost\na,1,0\nb,2,5\nc,4,1", pairs=3)
    # Only one is answered, since three answers could form a cycle and teach nothing.
    ids = open_study(folder).ids()[:1]
    for word, learned in (("left", True), ("skip", False)):
        rj.study.import_answers(folder, type_answers(folder, dict.fromkeys(ids, word)))
        assert bool(rj.study.fit(folder).saved) == (folder / "ranking.csv").exists() == learned


def test_a_report_on_a_pool_with_an_offset_and_a_long_run_agrees_with_float64(tmp_path):
    rows = np.random.default_rng(0).normal([10, 1.7e9], 2, (60, 2))
    rows[0, 0] = 600
    lines = [f"{seconds!r},{clock!r}" for seconds, clock in rows.tolist()]
    folder = pool_study(tmp_path, "\n".join(["seconds,clock", *lines]), pairs=100)
    simulate_answers(folder, {"seconds": -0.5, "clock": 0.3})
    report, known = rj.study.fit(folder), rj.study.comparisons(folder)
    with jax.enable_x64():
        exact = jax.device_get(rj.fit_reward(known.differences, known.labels, scale=report.scale))
    np.testing.assert_allclose(report.intervals, exact.intervals, rtol=1e-3)
    assert np.all(np.abs(report.theta - [-0.5, 0.3]) < 3 * report.standard_errors)
    assert np.all(report.standard_errors < 0.3)
