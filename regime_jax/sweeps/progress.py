"""Progress on standard error: a bar on a terminal, and occasional lines in a log or a notebook."""

import datetime
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

LINE_SECONDS = 10


class Meter:
    def __init__(self, done: int, total: int, shown: bool) -> None:
        self.before, self.done, self.total, self.failed = done, done, total, 0
        self.lines = shown and not sys.stderr.isatty()
        self.bar = Progress(
            SpinnerColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
            console=Console(stderr=True, force_jupyter=False),
            disable=not shown or self.lines,
            redirect_stdout=False,
        )
        self.row = self.bar.add_task("", total=total, completed=done)
        self.start = self.next_line = time.monotonic()

    def __enter__(self) -> "Meter":
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def compiling(self, programs: int) -> None:
        kept = f", with {self.done:,} done before" if self.done else ""
        work = f"Compiling or loading {programs} programs for" if programs else "Starting"
        self._show(f"{work} {self.total - self.done:,} runs{kept}")

    def running(self) -> None:
        self.start = self.next_line = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def advance(self, runs: int, failed: int) -> None:
        self.done, self.failed = min(self.total, self.done + runs), self.failed + failed
        left = self.elapsed * (self.total - self.done) / (self.done - self.before)
        self._show(
            f"{self.done:,} of {self.total:,} runs, {self.failed:,} failed, "
            f"{datetime.timedelta(seconds=round(left))} remaining"
        )

    def _show(self, description: str) -> None:
        self.bar.update(self.row, completed=self.done, description=description)
        if self.lines and (time.monotonic() >= self.next_line or self.done == self.total):
            print(description, file=sys.stderr, flush=True)
            self.next_line = time.monotonic() + max(LINE_SECONDS, self.elapsed / 20)
