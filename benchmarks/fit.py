"""The reward fit at a given ridge, beside scikit-learn's solvers, each to 0.1% of the exact θ.

Run `python -m benchmarks.fit`.
"""

import dataclasses
import functools
import time
from collections.abc import Callable

import jax
import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController

from regime_jax.reward import Fit, fit_reward

RIDGE = 1.0
ACCURACY = 1e-3
TOLERANCES = (10 ** -np.arange(0.5, 9, 0.25)).tolist()
THREAD_POOLS = ThreadpoolController()

Solver = Callable[[], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Workload:
    """Each solver returns θ, with its loosest tolerance that is accurate enough.

    `ours` asks for θ alone, as the peers do. `with_diagnostics` also computes the standard errors,
    the rank and the separation, which they do not offer.
    """

    ours: Solver
    with_diagnostics: Solver
    peers: dict[str, Solver]
    exact: np.ndarray
    numbers: int


def well_conditioned() -> Workload:
    return workload(1, 10_000, 100)


def badly_conditioned() -> Workload:
    return workload(1, 10_000, 100, spread=100)


def large() -> Workload:
    return workload(1, 100_000, 200)


def many_small() -> Workload:
    return workload(1_000, 500, 40)


WORKLOADS = {
    "10,000×100": well_conditioned,
    "10,000×100, badly conditioned": badly_conditioned,
    "100,000×200": large,
    "1,000 fits of 500×40": many_small,
}


def workload(fits: int, rows: int, features: int, *, spread: float = 1) -> Workload:
    """Normal differences whose singular values span `spread`, and margins of about 1.5."""
    random = np.random.default_rng(0)
    rotation = np.linalg.qr(random.normal(size=(features, features)))[0]
    mixing = np.geomspace(1, 1 / spread, features)[:, None] * rotation
    plain = random.standard_normal((fits, rows, features), np.float32)
    margins = plain @ random.standard_normal((fits, features, 1), np.float32) * 1.5 / features**0.5
    differences = plain @ mixing.astype(np.float32)
    labels = (random.random((fits, rows)) < expit(margins[..., 0])).astype(np.float32)
    exact = np.stack([exact_fit(*pair) for pair in zip(differences, labels, strict=True)])

    def fit(tolerance: float, rows: jax.Array, answers: jax.Array) -> Fit:
        one = functools.partial(fit_reward, ridge=RIDGE, tolerance=tolerance)
        return (jax.vmap(one) if fits > 1 else one)(rows, answers)

    inputs = jax.device_put((differences, labels) if fits > 1 else (differences[0], labels[0]))
    theta_only, whole = jax.jit(lambda *inputs: fit(*inputs).theta), jax.jit(fit)
    loosest = next(t for t in TOLERANCES if error(theta_only(t, *inputs), exact) <= ACCURACY)
    peers = {}
    for method in ("lbfgs", "newton-cholesky", "newton-cg"):
        peers |= tuned_peers(method, differences, labels, exact)
    return Workload(
        lambda: np.asarray(theta_only(loosest, *inputs)),
        lambda: np.asarray(jax.block_until_ready(whole(loosest, *inputs)).theta),
        peers,
        exact,
        differences.size,
    )


def exact_fit(differences: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return peer("newton-cholesky", 1e-10, 1, differences[None].astype(float), labels[None])[0]


def peer(
    method: str, tolerance: float, threads: int | None, differences: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    model = LogisticRegression(
        C=1 / RIDGE, fit_intercept=False, solver=method, tol=tolerance, max_iter=10_000
    )
    with THREAD_POOLS.limit(limits=threads):
        return np.stack(
            [model.fit(*pair).coef_[0] for pair in zip(differences, labels, strict=True)]
        )


def tuned_peers(
    method: str, differences: np.ndarray, labels: np.ndarray, exact: np.ndarray
) -> dict[str, Solver]:
    """The method at its loosest sufficient tolerance, in float32 if that is accurate enough."""
    for dtype in (np.float32, np.float64):
        rows = differences.astype(dtype, copy=False)
        for tolerance in TOLERANCES:
            # A few fits rule most tolerances out cheaply.
            if all(
                error(peer(method, tolerance, 1, rows[:count], labels[:count]), exact[:count])
                <= ACCURACY
                for count in sorted({min(20, len(rows)), len(rows)})
            ):
                return {
                    f"{method}, {name}": functools.partial(
                        peer, method, tolerance, threads, rows, labels
                    )
                    for name, threads in (("one thread", 1), ("default threads", None))
                }
    return {}


def error(theta: np.ndarray, exact: np.ndarray) -> float:
    misses = np.linalg.norm(np.asarray(theta) - exact, axis=1)
    return float(np.max(misses / np.linalg.norm(exact, axis=1)))


def compare(work: Workload, repeats: int = 5) -> dict[str, float]:
    """Each solver's best time in seconds, once its answer has been checked."""
    solvers = {"ours": work.ours, "ours, with diagnostics": work.with_diagnostics, **work.peers}
    seconds = {}
    for name, solver in solvers.items():
        if not (missed := error(solver(), work.exact)) <= ACCURACY:
            raise RuntimeError(f"{name} is {missed:.2%} from the exact θ")
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            solver()
            times.append(time.perf_counter() - start)
        seconds[name] = min(times)
    return seconds


if __name__ == "__main__":
    for title, build in WORKLOADS.items():
        print(title)
        for name, duration in compare(build()).items():
            print(f"  {name:36}{duration * 1e3:10.2f} ms")
