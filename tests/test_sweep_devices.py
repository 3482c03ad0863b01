"""Sweeps laid out as on an accelerator, and devices that run out of memory."""

import collections
import dataclasses
import json
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import regime_jax as rj
from regime_jax.sweeps import launch
from regime_jax.sweeps.devices import Layout, Machine
from regime_jax.sweeps.families import LANE_NUMBERS
from regime_jax.sweeps.programs import Engine

SPEC = {
    "seeds": 2,
    "env": {"name": "garnet", "states": 6, "dimension": 3, "horizon": 3},
    "config": {"method": "uniform", "labels": 8, "episodes": 10},
}
VALUES = np.linspace(0.1, 0.4, 64).tolist()
SMALL = {"seeds": 4, "grid": {"mistake": [0.0, 0.3]}}
STAGES = ["draw", "explore", "label", "finish"]
FULL = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2414584344 bytes."

Call = collections.namedtuple("Call", "stage width lanes")


def sweep(out=None, **changes):
    return rj.sweep(SPEC | changes, out, progress=False)


def lay_out(monkeypatch, vectorised, cores=1, memory=10**9):
    machine = Machine(Layout(tuple(jax.devices()[:1]), vectorised), cores, memory)
    monkeypatch.setattr(launch, "this_machine", lambda _: machine)


@dataclasses.dataclass
class Device:
    """Notes the calls that succeed. `fault(call, output)` gives the output, or raises."""

    calls: list[Call] = dataclasses.field(default_factory=list)
    fault: object = staticmethod(lambda call, output: output)

    def lanes(self):
        return [sum(call.lanes for call in self.calls if call.stage == x) for x in STAGES]


@dataclasses.dataclass
class Watched:
    device: Device
    stage: str
    compiled: object

    def __call__(self, lanes, counts, *rest):
        call = Call(self.stage, len(lanes.seeds), int(counts.sum()))
        output = self.device.fault(call, self.compiled(lanes, counts, *rest))
        self.device.calls.append(call)
        return output

    def memory_analysis(self):
        return self.compiled.memory_analysis()


@pytest.fixture
def device(monkeypatch):
    device, compile_programs = Device(), Engine._compile_programs

    def watched(engine):
        compile_programs(engine)
        for program in engine.programs.values():
            program.compiled = Watched(device, program.first.stage.__name__, program.compiled)

    monkeypatch.setattr(Engine, "_compile_programs", watched)
    return device


@pytest.fixture(scope="module")
def rows():
    return sweep(**SMALL)


def assert_each_run_once(folder, expected, **tolerance):
    found = pd.read_parquet(folder / "results.parquet")
    pd.testing.assert_frame_equal(found, expected, **(tolerance or {"atol": 1e-4}))
    assert len(pd.read_parquet(folder / "chunks")) == len(expected)


@pytest.mark.parametrize(
    ("axis", "lanes"), [("temperature", [2, 2, 2, 128]), ("mistake", [2, 2, 128, 128])]
)
def test_a_wide_grid_takes_one_call_for_each_stage(monkeypatch, device, tmp_path, axis, lanes):
    looped = sweep(grid={axis: VALUES})
    assert device.lanes() == lanes
    device.calls.clear()
    lay_out(monkeypatch, True)
    sweep(tmp_path, grid={axis: VALUES})
    assert device.calls == list(map(Call, STAGES, lanes, lanes))
    assert_each_run_once(tmp_path, looped)


def test_nested_budgets_share_their_labels_and_resuming_runs_only_what_is_missing(
    monkeypatch, device, tmp_path
):
    grid = {"labels": [4, 8], "mistake": [0.0, 0.3], "temperature": [0, 0.5]}
    looped = sweep(grid=grid)
    device.calls.clear()
    lay_out(monkeypatch, True)
    whole = sweep(tmp_path, grid=grid)
    assert (device.lanes(), len(device.calls)) == ([2, 2, 4, 16], 5)
    for file in [tmp_path / "results.parquet", *tmp_path.glob("chunks/*")]:
        file.unlink()
    kept = whole.query("seed == 0 or mistake == 0 or (labels == 8 and temperature == 0)")
    kept.to_parquet(tmp_path / "chunks/kept.parquet", index=False)
    device.calls.clear()
    sweep(tmp_path, grid=grid)
    assert device.lanes() == [1, 1, 1, 3]
    assert_each_run_once(tmp_path, looped)


