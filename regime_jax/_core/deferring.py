"""Records whose dearer fields are computed when one of them is first read."""

import collections
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from regime_jax._core.tracing import conventions

T = TypeVar("T")

# A waiting record holds its call's data. Beyond this many, the oldest that is in use is completed.
MAX_WAITING = 4

_makers: "weakref.WeakKeyDictionary[Any, Callable[[], Any]]" = weakref.WeakKeyDictionary()
_recent: "collections.deque[weakref.ref[Any]]" = collections.deque()


def deferrable(cls: type[T]) -> type[T]:
    """Let a record be made by `deferred`."""
    kind: Any = cls
    names = {field.name for field in dataclasses.fields(kind)}

    def read(self: Any, name: str) -> Any:
        if name == "__dict__" or name in names:
            return _field(self, name)
        return object.__getattribute__(self, name)

    # Copying and pickling go through this.
    kind.__getattribute__, kind.__getstate__ = read, lambda self: vars(self)
    return cls


def deferred(cls: type[T], make: Callable[[], T], **known: Any) -> T:
    """Make a record with the `known` fields, which takes the others from `make()` on demand."""
    record, double = object.__new__(cls), jax.enable_x64.value

    def make_as_now() -> T:
        # The first read may come in another precision, or while a function is being traced.
        with conventions(), jax.enable_x64(double), jax.core.eval_context():
            return make()

    vars(record).update(known)
    _makers[record] = make_as_now
    _recent.append(weakref.ref(record))
    if len(_recent) > MAX_WAITING and (oldest := _recent.popleft()()) is not None:
        vars(oldest)
    return record


def _field(record: Any, name: str) -> Any:
    fields = object.__getattribute__(record, "__dict__")
    if name not in fields and (make := _makers.get(record)) is not None:
        fields.update(vars(make()) | fields)
        _makers.pop(record, None)
    return object.__getattribute__(record, name)
