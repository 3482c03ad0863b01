"""Sweeps in this process. Most share one grid, and so its compiled code."""

import json
import re
import shutil
from pathlib import Path

import chex
import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import regime_jax as rj
from regime_jax._core.batching import LoopedLapack
from regime_jax.sweeps.cells import make_cells
from regime_jax.sweeps.devices import this_machine
from regime_jax.sweeps.programs import Engine
from regime_jax.sweeps.spec import read_spec
from regime_jax.sweeps.steps import plant

SPEC = {
    "seeds": 6,
    "env": {"name": "garnet", "states": 6, "dimension": 3, "horizon": 3},
    "grid": {
        "method": ["regime", "uniform"],
        "labels": [6, 12],
        "episodes": [10, 20],
        "mistake": [0.0, 0.3],
    },
}


def sweep(out=None, **changes):
    return rj.sweep(SPEC | changes, out, progress=False)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return folder, sweep(folder)


@pytest.fixture
def rows(original):
    return original[1]


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "copy")


def test_the_folder_has_one_row_for_each_run_and_says_what_made_them(folder, rows):
    pd.testing.assert_frame_equal(pd.read_parquet(folder / "results.parquet"), rows)
    assert list(rows.columns[:6]) == [*SPEC["grid"], "seed", "gap"]
    assert len(rows.drop_duplicates([*SPEC["grid"], "seed"])) == len(rows) == 16 * 6
    assert (rows.episodes_used == rows.episodes + 2 * rows.labels).all()
    assert (rows.groupby("seed").optimal_value.nunique() == 1).all()
    assert rows.optimal_value.nunique() == 6
    manifest = json.loads((folder / "sweep.json").read_text())
    assert (manifest["format_version"], manifest["spec"]) == (2, SPEC)
    assert manifest["launches"][0]["versions"]["jax"] == jax.__version__
    assert manifest["launches"][0]["devices"][0]["platform"] == jax.default_backend()


def test_rows_are_those_of_run(folder, rows):
    # The smaller budget is the one that is cut from a longer design.
    for _, row in rows.query("method == 'regime' and labels == 6 and episodes == 20").iterrows():
        for_task, for_run = jax.random.split(jax.random.key(row.seed))
        task = rj.envs.garnet(for_task, states=6, dimension=3, horizon=3)
        config = rj.Config(labels=6, episodes=20, teacher=rj.Teacher(mistake=row.mistake))
        result = rj.run(for_run, task, config)
        for name in rows.columns[5:].drop("failed"):
            assert float(row[name]) == pytest.approx(float(getattr(result, name)), abs=1e-5), name
    assert rj.sweeps.replay(folder, row)[1].gap == result.gap
    with pytest.raises(ValueError, match="running it again gives"):
        rj.sweeps.replay(folder, {**row, "value": row.value + 0.1})


def test_each_shape_compiles_once_and_seeds_and_real_values_never(rows, compiled):
    spec = read_spec(SPEC)
    engine = Engine(spec, plant(make_cells(spec)), this_machine())
    engine.trace()
    stages = sorted(program.first.stage.__name__ for program in engine.programs.values())
    assert stages == ["draw", *["explore"] * 2, *["finish"] * 2, *["label"] * 2]
    more = {"mistake": [0.1, 0.2, 0.4], "temperature": [0, 1]}
    assert len(sweep(seeds=3, grid=SPEC["grid"] | more)) == 3 * 48
    assert not compiled


def test_raising_seeds_adds_only_the_new_runs(folder, rows):
    before = contents(folder / "chunks")
    more = sweep(folder, seeds=9)
    pd.testing.assert_frame_equal(
        more[more.seed < 6].reset_index(drop=True), rows, check_exact=True
    )
    assert before.items() < contents(folder / "chunks").items()
    assert len(pd.read_parquet(folder / "chunks")) == len(more) == 16 * 9


