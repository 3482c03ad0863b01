"""Summaries and figures, on tables whose answers are known."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import regime_jax as rj
from regime_jax.cli import app

STORED = Path(__file__).parent / "stored" / "sweep-1"


def table(scales, power=-0.5, seeds=20, noise=0.0):
    """Each method's gap is its scale × labels^power × a factor for the seed."""
    rows = pd.MultiIndex.from_product(
        [list(scales), [16, 64, 256], range(seeds)], names=["method", "labels", "seed"]
    ).to_frame(index=False)
    factors = 1 + noise * np.linspace(-1, 1, seeds)
    return rows.assign(
        gap=rows.method.map(scales) * rows.labels**power * factors[rows.seed],
        labels_used=rows.labels,
        episodes_used=100 + 2 * rows.labels,
        rounds=1,
        failed=False,
    )


def gapless(scales):
    """As `table`, on a task with no known optimum. The value is −1000 × what the gap would be."""
    rows = table(scales, noise=0.5)
    extras = {"value_error": 1.0, "random_value": -1200.0 + rows.seed, "steps_used": 5000}
    return rows.assign(value=-1000 * rows.gap, gap=np.nan, **extras)


def mixed(scales):
    known = table(scales, noise=0.5).assign(value=1.0)
    rows = pd.concat({"garnet": known, "Pendulum-v1": gapless(scales)}, names=["env"])
    return rows.reset_index("env")


def fail(rows, which):
    """A failed run has no numbers."""
    lost = {name: rows[name].mask(which) for name in ("gap", "value", "random_value")}
    return rows.assign(**lost, failed=which)


def texts(figure):
    return [text.get_text() for text in figure.findobj(matplotlib.text.Text)]


@given(st.floats(-1.5, -0.1), st.floats(17, 255))
def test_a_power_law_gives_back_its_slope_and_its_cost(power, labels):
    rows = table({"a": 1.0}, power, seeds=3)
    assert rj.sweeps.slopes(rows).slope.item() == pytest.approx(power)
    cost = rj.sweeps.labels_to_reach(rows, labels**power).iloc[0]
    assert [cost.labels, cost.low, cost.high] == pytest.approx([labels] * 3)
    assert cost.episodes_used == pytest.approx(100 + 2 * labels)


def test_intervals_resample_whole_seeds():
    rows = table({"a": 1.0}, seeds=200, noise=0.9)
    # A seed's factor moves its whole curve, and so cannot move the slope.
    assert rj.sweeps.slopes(rows)[["low", "high"]].values[0] == pytest.approx([-0.5, -0.5])
    cost = rj.sweeps.labels_to_reach(rows, 1 / 8).iloc[0]
    error = 1.96 * 0.9 / np.sqrt(3 * 200)
    assert [cost.low, cost.high] == pytest.approx(64 * (1 + np.array([-error, error])) ** 2, 0.03)


def test_a_target_beyond_the_budgets_is_not_extrapolated():
    costs = rj.sweeps.labels_to_reach(table({"good": 0.1, "bad": 10}), 0.1)
    assert costs[["labels", "at_most"]].values.tolist() == [[16, True], [np.inf, False]]


def test_failed_runs_are_counted_in_every_summary_and_figure():
    rows = table({"a": 1.0})
    rows.loc[rows.seed == 0, ["gap", "failed"]] = np.nan, True
    assert rj.sweeps.summarise(rows).gap[0] == pytest.approx((19 * 0.25 + 1) / 20)
    for summary in rj.sweeps.summarise, rj.sweeps.slopes, lambda r: rj.sweeps.labels_to_reach(r, 1):
        assert summary(rows).failed.sum() == 3
    for draw in rj.plots.gap_curves, rj.plots.label_cost, rj.plots.gap_distribution:
        assert any("3 of 60 runs failed" in text for text in texts(draw(rows)))


