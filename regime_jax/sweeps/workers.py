"""Threads that take chunks in turn and run them. Compiled code runs outside the GIL."""

import dataclasses
import heapq
import queue
import threading
import time
from concurrent import futures

import jax
import numpy as np
import pyarrow as pa
from jaxtyping import Int

from regime_jax.sweeps.chunks import run_chunk
from regime_jax.sweeps.exhaustion import Exhausted
from regime_jax.sweeps.families import Family
from regime_jax.sweeps.programs import Engine, with_these_settings

# A CPU's chunks grow until they take this long, which bounds what an interruption loses.
CHUNK_SECONDS = 0.25


@dataclasses.dataclass(order=True)
class Backlog:
    """A family's roots that are still to run. The one that is furthest behind goes next.

    A root is a tree and a seed, numbered as seed × the family's trees + tree.
    """

    share_taken: float
    family: Family = dataclasses.field(compare=False)
    roots: Int[np.ndarray, "n"] = dataclasses.field(compare=False)
    size: int = dataclasses.field(compare=False)
    taken: int = dataclasses.field(default=0, compare=False)


class Workers:
    """Makes this process's share of the missing runs, from entering its context until leaving it.

    A chunk that runs out of memory gives no rows. The threads then end, the engine is narrowed,
    and new threads run that chunk and the rest.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.devices = engine, len(engine.layout.devices)
        self.backlogs: list[Backlog] = []
        processes = jax.process_count()
        for number, family in enumerate(engine.families):
            missing = np.stack([~engine.done[tree.cells].all(0) for tree in family.trees], 1)
            shares = np.array_split(np.flatnonzero(missing), processes)
            # In turn, so that the longer shares do not all go to process 0.
            self._add(family, shares[(jax.process_index() + number) % processes])
        self.finished: queue.SimpleQueue[list[pa.Table]] = queue.SimpleQueue()
        self.lock, self.stopped = threading.Lock(), threading.Event()
        self.exhausted: Exhausted | None = None

    def __enter__(self) -> "Workers":
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopped.set()

    def collect(self, seconds: float) -> tuple[list[pa.Table], bool]:
        """Wait, and give the rows of the chunks that finished, and whether they were the last."""
        ended, running = futures.wait(self.threads, seconds, futures.FIRST_EXCEPTION)
        tables = []
        while not self.finished.empty():
            tables += self.finished.get()
        errors = [error for thread in ended if (error := thread.exception())]
        last = not (running or errors or self.exhausted)
        if errors:
            self.stopped.set()
        # Rows that are finished are handed over first, and the next call raises or narrows.
        if errors and not tables:
            raise errors[0]
        if self.exhausted and not (running or tables):
            self.engine.narrow(self.exhausted)
            self.exhausted = None
            self._start()
        return tables, last

    def _add(self, family: Family, roots: Int[np.ndarray, "n"]) -> None:
        first = len(roots) if self.engine.layout.vectorised else self.devices
        if len(roots):
            heapq.heappush(self.backlogs, Backlog(0, family, roots, first if family.groups else 1))

    def _start(self) -> None:
        pool = futures.ThreadPoolExecutor(self.engine.workers)
        work = with_these_settings(self._work)
        self.threads = [pool.submit(work) for _ in range(self.engine.workers)]
        pool.shutdown(wait=False)

    def _work(self) -> None:
        while chunk := self._take():
            backlog, roots = chunk
            seeds, trees = np.divmod(roots, len(backlog.family.trees))
            start, tables = time.perf_counter(), []
            try:
                for table in run_chunk(self.engine, backlog.family, trees, seeds):
                    if self.stopped.is_set():
                        return
                    tables.append(table)
            except Exhausted as error:
                with self.lock:
                    self._add(backlog.family, roots)
                    # A copy, since the traceback holds the chunk's arrays on the devices.
                    self.exhausted = Exhausted(error.step, error.width, str(error))
                return
            self.finished.put(tables)
            if not self.engine.layout.vectorised:
                fitting = len(roots) * CHUNK_SECONDS / (time.perf_counter() - start)
                backlog.size = self.devices * max(1, int(fitting) // self.devices)

    def _take(self) -> tuple[Backlog, Int[np.ndarray, "n"]] | None:
        with self.lock:
            if self.exhausted or not self.backlogs:
                return None
            backlog = heapq.heappop(self.backlogs)
            left = backlog.roots[backlog.taken :]
            most = min(backlog.size, self.devices * self.engine.widths[0])
            # The last chunks shrink, so that all the workers end together.
            roots = left[: min(most, -(-len(left) // self.engine.workers))]
            backlog.taken += len(roots)
            backlog.share_taken = backlog.taken / len(backlog.roots)
            if backlog.share_taken < 1:
                heapq.heappush(self.backlogs, backlog)
            return backlog, roots