@settings(max_examples=4)
@given(st.integers(0, 2**32 - 1))
def test_any_part_of_the_rows_resumes_to_the_same_rows(original, tmp_path_factory, seed):
    source, rows = original
    folder = tmp_path_factory.mktemp("part")
    shutil.copy(source / "sweep.json", folder)
    (folder / "chunks").mkdir()
    (folder / "chunks" / ".cut.parquet.0.partial").write_bytes(b"PAR1")
    rows.sample(frac=0.9, random_state=seed).to_parquet(folder / "chunks/a.parquet", index=False)
    with pytest.warns(UserWarning, match="86 of 96 runs"):
        assert len(rj.sweeps.load(folder)) == 86
    pd.testing.assert_frame_equal(sweep(folder), rows, check_exact=True)
    assert not list(folder.rglob("*.partial"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": {"discount": 0.9}}, "teacher.discount was not set and is now 0.9"),
        ({"grid": SPEC["grid"] | {"labels": [6]}}, r"grid.labels was \[6, 12\]"),
        ({"seeds": 5}, "raised but not lowered"),
    ],
)
def test_a_different_sweep_is_refused(folder, changes, message):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        sweep(folder, **changes)
    assert contents(folder) == before


def test_a_second_writer_and_foreign_results_are_refused(folder):
    with filelock.FileLock(folder / ".lock"), pytest.raises(ValueError, match="another sweep"):
        sweep(folder)
    (folder / "sweep.json").unlink()
    with pytest.raises(ValueError, match=r"no sweep\.json"):
        sweep(folder)


def test_a_damaged_chunk_is_named_and_made_again(folder, rows):
    chunk = next((folder / "chunks").iterdir())
    chunk.write_bytes(chunk.read_bytes()[:100])
    with pytest.raises(ValueError, match=chunk.name):
        sweep(folder)
    chunk.unlink()
    pd.testing.assert_frame_equal(sweep(folder), rows, check_exact=True)