def test_a_cell_with_no_gap_is_summarised_by_its_value():
    rows = gapless({"a": 1.0})
    cell = rj.sweeps.summarise(rows).iloc[0]
    assert np.isnan(cell.gap)
    assert [cell.value, cell.random_value, cell.steps_used] == pytest.approx([-250, -1190.5, 5000])
    assert cell.standard_error == pytest.approx(rows.value[:20].std() / np.sqrt(20))
    bare = rj.sweeps.summarise(rows.drop(columns=["value_error", "random_value", "steps_used"]))
    assert bare.value[0] == cell.value and not {"random_value", "steps_used"} & set(bare)


def test_a_failed_run_with_no_gap_counts_as_random_actions():
    rows = gapless({"a": 1.0})
    rows = fail(rows, rows.seed == 0)
    cell = rj.sweeps.summarise(rows).iloc[0]
    assert (cell.failed, cell.value) == (1, pytest.approx((rows.value[1:20].sum() - 1190) / 20))
    for draw in rj.plots.gap_curves, rj.plots.gap_distribution:
        assert "failed, counted as the return of random actions" in " ".join(texts(draw(rows)))
        assert "counted as missing" in " ".join(texts(draw(rows.drop(columns="random_value"))))


def test_a_table_can_mix_gaps_and_values():
    rows = mixed({"a": 1.0, "b": 2.0})
    cells, known = rj.sweeps.summarise(rows), rj.sweeps.summarise(rows[rows.env == "garnet"])
    assert not {"value", "random_value", "steps_used"} & set(known)
    pd.testing.assert_frame_equal(cells[:6][known.columns], known)
    assert cells.value.notna().tolist() == cells.gap.isna().tolist() == [False] * 6 + [True] * 6


def test_a_cell_whose_runs_all_failed_is_measured_as_its_task_is():
    rows = mixed({"a": 1.0, "b": 2.0})
    rows = fail(rows, rows.method == "b")
    cells = rj.sweeps.summarise(rows).query("method == 'b' and labels == 16")
    np.testing.assert_allclose(cells[["gap", "value"]], [[1, np.nan], [np.nan, -1190.5]])
    assert rj.plots.gap_curves(rows).axes[1].lines[1].get_ydata() == pytest.approx([-1190.5] * 3)


@pytest.mark.parametrize("lines", ["method", "env"])
def test_returns_get_their_own_panels_on_a_linear_axis(lines):
    rows = mixed({"a": 1.0})
    gaps, returns = rj.plots.gap_curves(rows, lines=lines).axes
    assert (gaps.get_yscale(), gaps.get_ylabel()) == ("log", "mean gap")
    assert (returns.get_yscale(), returns.get_ylabel()) == ("linear", "mean return")
    (line,) = returns.lines
    assert line.get_ydata() == pytest.approx([-250, -125, -62.5])
    gaps, returns = rj.plots.gap_distribution(rows[rows.labels == 16], lines=lines).axes
    assert (gaps.get_xlabel(), returns.get_xlabel()) == ("gap", "return")
    assert (returns.get_xscale(), min(returns.lines[0].get_xdata())) == ("linear", -375)


@pytest.mark.parametrize("rows", [gapless({"a": 1.0}), mixed({"a": 1.0})])
def test_rates_and_label_costs_ask_for_the_optimum(rows):
    for use in rj.sweeps.slopes, rj.plots.label_cost, lambda r: rj.sweeps.labels_to_reach(r, 1):
        with pytest.raises(ValueError, match=r"optimal_value under \[env\]"):
            use(rows)


def test_curves_are_on_log_axes_with_bands_and_a_guide():
    (panel,) = rj.plots.gap_curves(table({"a": 1, "b": 2}, -1.0, noise=0.5)).axes
    assert (panel.get_xscale(), panel.get_yscale(), len(panel.collections)) == ("log", "log", 2)
    first, _, guide = (line.get_ydata() for line in panel.lines)
    assert first == pytest.approx([1 / 16, 1 / 64, 1 / 256])
    assert guide / guide[0] == pytest.approx([1, 1 / 2, 1 / 4])


def test_names_stay_text_and_zero_gaps_can_be_drawn(tmp_path):
    rows, before = table({r"$\frac$": 1.0, "_mine": 0.0}), dict(matplotlib.rcParams)
    for draw in rj.plots.gap_curves, rj.plots.label_cost, rj.plots.gap_distribution:
        figure = draw(rows)
        assert "_mine" in texts(figure)
        rj.plots.save(figure, tmp_path / "figure.pdf")
    assert dict(matplotlib.rcParams) == before


