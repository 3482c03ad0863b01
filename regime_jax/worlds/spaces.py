"""A Gymnasium environment's observations and actions as numbers, and back.

`Spaces` holds no Gymnasium object, so a policy that carries one can be saved and called anywhere.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from regime_jax._core.tracing import record, static

MAX_STATES = 20_000
MAX_ACTIONS = 1_000
# Where observations cannot be numbered: their most entries on landmarks, the most listed actions,
# and the most entries of an observation or an action under policy search.
MAX_OBSERVED, MAX_STEERED, MAX_SEARCHED = 64, 64, 512
# The values that each entry of a continuous action takes, by the number of entries.
LEVELS = {1: 5, 2: 3, 3: 3}

# ("dict", names, layouts), ("tuple", (), layouts), or ("array" or "number", shape, dtype).
Layout = tuple[str, tuple[Any, ...], Any]


@record
class Spaces:
    """How observations and actions are laid out, and the actions that policies choose among.

    Attributes:
        choices: the entries of each action. There are none if too many entries are continuous.
        ordered: actions are quantities, so that near ones are alike.
        lowest: if observations are few enough to be numbered, each entry's least value.
        sizes: and how many values each entry has.
        masked: the environment gives `info["action_mask"]`.
        bounds: the lowest and the highest entries of an action, if they are all continuous.
    """

    observations: Layout = static()
    actions: Layout = static()
    choices: tuple[tuple[float, ...], ...] = static()
    ordered: bool = static()
    lowest: tuple[int, ...] | None = static()
    sizes: tuple[int, ...] | None = static()
    masked: bool = static(default=False)
    bounds: tuple[tuple[float, ...], ...] | None = static(default=None)

    @staticmethod
    def of(observations: Any, actions: Any) -> "Spaces":
        """Describe two Gymnasium spaces, or say why they cannot be used."""
        seen, taken = _bounds(observations, "observations"), _bounds(actions, "actions")
        layouts, names = (
            (_layout(observations), _layout(actions)),
            (named(observations), named(actions)),
        )
        return Spaces._within(layouts, seen, taken, names)

    @staticmethod
    def of_arrays(observations: np.ndarray, actions: np.ndarray) -> "Spaces":
        """The smallest spaces that hold the rows of two arrays."""

        def layout(rows: np.ndarray) -> Layout:
            number = rows.ndim == 1 and rows.dtype.kind != "f"
            return "number" if number else "array", rows.shape[1:], rows.dtype.name

        def bounds(rows: np.ndarray) -> Float[np.ndarray, "3 n"]:
            flat, whole = rows.reshape(len(rows), -1), rows.dtype.kind != "f"
            # States and actions are numbered from 0, whichever were logged.
            lowest = np.minimum(flat.min(0), 0) if whole else flat.min(0)
            return np.array(np.broadcast_arrays(lowest, flat.max(0), whole), float)

        layouts = layout(observations), layout(actions)
        return Spaces._within(layouts, bounds(observations), bounds(actions), ("as logged",) * 2)

    @staticmethod
    def _within(
        layouts: tuple[Layout, Layout], seen: np.ndarray, taken: np.ndarray, names: tuple[str, ...]
    ) -> "Spaces":
        (lowest, highest, whole), numbering = seen, (None, None)
        if whole.all() and np.log(highest - lowest + 1).sum() <= math.log(MAX_STATES + 0.5):
            numbering = tuple(tuple(map(int, x)) for x in (lowest, highest - lowest + 1))  # type: ignore[assignment]
        elif layouts[0][0] == "number":
            raise ValueError(
                f"the observations, {names[0]}, are above the limit of {MAX_STATES:,} states. "
                "Wrap the environment to give the quantities that its state is made of"
            )
        bounds = None if taken[2].any() else tuple(map(tuple, taken[:2].tolist()))
        return Spaces(*layouts, *_choices(taken, names[1]), *numbering, bounds=bounds)

    @property
    def observation_size(self) -> int:
        return _size(self.observations)

    def state(self, observation: Any) -> Any:
        """An observation's number, or its entries as one vector."""
        try:
            entries = numbers(self.observations, observation)
        except (TypeError, ValueError, LookupError) as error:
            raise ValueError(
                f"the observation {observation!r} does not have its space's form: {error}"
            ) from None
        if self.sizes is None or self.lowest is None:
            return entries
        state = 0
        for entry, lowest, size in zip(entries.tolist(), self.lowest, self.sizes, strict=True):
            if not 0 <= entry - lowest < size or entry % 1:
                raise ValueError(f"the observation {observation!r} is outside its space")
            state = state * size + int(entry) - lowest
        return state

    def contains(self, entries: Float[np.ndarray, "*batch n"]) -> bool:
        """Whether these are the entries of numbered observations."""
        places = entries - self.lowest
        return bool(np.all((places >= 0) & (places < self.sizes) & (places % 1 == 0)))

    def states(self, entries: Float[np.ndarray, "*batch n"]) -> np.ndarray:
        """`state` for many observations' entries."""
        if self.sizes is None:
            return entries
        places = np.moveaxis(entries - self.lowest, -1, 0).astype(int)
        return np.ravel_multi_index(tuple(places), self.sizes)  # type: ignore[return-value]

    def entries(self, states: Any) -> Float[np.ndarray, "*batch n"]:
        """The entries of the observations that `state` gave."""
        if self.sizes is None or self.lowest is None:
            return np.asarray(states)
        return np.stack(np.unravel_index(np.asarray(states), self.sizes), -1) + self.lowest

    def action(self, choice: Any) -> Any:
        """A numbered action, or one with these entries, as the environment's `step` takes it."""
        return rebuilt(self.actions, self.action_entries(choice))

    def action_entries(self, actions: Any) -> Any:
        """The entries of some actions, which are numbered unless they are floats already."""
        if isinstance(actions, int):
            return self.choices[actions]
        if self.bounds is None or np.asarray(actions).dtype.kind != "f":
            return np.array(self.choices)[actions]
        # Rounding to float32 may have moved an entry beyond its bound.
        return np.minimum(np.maximum(actions, self._limits[0]), self._limits[1])

    @functools.cached_property
    def _limits(self) -> Float[np.ndarray, "2 m"]:
        return np.array(self.bounds)

    def action_codes(self) -> Float[np.ndarray, "A m"]:
        """Each action as numbers from −1 to 1 if it is a quantity, and otherwise one-hot."""
        if not self.ordered:
            return np.eye(len(self.choices))
        if not self.choices:
            return self._limits[:0]
        centred = np.array(self.choices) - np.mean(self.choices, 0)
        return centred / np.maximum(np.abs(centred).max(0), 1e-30)

    # What a policy asks of a world, in a kernel that a Python environment cannot enter.

    def observe(self, state: Array) -> Array:
        return state

    def basis_at(self, state: Array, step: Array) -> Float[Array, "A 0"]:
        return jnp.zeros((len(self.choices), 0))

    def allowed_at(self, state: Array) -> None:
        return None


