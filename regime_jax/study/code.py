"""The user's code, kept so that a study outlives the process that began it.

What can be imported is kept as "module:attribute". The rest, such as a class in a notebook, a
bound method or an instance, is kept by value with cloudpickle.
"""

import dataclasses
import functools
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import cloudpickle

from regime_jax.io.files import atomic_write
from regime_jax.worlds.making import resolve

PICKLED = "rounds/code.pickle"


@dataclasses.dataclass
class Code:
    """`entries` go into the manifest: a name for each piece, and the folders to import from."""

    entries: dict[str, Any]
    pickled: bytes | None = None

    @staticmethod
    def of(**pieces: Any) -> "Code":
        names = {role: _importable_name(piece) for role, piece in pieces.items()}
        by_value = {role: x for role, x in pieces.items() if x is not None and not names[role]}
        folders = {"folder": os.getcwd(), "script": os.path.abspath(sys.path[0])}
        try:
            # Together, so that a method stays bound to the very environment that is stepped.
            pickled = cloudpickle.dumps(by_value) if by_value else None
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(
                f"the study cannot keep your {' and '.join(by_value)} for later rounds ({error}). "
                "Put a class or a function in a module, and give it as 'module:attribute'"
            ) from None
        return Code(names | folders, pickled)

    @staticmethod
    def stored(folder: Path, entries: dict[str, Any]) -> "Code":
        return Code(
            entries, (folder / PICKLED).read_bytes() if (folder / PICKLED).exists() else None
        )

    def store(self, folder: Path) -> None:
        if self.pickled is not None:
            with atomic_write(folder / PICKLED) as file:
                file.write(self.pickled)

    def __getitem__(self, role: str) -> Any:
        """A piece's name or, if it has none, the piece itself. Its module can then be imported."""
        resolve("sys", self.entries["folder"], self.entries.get("script", self.entries["folder"]))
        return self.entries.get(role) or self._by_value.get(role)

    @functools.cached_property
    def _by_value(self) -> dict[str, Any]:
        try:
            return pickle.loads(self.pickled) if self.pickled else {}
        except (ImportError, AttributeError, TypeError, pickle.UnpicklingError) as error:
            raise ValueError(
                f"cannot load the code in {PICKLED} ({error}). It needs the Python version and "
                "the modules that began the study"
            ) from None


def _importable_name(piece: Any) -> str | None:
    if isinstance(piece, str | None):
        return piece
    module, name = getattr(piece, "__module__", "__main__"), getattr(piece, "__qualname__", "")
    found = functools.reduce(
        lambda x, y: getattr(x, y, None), name.split("."), sys.modules.get(module)
    )
    return f"{module}:{name}" if found is piece and module != "__main__" else None
