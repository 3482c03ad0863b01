"""A worker process: it chooses rounds and fits reports, and so runs JAX and the user's code.

It reads a job from each line of its input, and writes lines of `progress` and then a `result` or an
`error`. Its input closes when the server ends, in whatever way, and then it ends at once.
"""

import contextlib
import dataclasses
import json
import logging
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import psutil


def choose(folder: str, pairs: int) -> None:
    """Add a round. label.html and queries.csv are left as they are: a spreadsheet may have one."""
    from regime_jax.study.rounds import add_round
    from regime_jax.study.store import commit

    add_round(folder, pairs, None, commit)


def rehearse(folder: str, pairs: int) -> None:
    """Load JAX before a round is needed, and compile one if that runs no Python environment."""
    from regime_jax.study.learning import Learning
    from regime_jax.study.store import open_study

    if (study := open_study(folder)).source.get("kind") == "task":
        learning = Learning.of(study)
        learning.source.ask(learning.key, learning.learner, learning.restore(), pairs)


def report(folder: str) -> dict[str, Any]:
    """Fit the study, and give what the organiser's view shows of that."""
    import jax

    from regime_jax.study.episodes import data_url
    from regime_jax.study.learning import Learning
    from regime_jax.study.report import fit
    from regime_jax.study.store import open_study, shown_side

    found, study = fit(folder), open_study(folder)
    media: dict[str, str] = {}
    episode = None
    if found.saved:
        key = jax.random.key(found.labels_used)
        best = Learning.of(study).source.best(key, study.folder, found.theta)
        episode = shown_side(best, study.shown_names, media)
    named = zip(found.features, found.theta.tolist(), found.intervals.tolist(), strict=True)
    weights = [{"name": name, "theta": theta, "interval": ends} for name, theta, ends in named]
    plain = {name: x for name, x in vars(found).items() if isinstance(x, str | int | float)}
    return plain | {
        "agreement": dataclasses.asdict(found.agreement),
        "notes": found.notes,
        "weights": []
        if found.neural or "summary" in study.source
        else sorted(weights, key=lambda x: -x["theta"]),
        "picture": found.picture and data_url("image/png", Path(found.picture).read_bytes()),
        "episode": episode,
        "media": media,
    }


JOBS: dict[str, Callable[..., Any]] = {"choose": choose, "rehearse": rehearse, "report": report}


def _read_jobs(source: TextIO, jobs: queue.SimpleQueue) -> None:
    for line in source:
        jobs.put(json.loads(line))
    try:
        # The user's environment may have started a simulator of its own.
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    finally:
        os._exit(0)


def main() -> None:
    # The user's code may print or read, so the server's pipes move out of its way.
    source, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    jobs: queue.SimpleQueue = queue.SimpleQueue()
    threading.Thread(target=_read_jobs, args=(source, jobs), daemon=True).start()
    if os.name == "posix":
        os.nice(int(sys.argv[1]))
        # A fork that kept the pipe open would hide this process's crash from the server.
        os.register_at_fork(after_in_child=lambda: os.dup2(2, replies.fileno(), inheritable=False))

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    def forward(record: logging.LogRecord) -> bool:
        reply(progress=record.getMessage())
        return record.levelno > logging.INFO

    logger = logging.getLogger("regime_jax")
    logger.setLevel(logging.INFO)
    logger.addFilter(forward)
    while True:
        name, *arguments = jobs.get()
        try:
            reply(result=JOBS[name](*arguments))
        except Exception as error:
            traceback.print_exc()
            reply(error=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