class Described:
    """The sizes of a world that runs in Python, which follow from its `spaces`."""

    linear: ClassVar[bool] = False
    exact: ClassVar[None] = None
    basis_size: ClassVar[int] = 0

    spaces: Spaces

    @property
    def feature_names(self) -> Sequence[str]:
        raise NotImplementedError

    @property
    def continuous(self) -> bool:
        return self.spaces.sizes is None

    @property
    def states(self) -> int:
        """The numbered observations, and one state in which ended episodes rest."""
        return math.prod(self.spaces.sizes or ()) + 1

    @property
    def actions(self) -> int:
        return len(self.spaces.choices)

    @property
    def observation_size(self) -> int:
        return self.spaces.observation_size

    @property
    def dimension(self) -> int:
        return len(self.feature_names)


def numbers(layout: Layout, value: Any) -> Float[np.ndarray, "n"]:
    """A value's entries as a new vector. Unlike Gymnasium's `flatten`, it makes nothing one-hot."""
    kind, names, parts = layout
    if is_nested(layout):
        values = [value[name] for name in names] if kind == "dict" else value
        return np.concatenate([numbers(*pair) for pair in zip(parts, values, strict=True)])
    return np.array(value, float).reshape(math.prod(names))


def rebuilt(layout: Layout, entries: Any) -> Any:
    """The value whose entries these are."""
    kind, names, parts = layout
    if kind == "number":
        return int(entries[0])
    if kind == "array":
        return np.array(entries, parts).reshape(names)
    ends = np.cumsum([0, *map(_size, parts)])
    values = [rebuilt(part, entries[ends[i] : ends[i + 1]]) for i, part in enumerate(parts)]
    return dict(zip(names, values, strict=True)) if kind == "dict" else tuple(values)