@pytest.mark.parametrize(
    ("text", "message"), [('{"format_version": 3}', "Upgrade"), ("{", "damaged"), ("[]", "damaged")]
)
def test_a_manifest_that_cannot_be_read_is_refused(folder, text, message):
    (folder / "sweep.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        sweep(folder)


def test_a_folder_of_format_1_opens_but_is_not_added_to(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored" / "sweep-1", tmp_path / "old")
    old = rj.sweeps.load(folder)
    assert rj.sweeps.summarise(old).runs.tolist() == [2] * 16
    with pytest.warns(UserWarning, match=r"come from regime-jax 0\.1\.0|an earlier release"):
        pd.testing.assert_frame_equal(sweep(folder, seeds=2), old)
    before = contents(folder)
    with pytest.raises(ValueError, match=r"whose results can differ.*Choose another folder"):
        sweep(folder, seeds=3)
    assert contents(folder) == before


@pytest.mark.parametrize("library", ["regime-jax", "jax", "jaxlib"])
def test_rows_of_another_release_are_not_added_to(folder, library):
    manifest = json.loads((folder / "sweep.json").read_text())
    manifest["launches"][0]["versions"][library] = "0.0.9"
    (folder / "sweep.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=rf"come from {library} 0\.0\.9, and this is"):
        sweep(folder, seeds=7)


def test_more_grid_values_add_only_their_runs(folder, rows):
    grid = dict(reversed((SPEC["grid"] | {"mistake": [0.3, 0.1, 0.0]}).items()))
    more = sweep(folder, grid=grid)
    pd.testing.assert_frame_equal(more, sweep(grid=grid), check_exact=True)
    assert len(pd.read_parquet(folder / "chunks")) == len(more) == 24 * 6
    pd.testing.assert_frame_equal(sweep(folder, grid=grid), more, check_exact=True)


def test_a_run_too_large_for_memory_is_refused_with_its_size(tmp_path, compiled):
    huge = {"name": "random_linear", "states": 10**8, "dimension": 10**4, "per_step": False}
    with pytest.raises(ValueError, match=r"too large for memory: it needs at least 24,000\.\d GB"):
        sweep(tmp_path, env=huge)
    long = {"name": "garnet", "horizon": 100, "dimension": 20}
    with pytest.raises(ValueError, match="too large for memory: it needs at least"):
        config = {"method": "rpo-explore", "labels": 10**5}
        rj.sweep(out=tmp_path, seeds=1, env=long, config=config, memory=0.5)
    assert not compiled
    assert not (tmp_path / "sweep.json").exists()


def test_less_memory_means_fewer_seeds_in_a_chunk_and_the_same_rows(tmp_path, rows):
    grid = {"method": ["uniform"], "labels": [12], "episodes": [10], "mistake": [0.0]}
    tight = rj.sweep(SPEC, tmp_path, grid=grid, memory=1e-4, progress=False)
    pd.testing.assert_frame_equal(tight, rows.merge(pd.DataFrame(grid)), check_exact=True)
    (launch,) = json.loads((tmp_path / "sweep.json").read_text())["launches"]
    assert launch["devices"][0]["widths"][0] < 6


def bandit(key, stay=1.0):
    """Its features overflow for about half of the seeds."""
    features = jnp.eye(2)[None] * jnp.where(jax.random.bernoulli(key), jnp.inf, 1)
    return rj.Task(rj.tabular_mdp(jnp.full((1, 2, 1), stay), features, [1], 1), jnp.arange(2.0))


def both_arms(key, knowledge, pairs):
    """By way of a large batched factorisation, which deadlocks if every core runs one at once."""
    scales = 1 + jax.random.uniform(key, (pairs, 8, 1, 1))
    rewards = jnp.linalg.cholesky(scales * jnp.eye(64)).sum(1)[:, :2, :2]
    return rj.Design(rj.OptimalFor(rewards), knowledge.model)


def test_a_method_s_batched_factorisations_become_loops_on_every_core():
    config = {"method": both_arms, "labels": 8, "known_dynamics": True}
    spec, machine = read_spec(None, seeds=12, env=bandit, config=config), this_machine()
    engine = Engine(spec, plant(make_cells(spec)), machine)
    engine.trace()
    engine.compile()
    assert engine.workers == machine.workers
    assert set().union(*(lapack_ranks(each.compiled) for each in engine.programs.values())) == {2}


def lapack_ranks(compiled):
    """The ranks of the first outputs of a program's LAPACK calls. Above 2 a call is batched."""
    shapes = re.findall(r'= \(?\w+\[([\d,]*)\].*custom_call_target="lapack', compiled.as_text())
    return {shape.count(",") + 1 for shape in shapes}


@pytest.mark.parametrize(
    "function",
    [
        jnp.linalg.eigh,
        jnp.linalg.qr,
        jnp.linalg.pinv,
        jnp.linalg.inv,
        jax.grad(lambda a: jnp.linalg.cholesky(a).sum()),
        lambda a: jax.lax.scan(lambda a, _: (jnp.linalg.solve(a, a + 1), None), a, length=2)[0],
        lambda a: jax.lax.cond(a.sum() > 0, jax.checkpoint(jnp.linalg.cholesky), jnp.abs, a),
    ],
)
def test_looping_finds_nested_lapack_calls_and_keeps_their_results(function):
    matrices = 9 * jnp.eye(4) + jax.random.uniform(jax.random.key(0), (2, 3, 4, 4))
    plain, looped = (
        jax.jit(each).lower(matrices).compile() for each in (function, LoopedLapack(function))
    )
    assert (lapack_ranks(plain), lapack_ranks(looped)) == ({4}, {2})
    chex.assert_trees_all_close(looped(matrices), plain(matrices), atol=1e-5)


def test_own_tasks_and_methods_run_and_failures_are_flagged_and_counted(capsys):
    config = rj.Config(labels=8, known_dynamics=True, teacher=rj.Teacher(np.inf))
    grid = {"method": [both_arms], "rounds": [1]}
    rows = rj.sweep(seeds=12, env=bandit, grid=grid, config=config)
    failed = int(rows.failed.sum())
    assert 0 < failed < 12
    assert rows.gap[rows.failed].isna().all() and (rows.gap[~rows.failed] == 0).all()
    (cell,) = rj.sweeps.summarise(rows).to_dict("records")
    assert (cell["method"], cell["rounds_used"]) == ("both_arms", 1)
    assert (cell["runs"], cell["failed"], cell["gap"]) == (12, failed, failed / 12)
    assert f"12 of 12 runs, {failed} failed, 0:00:00 remaining" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"must sum to 1 \(where .* stay = 0.5\)"):
        rj.sweep(seeds=12, env=bandit, grid=grid | {"stay": [1, 0.5]}, config=config)
