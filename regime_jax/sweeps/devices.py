"""This process's devices, and how one stage is spread over a batch of lanes on them."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, ArrayLike, Int, Shaped

from regime_jax._core.tracing import leading, take

# Left free for the compiler, for fragmentation and for everything else on the machine.
MEMORY_SHARE = 0.8
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclasses.dataclass(frozen=True)
class Layout:
    """A batch is split over `devices`, each of which vectorises its lanes or loops over them.

    A CPU loops. That is as fast as `vmap`, compiles sooner, can stop at any count, and makes every
    row the same to the last bit however the runs are cut into chunks.
    """

    devices: tuple[Any, ...]
    vectorised: bool

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("lanes",))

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


class Lanes(NamedTuple):
    """What differs between the lanes of a call.

    Attributes:
        leaves: of the settings, with None in the place of a shared one.
        slots: for each stage above, which of its outputs on the same device the lane reads.
    """

    seeds: Int[ArrayLike, "devices*width"]
    leaves: Sequence[Shaped[ArrayLike, "devices*width ..."] | None]
    slots: tuple[Int[ArrayLike, "devices*width"], ...]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def batched(
    stage: Callable[..., Any],
    structure: Any,
    layout: Layout,
    lanes: Lanes,
    counts: Int[Array, "devices"],
    shared: list[Array | None],
    above: tuple[Any, ...],
) -> Any:
    """A stage's outputs for a batch, in which each device has `counts` lanes and then padding.

    `structure` is that of the settings, whose leaves come from the lane or from `shared`.
    """

    def on_device(lanes: Lanes, counts: Array, shared: list[Any], above: tuple[Any, ...]) -> Any:
        @jax.jit
        def one(lane: Lanes) -> Any:
            leaves = [y if x is None else x for x, y in zip(lane.leaves, shared, strict=True)]
            return stage(lane.seeds, structure.unflatten(leaves), *map(take, above, lane.slots))

        if layout.vectorised:
            return jax.vmap(one)(lanes)

        def fill(index: Array, outputs: Any) -> Any:
            output = one(take(lanes, index))
            return jax.tree.map(lambda rows, row: rows.at[index].set(row), outputs, output)

        shapes, width = jax.eval_shape(one, take(lanes, 0)), leading(lanes)
        blank = jax.tree.map(lambda leaf: jnp.zeros((width, *leaf.shape), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, counts[0], fill, blank)

    if len(layout.devices) > 1:
        split, whole = PartitionSpec("lanes"), PartitionSpec()
        on_device = jax.shard_map(
            on_device,
            mesh=layout.mesh,
            in_specs=(split, split, whole, split),
            out_specs=split,
            check_vma=False,
        )
    # As `kernel` does, for the parts of a user's task or method that are outside one.
    with jax.default_matmul_precision("highest"):
        return on_device(lanes, counts, shared, above)