def entry_names(layout: Layout, name: str = "observation") -> Iterator[str]:
    """Each entry's name, as it would be indexed."""
    kind, names, parts = layout
    if is_nested(layout):
        for place, part in zip(names or itertools.count(), parts, strict=False):
            yield from entry_names(part, f"{name}[{place}]" if kind == "tuple" else str(place))
    elif math.prod(names) == 1:
        yield name
    else:
        yield from (f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(*names))


def is_nested(layout: Layout) -> bool:
    return layout[0] in ("dict", "tuple")


def _size(layout: Layout) -> int:
    return sum(map(_size, layout[2])) if is_nested(layout) else math.prod(layout[1])


def _layout(space: Any) -> Layout:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return "dict", tuple(space), tuple(map(_layout, space.values()))
    if isinstance(space, spaces.Tuple):
        return "tuple", (), tuple(map(_layout, space))
    kind = "number" if isinstance(space, spaces.Discrete) else "array"
    return kind, tuple(map(int, space.shape)), space.dtype.name


def _bounds(space: Any, role: str) -> Float[np.ndarray, "3 n"]:
    """For each of a value's entries: the lowest, the highest, and whether it is whole."""
    from gymnasium import spaces

    match space:
        case spaces.Dict() | spaces.Tuple():
            parts = space.values() if isinstance(space, spaces.Dict) else space
            return np.hstack([_bounds(part, role) for part in parts])
        case spaces.Discrete():
            bounds = space.start, space.start + space.n - 1, True
        case spaces.MultiDiscrete():
            bounds = space.start, space.start + space.nvec - 1, True
        case spaces.MultiBinary():
            bounds = np.zeros(space.shape), 1, True
        case spaces.Box():
            bounds = space.low, space.high, space.dtype.kind != "f"
        case _:
            raise ValueError(
                f"the {role} include {named(space)}, but must be Box, Discrete, MultiDiscrete or "
                "MultiBinary, alone or in a Dict or Tuple. Wrap the environment to give those"
            )
    return np.array(np.broadcast_arrays(*bounds), float).reshape(3, -1)


def _choices(bounds: Float[np.ndarray, "3 m"], name: str) -> tuple[tuple[Any, ...], bool]:
    """Every action of a finite space, or a grid over a small continuous one, and which it is."""
    lowest, highest, whole = bounds
    real = int(np.sum(whole == 0))
    advice = "Wrap the environment to give a short Discrete list of actions, or one Box"
    if not np.isfinite([lowest, highest]).all():
        raise ValueError(f"the actions, {name}, have no bounds. Give the Box finite ones")
    if real > max(LEVELS) and not whole.any():
        return (), True
    if real > max(LEVELS):
        raise ValueError(
            f"the actions, {name}, have whole entries beside {real} continuous ones, above the "
            f"limit of {max(LEVELS)}. {advice}"
        )
    counts = np.where(whole > 0, highest - lowest + 1, LEVELS.get(real, 0))
    if np.log(counts).sum() > math.log(MAX_ACTIONS + 0.5):
        raise ValueError(f"the actions, {name}, number over {MAX_ACTIONS:,}. {advice}")
    values = map(np.linspace, lowest, highest, counts.astype(int))
    return tuple(itertools.product(*(np.unique(each).tolist() for each in values))), real > 0


def named(space: Any) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= 120 else f"{type(space).__name__} of shape {space.shape}"