def bandit(key, arms=None, scale=1.0):
    mdp = rj.tabular_mdp(jnp.ones((1, 3, 1)), jnp.eye(3)[None], [1], horizon=1)
    return rj.Task(mdp, scale * (arms[-3:] + jax.random.uniform(key, (3,))))


@pytest.mark.parametrize(("numbers", "calls"), [(3, 4), (LANE_NUMBERS + 1, 8)])
def test_a_task_s_small_settings_are_lanes_and_large_ones_are_not(
    monkeypatch, device, numbers, calls
):
    lay_out(monkeypatch, True)
    arms = {"low": np.zeros(numbers), "high": np.full(numbers, 10.0)}
    config = {"method": "uniform", "labels": 8, "known_dynamics": True}
    rows = sweep(env=bandit, config=config, grid={"arms": arms, "scale": [1.0, 2.0]})
    assert len(device.calls) == calls
    keys = [jax.random.split(jax.random.key(seed))[0] for seed in rows.seed]
    tasks = map(bandit, keys, rows.arms.map(arms), rows.scale)
    np.testing.assert_allclose(rows.optimal_value, [task.theta.max() for task in tasks], 1e-5)


def test_little_memory_cuts_a_wide_stage_into_calls_and_still_explores_once(
    monkeypatch, device, tmp_path
):
    looped = sweep(grid={"temperature": VALUES})
    device.calls.clear()
    lay_out(monkeypatch, True, memory=200_000)
    sweep(tmp_path, grid={"temperature": VALUES})
    assert device.lanes() == [2, 2, 2, 128] and len(device.calls) > 4
    assert_each_run_once(tmp_path, looped)
    (launched,) = json.loads((tmp_path / "sweep.json").read_text())["launches"]
    assert launched["devices"][0]["widths"] == [2, 2, 2, device.calls[-1].width]


def at_dispatch(output):
    raise jax.errors.JaxRuntimeError(FULL)


def at_fast_dispatch(output):
    raise ValueError(FULL)


def in_a_solver(output):
    raise jax.errors.JaxRuntimeError(
        "INTERNAL: operation gpusolverDnCreate(&handle) failed: cuSolver allocation failed"
    )


def in_blas(output):
    raise jax.errors.JaxRuntimeError("INTERNAL: operation failed: cuBlas allocation failure")


@jax.jit
def when_awaited(output):
    """XLA's own error, from asking for more than any machine can address."""
    first = jax.tree.leaves(output)[0].ravel()[0].astype(jnp.float32)
    return output, jnp.sort(jnp.sin(first + jax.lax.iota(jnp.float32, 2**50)))[0]


class Lost:
    def __array__(self, *_, **__):
        at_dispatch(None)


def when_fetched(output):
    return output | {"gap": Lost()}


@pytest.mark.parametrize(
    ("stage", "fail"),
    [
        ("draw", at_dispatch),
        ("explore", in_a_solver),
        ("label", at_fast_dispatch),
        ("label", in_blas),
        ("explore", when_awaited),
        ("finish", when_fetched),
    ],
)
def test_a_stage_that_runs_out_of_memory_is_halved_and_stays_so(
    monkeypatch, device, rows, tmp_path, stage, fail
):
    lay_out(monkeypatch, True)
    widths = []

    def fault(call, output):
        if call.stage == stage:
            widths.append(call.width)
        return fail(output) if call.stage == stage and call.width > 2 else output

    device.fault = fault
    with pytest.warns(UserWarning, match="ran out of memory, so the sweep goes on"):
        sweep(tmp_path, **SMALL)
    assert widths == ([4, 2, 2] if stage in STAGES[:2] else [8, 4, 2, 2, 2, 2])
    assert_each_run_once(tmp_path, rows)


