"""Which steps can be lanes of one call, and which trees can share a chunk.

A lane is one step for one seed. Each lane has its own copy of the small leaves of its settings.
"""

import collections
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Int, Shaped

from regime_jax.sweeps.fingerprint import fingerprints
from regime_jax.sweeps.steps import STAGES, Step, grouped

# A leaf of more numbers, such as a table or a network's weights, is held once for a whole call.
LANE_NUMBERS = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Steps of one program that differ only in small leaves.

    `tables` stacks each small leaf over the steps, and `shared` has the others, on the devices.
    """

    steps: list[Step]
    tables: list[Shaped[np.ndarray, "steps ..."] | None]
    shared: list[jax.Array | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """Trees that are made of the same groups. A tree that runs in Python is alone, and has none.

    Attributes:
        cells: each tree's, with −1 after the last.
        group: where in `groups` a cell's step of each stage is.
        row: where in that group it is.
    """

    trees: list[Step]
    groups: list[Group]
    cells: Int[np.ndarray, "trees cells"]
    group: Int[np.ndarray, "trees cells stages"]
    row: Int[np.ndarray, "trees cells stages"]

    def fan(self, depth: int) -> int:
        """The most steps of one group that follow one step of the stage before."""
        places = {step: group for group in self.groups for step in group.steps}
        return max(
            max(collections.Counter(places[later] for later in step.below).values())
            for step in places
            if step.depth == depth - 1
        )


def split(settings: Any) -> tuple[list[Any], list[Any]]:
    """The small leaves and the others. Each list has None in the places of the other's."""

    def is_small(leaf: Any) -> bool:
        kind = jax.typeof(leaf)
        return kind.size <= LANE_NUMBERS and isinstance(kind.dtype, np.dtype)

    pairs = [(x, None) if is_small(x) else (None, x) for x in jax.tree.leaves(settings)]
    return [small for small, _ in pairs], [large for _, large in pairs]


def alone(tree: Step) -> Family:
    """The family of a tree that runs in Python."""
    return _family([tree], [])


def gather(trees: list[Step], programs: Mapping[Step, Hashable], whole: Sharding) -> list[Family]:
    """Sort traced trees into families. `whole` puts an array on every device."""
    steps = [step for tree in trees for step in tree.walk()]
    leaves = {step: split(step.settings) for step in steps}
    kinds = {step: (programs[step], fingerprints({"": leaves[step][1]})[""]) for step in steps}
    # One copy on the devices, however many families read it.
    large = {kinds[step]: leaves[step][1] for step in steps}
    shared = {kind: jax.device_put(arrays, whole) for kind, arrays in large.items()}

    def group(alike: list[Step]) -> Group:
        columns = zip(*(leaves[step][0] for step in alike), strict=True)
        tables = [None if x[0] is None else np.array(x, jax.typeof(x[0]).dtype) for x in columns]
        return Group(alike, tables, shared[kinds[alike[0]]])

    families = []
    for related in grouped(trees, lambda tree: frozenset(map(kinds.get, tree.walk()))):
        members = (step for tree in related for step in tree.walk())
        families.append(_family(related, list(map(group, grouped(members, kinds.get)))))
    return families


def _family(trees: list[Step], groups: list[Group]) -> Family:
    cells = np.full((len(trees), max(len(tree.cells) for tree in trees)), -1)
    places: dict[int, tuple[int, int]] = {}
    for number, tree in enumerate(trees):
        cells[number, : len(tree.cells)] = tree.cells
        places |= {cell: (number, at) for at, cell in enumerate(tree.cells)}
    paths = np.zeros((*cells.shape, len(STAGES), 2), int)
    for number, group in enumerate(groups):
        for row, step in enumerate(group.steps):
            for cell in step.cells:
                paths[(*places[cell], step.depth)] = number, row
    return Family(trees, groups, cells, paths[..., 0], paths[..., 1])
