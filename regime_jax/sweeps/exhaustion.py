"""Telling a device that has run out of memory from every other error."""

import contextlib
import re
from collections.abc import Iterator

import jax

from regime_jax.sweeps.steps import Step

# XLA and the solvers' workspaces give the status. CUDA, cuSolver and cuBLAS fail as INTERNAL.
SIGNS = re.compile(
    r"RESOURCE_EXHAUSTED|out.of.memory|unable to allocate|allocation fail|ALLOC_FAILED", re.I
)
STATUS = re.compile(r"(RESOURCE_EXHAUSTED|INTERNAL|UNKNOWN): ")


class Exhausted(Exception):
    """A step ran out of memory in a call of `width` lanes on each device."""

    def __init__(self, step: Step, width: int, report: str) -> None:
        super().__init__(report)
        self.step, self.width = step, width


@contextlib.contextmanager
def watching_memory(step: Step, width: int) -> Iterator[None]:
    """Raise `Exhausted` in place of XLA's errors that say so."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # JAX's fast dispatch reports XLA's status as a ValueError.
        from_xla = isinstance(error, jax.errors.JaxRuntimeError) or STATUS.match(str(error))
        signs = [line for line in str(error).splitlines() if SIGNS.search(line)]
        if not (from_xla and signs):
            raise
        raise Exhausted(step, width, signs[0].strip()) from error
