"""Every stage beside its peers, in one table: `python -m benchmarks.speed [WORD ...]`.

Words keep the rows whose titles contain one. Set RLBERRY_PYTHON to the interpreter of an
environment that has rlberry-scool and numba for that row. Each row runs in a process of its own,
ours first, and checks that the answers agree before it reports.
"""

import contextlib
import functools
import io
import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

import regime_jax as rj
from benchmarks import measure, numpy_peer
from tests import transcription

KEY = jax.random.key(0)
CORES = os.cpu_count() or 1
SETTINGS = {"bonus": 0.2, "ridge": 0.04}
SMALL, MIDDLE, LARGE = (20, 4, 8, 5, 2000), (100, 5, 32, 10, 2000), (1000, 10, 64, 20, 100)
SEEDS = 256


class Ours(NamedTuple):
    seconds: float
    compiling: float
    megabytes: float


class Row(NamedTuple):
    ours: Ours
    peer: str
    peer_seconds: float


def timed(function: Callable[[], object]) -> Ours:
    return Ours(*measure.compiled(function), measure.peak_megabytes())


def both_forms(size: tuple[int, ...]) -> tuple[numpy_peer.Linear, rj.MDP]:
    arrays = numpy_peer.random_linear(*size[:4])
    return arrays, rj.linear_mdp(*arrays)


def coverage(arrays: numpy_peer.Linear, states: np.ndarray, actions: np.ndarray) -> float:
    """The mean log det Λ. The random streams differ, so explorers are compared by this."""
    seen = arrays.features[states[:, :-1], actions].astype(float).swapaxes(0, 1)
    gram = seen.mT @ seen / SETTINGS["ridge"]
    return np.linalg.slogdet(gram + np.eye(gram.shape[-1]))[1].mean()


def exploration(size: tuple[int, ...], peer: str = "tuned NumPy") -> Row:
    arrays, mdp = both_forms(size)
    run = functools.partial(rj.explore, KEY, mdp, episodes=size[-1], **SETTINGS)
    ours, episodes = timed(run), run().trajectories
    reference = functools.partial(numpy_peer.explore, arrays, size[-1], **SETTINGS, seeds=range(1))
    expected = coverage(arrays, *(part[0] for part in reference()))
    assert_allclose(coverage(arrays, episodes.states, episodes.actions), expected, rtol=0.03)
    if peer == "rlberry, numba":
        command = [os.environ["RLBERRY_PYTHON"], "-m", "benchmarks.rlberry_peer", *map(str, size)]
        outputs = [
            subprocess.check_output(
                command, env=os.environ | {"OPENBLAS_NUM_THREADS": str(threads)}
            )
            for threads in (1, CORES)
        ]
        reports = [json.loads(output.splitlines()[-1]) for output in outputs]
        assert all(report["steps"] == episodes.actions.size for report in reports)
        return Row(ours, peer, min(report["seconds"] for report in reports))
    if peer == "float64 transcription":
        features, measures, initial = (part.astype(float) for part in arrays[:3])
        table = features @ measures
        table, initial = table / table.sum(-1, keepdims=True), initial / initial.sum()
        inputs = (np.random.default_rng(0), features, table, initial, *size[3:])
        reference = functools.partial(transcription.algorithm_4, *inputs, **SETTINGS)
    return Row(ours, peer, measure.at_its_best(reference))


def numpy_batch(size: tuple[int, ...], seeds: range) -> float:
    arrays = numpy_peer.random_linear(*size[:4])
    with threadpool_limits(1):
        states, actions = numpy_peer.explore(arrays, size[-1], **SETTINGS, seeds=seeds)
    return coverage(arrays, states[0], actions[0])


