"""This process's devices, and how one stage is spread over a batch of seeds on them."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, Int

from regime_jax._core.tracing import take

# Left free for the compiler, for fragmentation and for everything else on the machine.
MEMORY_SHARE = 0.8
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclasses.dataclass(frozen=True)
class Layout:
    """A batch is split over `devices`, each of which vectorises its seeds or loops over them.

    A CPU loops. That is as fast as `vmap`, compiles sooner, can stop at any count, and makes every
    row the same to the last bit however the seeds are cut into chunks.
    """

    devices: tuple[Any, ...]
    vectorised: bool

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("seeds",))

    def sharding(self, *axes: str) -> Sharding:
        if len(self.devices) == 1:
            return jax.sharding.make_single_device_sharding(self.devices[0])
        return NamedSharding(self.mesh, PartitionSpec(*axes))


@dataclasses.dataclass(frozen=True)
class Machine:
    """`memory` is the bytes that a sweep may use on each device."""

    layout: Layout
    cores: int
    memory: int

    @property
    def workers(self) -> int:
        """The threads that keep the devices busy. A CPU device runs one chunk for each of them."""
        return 1 if self.layout.vectorised else max(1, self.cores // len(self.layout.devices))

    def summary(self) -> dict[str, Any]:
        first = self.layout.devices[0]
        count = len(self.layout.devices)
        return {
            "platform": first.platform,
            "kind": first.device_kind,
            "count": count,
            "cores": self.cores,
        }


def this_machine(gigabytes: float | None = None) -> Machine:
    devices = tuple(jax.local_devices())
    accelerated = devices[0].platform != "cpu"
    if accelerated:
        # An allocator that keeps no statistics gives the host's memory as the only guide.
        statistics = [device.memory_stats() for device in devices]
        free = min(
            s["bytes_limit"] - s["bytes_in_use"] if s else _host_memory() for s in statistics
        )
    else:
        free = _host_memory() // len(devices)
    memory = MEMORY_SHARE * free if gigabytes is None else min(free, gigabytes * 1e9)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Machine(Layout(devices, accelerated), cores or 1, int(memory))


def _host_memory() -> int:
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    available = psutil.virtual_memory().available
    return available if limit == "max" else min(available, int(limit))


@functools.partial(jax.jit, static_argnums=(0, 1))
def batched(
    stage: Callable[..., Any],
    layout: Layout,
    seeds: Int[Array, "devices*width"],
    counts: Int[Array, "devices"],
    settings: Any,
    above: tuple[Any, ...],
) -> Any:
    """A stage's outputs for a batch, in which each device has `counts` seeds and then padding."""

    def on_device(seeds: Array, counts: Array, settings: Any, above: tuple[Any, ...]) -> Any:
        one = jax.jit(lambda seed, above: stage(seed, settings, *above))
        if layout.vectorised:
            return jax.vmap(one)(seeds, above)

        def fill(index: Array, outputs: Any) -> Any:
            output = one(*take((seeds, above), index))
            return jax.tree.map(lambda rows, row: rows.at[index].set(row), outputs, output)

        shapes = jax.eval_shape(one, *take((seeds, above), 0))
        blank = jax.tree.map(lambda leaf: jnp.zeros((len(seeds), *leaf.shape), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, counts[0], fill, blank)

    if len(layout.devices) > 1:
        split, whole = PartitionSpec("seeds"), PartitionSpec()
        on_device = jax.shard_map(
            on_device,
            mesh=layout.mesh,
            in_specs=(split, split, whole, split),
            out_specs=split,
            check_vma=False,
        )
    # As `kernel` does, for the parts of a user's task or method that are outside one.
    with jax.default_matmul_precision("highest"):
        return on_device(seeds, counts, settings, above)
