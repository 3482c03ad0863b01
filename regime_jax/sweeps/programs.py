"""Compiling each distinct shape once, at widths that fit in memory."""

import contextlib
import dataclasses
import gc
import uuid
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from regime_jax._core.batching import LoopedLapack
from regime_jax.envs.loading import BUILT_IN
from regime_jax.feedback.teachers import Teacher
from regime_jax.sweeps.cells import Recipe, blamed_on, draw_task
from regime_jax.sweeps.devices import Lanes, Machine, batched
from regime_jax.sweeps.exhaustion import Exhausted, watching_memory
from regime_jax.sweeps.families import Family, alone, gather, split
from regime_jax.sweeps.fingerprint import fingerprints
from regime_jax.sweeps.settings import ENV
from regime_jax.sweeps.sizes import bytes_in_loops, bytes_of, readable
from regime_jax.sweeps.spec import Spec
from regime_jax.sweeps.steps import STAGES, Step

# A CPU's chunk passes about this much from stage to stage: wider ones gain nothing.
LOOP_BYTES = 2**22
LOOP_WIDTH = 256
# An accelerator's code is first compiled at most this wide, to learn how much memory a lane takes.
PROBE_WIDTH = 64
VECTOR_WIDTH = 16_384

# JAX knows a function by its identity, and reuses its trace even after a global that it reads is
# edited. It does so only under the same value of this context.
EDITION = jax.make_user_context(None)


@dataclasses.dataclass(eq=False)
class Program:
    """The code that all steps of one shape share. `output` is the shapes of one lane's."""

    first: Step
    above: tuple["Program", ...]
    output: Any
    code: Any
    compiled: Any = None

    @property
    def bytes_passed(self) -> int:
        """What one run holds between the stages, up to this one."""
        return bytes_of([program.output for program in (*self.above, self)])


