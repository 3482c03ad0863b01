"""`regime sweep` in processes of its own, which are killed, starved of disk and run in pairs."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import pandas as pd
import pytest

from regime_jax.cli.sweep import _join_cluster

SEEDS = 400
SPEC = """
seeds = {seeds}
[env]
name = "river_swim"
states = 3
horizon = 4
random_reward = true
[config]
method = "uniform"
labels = 8
known_dynamics = true
[grid]
mistake = [0, 0.2]
"""
MAIN = "from regime_jax.cli import main; main()"
# A sweep that cannot end until it is told to, however fast the machine is.
STALLED = """
import threading
from regime_jax.sweeps import workers
workers.CHUNK_SECONDS = 0
run, allowed = workers.run_chunk, threading.Semaphore(3)
workers.run_chunk = lambda *arguments: allowed.acquire() and run(*arguments)
"""
# As a script does that calls `jax.distributed.initialize` itself, with JAX's own settings.
JOINED_FROM_PYTHON = """
import jax
from regime_jax.cli import sweep
sweep._join_cluster = lambda _, address, *rank: jax.distributed.initialize(
    address, *rank, coordinator_bind_address=address
)
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))\n"
AS_ACCELERATORS = """
import jax
jax.config.update("jax_num_cpu_devices", 3)
from regime_jax.sweeps import launch, programs
from regime_jax.sweeps.devices import Layout, Machine
launch.this_machine = lambda _: Machine(Layout(tuple(jax.devices()), True), 2, 10**8)
# So narrow that a stage takes several calls, and the last chunk leaves a device idle.
programs.VECTOR_WIDTH = 3
"""


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    environment = os.environ | {"XDG_CACHE_HOME": str(home), "JAX_PLATFORMS": "cpu"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    started = []

    def start(out, *options, before="", seeds=SEEDS):
        spec = home / f"{len(started)}.toml"
        spec.write_text(SPEC.format(seeds=seeds))
        command = [sys.executable, "-c", before + MAIN, "sweep", spec, "--out", out, *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=environment, **pipes))
        return started[-1]

    start.cache = home / "regime_jax"
    yield start
    for process in started:
        process.kill()


def ended(process, status=0):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return output, errors


@pytest.fixture(scope="module")
def whole(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    report = json.loads(ended(start(folder, "--json"))[0])
    assert (report["runs"], report["failed"], len(report["cells"])) == (2 * SEEDS, 0, 2)
    return folder / "results.parquet"


def test_it_resumes_after_a_kill_an_interrupt_and_a_full_disk(start, whole, tmp_path):
    cached = set(start.cache.iterdir())
    for stop, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        chunks = len(list(tmp_path.glob("chunks/*.parquet")))
        catching = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
        process = start(tmp_path, before=catching + STALLED)
        while len(list(tmp_path.glob("chunks/*.parquet"))) == chunks:
            assert process.poll() is None, process.communicate()
            time.sleep(0.05)
        process.send_signal(stop)
        ended(process, status)
    assert "the same command resumes" in ended(start(tmp_path, before=FULL_DISK), 1)[1]
    assert not (tmp_path / "results.parquet").exists()
    assert "done before" in ended(start(tmp_path))[1]
    assert (tmp_path / "results.parquet").read_bytes() == whole.read_bytes()
    assert cached and set(start.cache.iterdir()) == cached


def start_pair(start, folder, **settings):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", "2"]
    return [start(folder / name, *cluster, "--process", name, **settings) for name in "01"]


@pytest.mark.parametrize(
    ("before", "stopped"),
    [("", [1]), ("", [0]), (JOINED_FROM_PYTHON, [0, 1])],
    ids=["follower", "leader", "script"],
)
def test_sigterm_stops_a_distributed_sweep_which_then_resumes(
    start, whole, tmp_path, before, stopped
):
    pair = start_pair(start, tmp_path, before=before + STALLED)
    while not list(tmp_path.glob("0/chunks/*.parquet")):
        assert pair[0].poll() is None, pair[0].communicate()
        time.sleep(0.05)
    for index in stopped:
        pair[index].terminate()
    errors = [process.communicate(timeout=60)[1] for process in pair]
    assert pair[stopped[0]].returncode == -signal.SIGTERM and all(x.returncode for x in pair)
    assert 0 in stopped or "another process of the sweep has stopped" in errors[0]
    assert "done before" in ended(start(tmp_path / "0"))[1]
    assert (tmp_path / "0" / "results.parquet").read_bytes() == whole.read_bytes()


def test_two_processes_on_loopback_give_the_same_rows(start, whole, tmp_path):
    pair = start_pair(start, tmp_path)
    assert ["Wrote" in ended(process)[0] for process in pair] == [True, False]
    assert (tmp_path / "0" / "results.parquet").read_bytes() == whole.read_bytes()
    assert len(pd.read_parquet(tmp_path / "0" / "chunks")) == 2 * SEEDS
    assert not (tmp_path / "1").exists()


@pytest.mark.parametrize(
    ("host", "environment", "devices"),
    [
        ("127.0.0.1", {}, [1]),
        ("localhost", {}, [1]),
        ("[::1]", {"CUDA_VISIBLE_DEVICES": "4,5"}, [1]),
        ("127.0.0.1", {"CUDA_VISIBLE_DEVICES": "5"}, None),
        ("127.0.0.1", {"JAX_LOCAL_DEVICE_IDS": "2,3"}, None),
        ("node7", {}, None),
    ],
)
def test_processes_on_one_machine_take_a_gpu_each(monkeypatch, host, environment, devices):
    asked = []
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **named: asked.append(named))
    _join_cluster(False, f"{host}:8476", 2, 1)
    assert [named["local_device_ids"] for named in asked] == [devices]


def test_vectorised_batches_sharded_over_devices_give_the_same_rows(start, whole, tmp_path):
    ended(start(tmp_path, before=AS_ACCELERATORS, seeds=47))
    expected = pd.read_parquet(whole).query("seed < 47").reset_index(drop=True)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "results.parquet"), expected, atol=1e-4
    )
    (launch,) = json.loads((tmp_path / "sweep.json").read_text())["launches"]
    assert launch["devices"][0]["count"] == 3