def exploration_sweep(size: tuple[int, ...], batches: tuple[int, ...]) -> Row:
    """Both sides run batches of seeds on every core, each at its best batch size."""
    arrays, mdp = both_forms(size)
    keys = jax.random.split(KEY, SEEDS)

    @jax.jit
    def batch(keys: jax.Array, mdp: rj.MDP) -> tuple[jax.Array, jax.Array]:
        found = jax.vmap(lambda key: rj.explore(key, mdp, episodes=size[-1], **SETTINGS))(keys)
        return found.trajectories.states, found.trajectories.actions

    def on_threads(count: int, total: int) -> list:
        with ThreadPoolExecutor(CORES) as pool:
            chunks = keys[:total].reshape(-1, count)
            return list(pool.map(lambda chunk: jax.block_until_ready(batch(chunk, mdp)), chunks))

    trials = {
        count: measure.compiled(functools.partial(on_threads, count, CORES * count))
        for count in (1, 16, 64)
    }
    count = min(trials, key=lambda count: trials[count][0] / count)
    ours = Ours(
        measure.best(lambda: on_threads(count, SEEDS)), trials[count][1], measure.peak_megabytes()
    )
    achieved = coverage(arrays, *(np.asarray(part[0]) for part in on_threads(count, count)[0]))
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:

        def on_processes(count: int, total: int) -> list[float]:
            chunks = [range(start, start + count) for start in range(0, total, count)]
            return list(pool.map(functools.partial(numpy_batch, size), chunks))

        assert_allclose(achieved, np.mean(on_processes(1, CORES)), rtol=0.03)
        count = min(batches, key=lambda n: measure.once(lambda: on_processes(n, CORES * n)) / n)
        seconds = measure.once(lambda: on_processes(count, SEEDS))
    return Row(ours, f"NumPy, batches of {count}", seconds)


def feature_expectations() -> Row:
    arrays, mdp = both_forms(MIDDLE)
    _, _, dimension, _, episodes = MIDDLE
    found = rj.explore(KEY, mdp, episodes=episodes, bonus=0.5, ridge=1, rule="paper")
    policy = rj.plan(mdp, np.ones(dimension).cumsum(), temperature=1)
    ours = timed(lambda: rj.feature_expectations(found.model, policy))
    data = map(
        np.asarray, (found.trajectories.states, found.trajectories.actions, policy.probabilities)
    )
    printed = functools.partial(
        transcription.estimated_features, arrays.features.astype(float), *data, 0, 1
    )
    assert_allclose(rj.feature_expectations(found.model, policy), printed(), atol=1e-4)
    return Row(ours, "Algorithm 5 as printed", measure.at_its_best(printed))


def design(per_step: bool) -> Row:
    arrays, mdp = both_forms(MIDDLE)
    run = functools.partial(rj.select_pairs, KEY, mdp, pairs=500, per_step=per_step, ridge=1)
    ours = timed(run)

    def information(differences: np.ndarray) -> float:
        rows = np.asarray(differences, float).reshape(500, -1)
        return np.linalg.slogdet(rows.T @ rows + np.eye(rows.shape[1]))[1]

    # The peer gets the least effort that reaches our log det, to within 0.5%.
    wanted, reached = information(run().differences), []
    for passes in (1, 2, 3, 4, 6):
        for starts in (1, 2, 4, 8, 16):
            peer = functools.partial(numpy_peer.select_pairs, arrays, 500, per_step, starts, passes)
            if information(peer()) >= 0.995 * wanted:
                reached.append((measure.at_its_best(peer), f"NumPy, {starts} × {passes} passes"))
                break
    return Row(ours, *min(reached)[::-1])


def fit(title: str) -> Row:
    from benchmarks import fit as fits

    work = fits.WORKLOADS[title]()
    jax.clear_caches()
    ours = timed(work.ours)
    seconds = fits.compare(work, repeats=3)
    peer = min(work.peers, key=seconds.__getitem__)
    return Row(ours, f"scikit-learn {peer}", seconds[peer])


