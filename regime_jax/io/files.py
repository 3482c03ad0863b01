"""Reading arrays, and writing a file so that a crash leaves the old contents or the new."""

import contextlib
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a hidden file beside `path`, which takes its place once it is whole and on disk."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_version(path: str | os.PathLike[str], found: object, newest: int) -> None:
    """Refuse a format that this release cannot read. It reads every one up to its own."""
    if not isinstance(found, int | np.integer) or found < 1:
        raise ValueError(f"{path} is damaged: it has no format version")
    if found > newest:
        raise ValueError(
            f"{path} has format version {found}, and this release reads up to {newest}. "
            "Upgrade regime-jax to read it"
        )


def read_arrays(path: str | os.PathLike[str], *only: str) -> dict[str, np.ndarray]:
    """An .npz file's arrays, or `only` some. Pickled objects are refused: they can run code."""
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not an .npz file, as numpy.savez writes")
        file.seek(0)
        name, found = "its list of arrays", {}
        try:
            arrays = np.load(file, allow_pickle=False)
            for name in [name for name in arrays if name in only or not only]:
                found[name] = arrays[name]
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            hint = " Save text as numpy.array(names, dtype=str)." if "pickle" in str(error) else ""
            raise ValueError(f"cannot read {name} in {path}: {error}.{hint}") from None
        return found