def test_a_failure_after_some_rows_repeats_none_and_frees_the_chunk(
    monkeypatch, device, rows, tmp_path
):
    lay_out(monkeypatch, True)
    held = []

    def fault(call, output):
        if call.stage == "draw":
            assert not any(array() is not None for array in held)
            held.append(weakref.ref(jax.tree.leaves(output)[0]))
        finished = sum(earlier.stage == "finish" for earlier in device.calls)
        # First the widest, and then in the middle of the second chunk.
        if call.stage == "finish" and (call.width > 2 or (call.width, finished) == (2, 3)):
            at_dispatch(output)
        return output

    device.fault = fault
    with pytest.warns(UserWarning, match="ran out of memory"):
        sweep(tmp_path, **SMALL)
    assert [call.width for call in device.calls if call.stage == "finish"] == [2] * 3 + [1] * 4
    assert_each_run_once(tmp_path, rows)


def test_running_out_of_memory_in_the_compiler_halves_the_width(
    monkeypatch, device, rows, tmp_path
):
    lay_out(monkeypatch, True)
    compile_lowered = jax.stages.Lowered.compile

    def limited(lowered):
        if jax.tree.leaves(lowered.out_info)[0].shape[0] > 2:
            at_dispatch(None)
        return compile_lowered(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", limited)
    with pytest.warns(UserWarning, match="ran out of memory"):
        sweep(tmp_path, **SMALL)
    assert {call.width for call in device.calls} == {2}
    assert_each_run_once(tmp_path, rows)


def test_threads_that_run_out_of_memory_give_the_same_rows_to_the_last_bit(
    monkeypatch, device, rows, tmp_path
):
    lay_out(monkeypatch, False, cores=4)
    device.fault = lambda call, output: (
        at_dispatch(output) if call.stage == "finish" and call.width > 128 else output
    )
    with pytest.warns(UserWarning, match="1,024 runs at once .* at most 256"):
        sweep(tmp_path, **SMALL)
    assert_each_run_once(tmp_path, rows, check_exact=True)


def test_a_teacher_in_python_that_runs_out_of_memory_is_given_fewer_threads(monkeypatch, tmp_path):
    lay_out(monkeypatch, False, cores=2)
    faults = [at_dispatch]

    def teacher(key, queries, theta):
        labels = np.asarray(rj.Teacher()(key, queries, theta))
        return faults.pop()(labels) if faults else labels

    config = {"method": "uniform", "labels": 8, "known_dynamics": True, "teacher": teacher}
    with pytest.warns(UserWarning, match="2 runs at once .* at most 1"):
        sweep(tmp_path, env={"name": bandit, "arms": np.zeros(3)}, config=config)
    assert sorted(pd.read_parquet(tmp_path / "chunks").seed) == [0, 1]


@pytest.mark.filterwarnings("ignore:.*ran out of memory")
def test_one_run_that_does_not_fit_is_refused_and_the_sweep_resumes(
    monkeypatch, device, rows, tmp_path
):
    lay_out(monkeypatch, True)
    device.fault = lambda call, output: at_dispatch(output) if call.stage == "label" else output
    message = rf"one run is too large for memory: .*{FULL} \(where mistake = 0"
    with pytest.raises(ValueError, match=message):
        sweep(tmp_path, **SMALL)
    assert [call.width for call in device.calls if call.stage == "explore"] == [4, 4, 2, 1]
    device.fault = lambda call, output: output
    sweep(tmp_path, **SMALL)
    assert_each_run_once(tmp_path, rows)


@pytest.mark.parametrize(
    "error",
    [
        jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS"),
        jax.errors.JaxRuntimeError("INTERNAL: gpusolverDnCreate failed: cuSolver internal error"),
        ValueError("the labeller is out of memory"),
    ],
)
def test_other_errors_are_not_retried(monkeypatch, device, error):
    lay_out(monkeypatch, True)
    attempts = []

    def fault(call, output):
        attempts.append(call)
        raise error

    device.fault = fault
    with pytest.raises(type(error)) as raised:
        sweep(**SMALL)
    assert raised.value is error and len(attempts) == 1