def planning(rewards: int) -> Row:
    from mdptoolbox.mdp import FiniteHorizon

    generator, (states, actions, horizon) = np.random.default_rng(0), (500, 8, 50)
    # Multiples of 2⁻¹⁶ sum to exactly 1 in float32, which pymdptoolbox insists on.
    rows = generator.dirichlet(np.ones(states), (actions, states))
    table = (generator.multinomial(2**16, rows) / 2**16).astype(np.float32)
    features = generator.standard_normal((states, actions, 8), np.float32)
    thetas = generator.standard_normal((rewards, 8), np.float32)
    mdp = rj.tabular_mdp(table.swapaxes(0, 1), features, np.full(states, 1 / states), horizon)
    plan = rj.plan if rewards == 1 else jax.jit(jax.vmap(rj.plan, (None, 0)))
    argument = jax.device_put(thetas[0] if rewards == 1 else thetas)
    ours = timed(lambda: plan(mdp, argument))

    def with_numpy() -> np.ndarray:
        return numpy_peer.plan(table.reshape(-1, states), (features @ thetas[0]).T.copy(), horizon)[
            0
        ]

    def with_toolbox() -> np.ndarray:
        for theta in thetas[::-1]:
            with contextlib.redirect_stdout(io.StringIO()):
                solver = FiniteHorizon(table, features @ theta, 1, horizon)
            solver.V = solver.V.astype(np.float32)
            solver.run()
        return solver.V[:, 0]

    name, peer = ("float32 NumPy", with_numpy) if rewards == 1 else ("pymdptoolbox", with_toolbox)
    first = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[-3:])[0], plan(mdp, argument))
    assert_allclose(rj.value(mdp, thetas[0], first), peer().mean(), rtol=1e-4)
    return Row(ours, name, measure.at_its_best(peer))


def rows() -> dict[str, Callable[[], Row]]:
    partial, sizes = functools.partial, {"small": SMALL, "middle": MIDDLE, "large": LARGE}
    table = {f"Exploration, {name}": partial(exploration, size) for name, size in sizes.items()}
    for name, size in sizes.items():
        for peer, batches in (("looped", (1,)), ("batched", (8, 32, 128))):
            table[f"256 seeds, {name}, {peer} peer"] = partial(exploration_sweep, size, batches)
    table["Exploration, middle, as printed"] = partial(exploration, MIDDLE, "float64 transcription")
    if "RLBERRY_PYTHON" in os.environ:
        size = (20, 4, 16, 10, 200)
        table["Exploration, rlberry's size"] = partial(exploration, size, "rlberry, numba")
    table["Feature expectations"] = feature_expectations
    table["500 pairs, shared θ"] = partial(design, False)
    table["500 pairs, per-step θ"] = partial(design, True)
    for title in (
        "10,000×100",
        "10,000×100, badly conditioned",
        "100,000×200",
        "1,000 fits of 500×40",
    ):
        table[f"Fit, {title}"] = partial(fit, title)
    table["Planning, one reward"] = partial(planning, 1)
    table["Planning, 64 rewards"] = partial(planning, 64)
    return table


def report(title: str) -> list[str]:
    row = Row(*measure.in_new_process("benchmarks.speed", "--row", title)["row"])
    ours = Ours(*row.ours)
    ratio = row.peer_seconds / ours.seconds
    return [
        title,
        measure.duration(ours.seconds),
        f"{measure.duration(row.peer_seconds)} ({row.peer})",
        f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.2g}" if ratio < 1 else f"{ratio:.1f}",
        f"{ours.compiling:.1f} s",
        f"{ours.megabytes:.0f}",
    ]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--row"]:
        print(json.dumps({"row": rows()[sys.argv[2]]()}))
    else:
        chosen = [title for title in rows() if any(word in title for word in sys.argv[1:] or [""])]
        header = ["Work", "Ours", "Peer", "Ratio", "Compile", "Peak MB"]
        measure.print_table(header, map(report, chosen))