def test_what_cannot_be_drawn_is_refused(tmp_path):
    rows = table({"a": 1})
    with pytest.raises(ValueError, match="Did you mean 'labels'"):
        rj.plots.gap_curves(rows, "lables")
    with pytest.raises(ValueError, match="not a finite number"):
        rj.plots.gap_curves(rows, "method")
    with pytest.raises(ValueError, match="appears twice"):
        rj.plots.gap_curves(pd.concat([rows, rows]))
    with pytest.raises(ValueError, match="limits"):
        rj.plots.gap_curves(table(dict.fromkeys("abcdefghijklmnopq", 1)))
    with pytest.raises(ValueError, match=r"\.png or \.pdf"):
        rj.plots.save(rj.plots.gap_curves(rows), tmp_path / "figure.jpg")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("per_step", [False, True])
def test_a_report_on_a_grid_shows_both_rewards(tmp_path, per_step):
    task = rj.envs.gridworld(jax.random.key(0), size=5, horizon=3)
    learned = jnp.broadcast_to(task.theta + 5, (3, 12) if per_step else (12,))
    blank = {field.name: 0 for field in dataclasses.fields(rj.Result)}
    blank |= {"reward_map": None, "network": None, "rewarded": True}
    result = rj.Result(**blank | {"theta": learned, "policy": rj.plan(task.mdp, learned)})
    figure = rj.plots.run_report(task, result)
    true, shifted = (np.asarray(panel.images[0].get_array()) for panel in figure.axes[2:4])
    expected = np.asarray(task.theta)[task.grid.terrain]
    np.testing.assert_allclose([true, shifted], [expected - expected.mean()] * 2, atol=1e-5)
    rj.plots.save(figure, tmp_path / "run.png")
    assert len(rj.plots.run_report(dataclasses.replace(task, grid=None), result).axes) == 2
    if per_step:
        advantages = dataclasses.replace(result, rewarded=False)
        shown = " ".join(texts(rj.plots.run_report(task, advantages))).lower()
        assert "learned policy" in shown and "learned reward" not in shown and "weight" not in shown


def test_the_command_writes_each_figure_as_png_and_pdf(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "sweep")
    arguments = ["plot", str(folder), "--where", "mistake=0.3", "--target", "0.5", "--json"]
    report = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert (report["runs"], report["failed"], len(report["labels_to_target"])) == (16, 0, 4)
    for name in ("gap_by_labels", "gap_by_episodes", "labels_to_target"):
        assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("rows", "options", "names"),
    [
        (gapless({"a": 1.0}), [], ["value_by_labels"]),
        (gapless({"a": 1.0}), ["--where", "labels=16"], ["value_distribution"]),
        (mixed({"a": 1.0}), [], ["gap_by_labels", "labels_to_target"]),
    ],
)
def test_the_command_names_its_figures_by_their_measure(tmp_path, rows, options, names):
    shutil.copy(STORED / "sweep.json", tmp_path)
    rows.to_parquet(tmp_path / "results.parquet")
    CliRunner().invoke(app, ["plot", str(tmp_path), *options], catch_exceptions=False)
    assert sorted(file.stem for file in tmp_path.glob("*.png")) == names


def test_the_commands_print_values_and_refuse_a_target_without_gaps(monkeypatch):
    rows = gapless({"a": 1.0})
    rows = fail(rows, rows.seed == 0)
    for name in "sweep", "load":
        monkeypatch.setattr(rj.sweeps, name, lambda *_, **__: rows)
    monkeypatch.setattr("regime_jax.cli.sweep.reuse_compiled_code", lambda: None)
    printed = CliRunner().invoke(app, ["sweep", "spec.toml", "--out", "out"]).stdout
    assert printed.split()[:5] == ["method", "labels", "value", "standard_error", "random_value"]
    assert "3 failed. Each counts as the return of random actions." in printed
    with pytest.raises(ValueError, match="optimal_value"):
        CliRunner().invoke(app, ["plot", "out", "--target", "0.1"], catch_exceptions=False)
