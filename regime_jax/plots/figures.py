"""What every figure shares: its panels, its colours and how it is written."""

import os
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from regime_jax.io.files import atomic_write

# Okabe and Ito's colours, which survive colour blindness, and markers that survive grey print.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
GUIDE = "0.45"

PANEL_INCHES = (4.4, 3.5)
# With no creation date, the same figure gives the same bytes.
METADATA: dict[str, dict[str, None]] = {"png": {}, "pdf": {"CreationDate": None}}


def panels(count: int, columns: int) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    size = (PANEL_INCHES[0] * columns, PANEL_INCHES[1] * rows)
    figure = Figure(figsize=size, layout="constrained")
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def text(name: object) -> str:
    """A user's name as it is spelt: matplotlib would read what lies between two $ as a formula."""
    return str(name).replace("$", r"\$")


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write a PNG or a PDF, as the name ends. A crash leaves the old file or the new."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in METADATA:
        raise ValueError(f"cannot save a figure as {path}: the name must end in .png or .pdf")
    with atomic_write(path) as file:
        figure.savefig(file, format=kind, dpi=200, metadata=METADATA[kind])