class Engine:
    """A sweep's compiled code. Call `trace` and then `compile`, which refuse what cannot be run.

    Attributes:
        widths: for each stage, the lanes that one call has on each device.
        limits: the widths that memory allows.
        python_code: identifies the code of the trees that run in Python.
        done: the runs to leave out.
    """

    def __init__(self, spec: Spec, trees: list[Step], machine: Machine) -> None:
        self.spec, self.trees, self.machine, self.layout = spec, trees, machine, machine.layout
        self.programs: dict[Hashable, Program] = {}
        self.bound: dict[Step, Program] = {}
        self.in_python = {tree for tree in trees if not tree.traced}
        self.families: list[Family] = []
        self.widths, self.limits, self.workers = [1] * len(STAGES), [VECTOR_WIDTH] * len(STAGES), 1
        self.traced_code: Hashable = None
        self.python_code: Hashable = None
        self.done: Bool[np.ndarray, "cells seeds"] = np.zeros((spec.cells, spec.seeds), bool)
        # Whether JAX may trace any of the user's code.
        self.editable = any(name != ENV or any(x.traced for x in trees) for name in spec.own)

    def trace(self) -> None:
        edition = uuid.uuid4() if self.editable else None
        for tree in self.trees:
            try:
                if tree.traced:
                    with EDITION(edition):
                        self._trace(tree, ())
            except jax.errors.JAXTypeError:
                # A teacher that needs real values is run in Python, as `run` does.
                if all(isinstance(step.settings[1], Teacher) for step in tree.below[0].below):
                    raise
                self.in_python.add(tree)

    def _check_values(self) -> None:
        for recipe, tree in {tree.settings: tree for tree in self.trees}.items():
            # Values are checked only when they are concrete, so one task is drawn in the open.
            if isinstance(recipe, Recipe) and (
                recipe.reals or recipe.maker not in BUILT_IN.values()
            ):
                with blamed_on(self.spec, tree.cells[0]):
                    draw_task(0, recipe)

    def _trace(self, step: Step, above: tuple[Program, ...]) -> None:
        inputs = (step.settings, *(program.output for program in above))
        leaves, structure = jax.tree.flatten(inputs)
        shape = (step.stage, structure, tuple((x.shape, x.dtype) for x in map(jax.typeof, leaves)))
        if shape not in self.programs:
            with blamed_on(self.spec, step.cells[0]):
                trace = jax.make_jaxpr(step.stage, return_shape=True)
                traced, output = trace(np.uint32(0), *inputs)
            program = self.programs[shape] = Program(step, above, output, traced)
            self._require(program, max(program.bytes_passed, bytes_in_loops(traced)), "at least")
        self.bound[step] = self.programs[shape]
        for later in step.below:
            self._trace(later, (*above, self.programs[shape]))

    def _require(self, program: Program, needed: int, estimate: str) -> None:
        if needed > self.machine.memory:
            free = readable(self.machine.memory)
            with blamed_on(self.spec, program.first.cells[0]):
                raise MemoryError(f"it needs {estimate} {readable(needed)}, and {free} can be used")

    def compile(self) -> None:
        self._check_values()
        traced = [tree for tree in self.trees if tree not in self.in_python]
        self.families = gather(traced, self.bound, self.layout.sharding())
        self.families += [alone(tree) for tree in self.trees if tree in self.in_python]
        if not traced:
            self.workers = self.machine.workers
            return
        if self.editable:
            self.traced_code = fingerprints({"": [x.code for x in self.programs.values()]})[""]
        self._compile_to_fit()

    def narrow(self, error: Exhausted) -> None:
        """Take less memory from now on, or refuse if one run alone has too little."""
        self._halve(error)
        # A failed call's arrays can be held by a cycle of references.
        gc.collect()
        if error.step in self.bound:
            self._compile(max(self.widths))

    def _halve(self, error: Exhausted) -> None:
        if error.width == self.workers == 1:
            with blamed_on(self.spec, error.step.cells[0]):
                raise MemoryError(f"it ran out alone on a device, with {error}")
        before = error.width * self.workers
        half, self.workers = -(-error.width // 2), -(-self.workers // 2)
        if error.step in self.bound:
            # The stages above hold their outputs while this one runs.
            for depth in range(error.step.depth + 1):
                self.limits[depth] = min(self.limits[depth], half)
        warnings.warn(
            f"{before:,} runs at once on a device ran out of memory, so the sweep goes on with at "
            f"most {half * self.workers:,}",
            stacklevel=1,
        )

    def _compile_to_fit(self) -> None:
        memory, passed = self.machine.memory, max(p.bytes_passed for p in self.programs.values())
        if self.layout.vectorised:
            most = min(PROBE_WIDTH, _power_of_two(memory // passed))
            self._compile(most)
            self._compile(max(most, self._fitting_width()))
        else:
            room = min(LOOP_BYTES, memory // (4 * self.machine.workers))
            self._compile(min(LOOP_WIDTH, _power_of_two(room // passed)))
        while True:
            program = max(self.programs.values(), key=self._needs)
            needed, width = self._needs(program), self.widths[program.first.depth]
            if needed <= memory or width == 1:
                break
            self._compile(max(1, width * memory // needed))
        self._require(program, needed, "about")
        self.workers = max(1, min(self.machine.workers, memory // needed))

    def _needs(self, program: Program) -> int:
        """The bytes that a call takes on each device, apart from the solvers' scratch space."""
        held = (self.widths[x.first.depth] * bytes_of(x.output) for x in (*program.above, program))
        return sum(held) + program.compiled.memory_analysis().temp_size_in_bytes

    def _fitting_width(self) -> int:
        """The width at which every program fits, if its memory grows in proportion."""
        return min(
            self.machine.memory * self.widths[program.first.depth] // self._needs(program)
            for program in self.programs.values()
        )

    def _widths(self, most: int) -> list[int]:
        """Each stage's width. A loop skips its padding, so only vectors follow the work."""
        limits = [min(limit, most) for limit in self.limits]
        if not self.layout.vectorised:
            return limits
        families = [family for family in self.families if family.groups]
        roots = self.spec.seeds * max(len(family.trees) for family in families)
        widths = [_even(-(-roots // (len(self.layout.devices) * jax.process_count())), limits[0])]
        for depth in range(1, len(STAGES)):
            lanes = widths[-1] * max(family.fan(depth) for family in families)
            widths.append(_even(lanes, limits[depth]))
        return widths

    def _compile(self, most: int) -> None:
        """Compile everything, at most this wide. The compiler tries kernels on the device."""
        while True:
            self.widths = self._widths(most)
            try:
                with EDITION(self.traced_code):
                    return self._compile_programs()
            except Exhausted as error:
                self._halve(error)

    def _compile_programs(self) -> None:
        outputs: dict[Program, Any] = {}
        pool, compiling = ThreadPoolExecutor(self.machine.cores), {}
        try:
            for program in self.programs.values():
                lowered = self._lower(program.first, tuple(outputs[x] for x in program.above))
                # The lowered code's own structure: a task's functions may be new at each trace.
                width = self.widths[program.first.depth]
                leaves = [self._batch(leaf, width) for leaf in jax.tree.leaves(program.output)]
                outputs[program] = jax.tree.unflatten(lowered.out_tree, leaves)
                compiling[program] = pool.submit(with_these_settings(lowered.compile))
            for program, future in compiling.items():
                with watching_memory(program.first, self.widths[program.first.depth]):
                    program.compiled = future.result()
        except Exhausted:
            # The other compilations would compete for memory with the next attempt.
            pool.shutdown(cancel_futures=True)
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _lower(self, step: Step, above: tuple[Any, ...]) -> jax.stages.Lowered:
        width, whole = self.widths[step.depth], self.layout.sharding()
        small, large = jax.tree.map(jax.typeof, split(step.settings))
        lanes = Lanes(
            self._batch(np.uint32(0), width),
            jax.tree.map(lambda x: self._batch(x, width, x.weak_type), small),
            (self._batch(np.int32(0), width),) * step.depth,
        )
        shared = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole, weak_type=x.weak_type),
            large,
        )
        stage, structure = LoopedLapack(step.stage), jax.tree.structure(step.settings)
        counts = self._batch(np.int32(0), 1)
        return batched.lower(stage, structure, self.layout, lanes, counts, shared, above)

    def _batch(self, leaf: Any, width: int, weak: bool = False) -> Any:
        """The shape of a leaf in every lane of a call."""
        shape = (len(self.layout.devices) * width, *leaf.shape)
        sharding = self.layout.sharding("lanes")
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding, weak_type=weak)


def with_these_settings(function: Callable[[], Any]) -> Callable[[], Any]:
    """For another thread, which contexts such as `with jax.enable_x64()` do not reach."""
    contexts: list[Any] = [jax.enable_x64, jax.default_prng_impl, jax.threefry_partitionable]
    values = [context.value for context in contexts]

    def call() -> Any:
        with contextlib.ExitStack() as stack:
            for context, value in zip(contexts, values, strict=True):
                stack.enter_context(context(value))
            return function()

    return call


def _even(lanes: int, limit: int) -> int:
    """The width of the fewest equal calls, so that the last is not mostly padding."""
    return -(-lanes // -(-lanes // limit))


def _power_of_two(limit: int) -> int:
    """The largest within the limit. Round widths let a later launch find this one's code."""
    return 1 << max(0, limit.bit_length() - 1)
