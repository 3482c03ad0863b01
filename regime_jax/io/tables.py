"""CSV files as spreadsheets save them: the one reader, and the one writer."""

import csv
import dataclasses
import io
import itertools
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

MOST_BYTES = 200 * 2**20
# The header is looked for among this many rows, below any title and export details.
OPENING_ROWS = 50
SEPARATORS = ",;\t"

NUMBER = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}([{group} '’]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?",
        re.ASCII | re.IGNORECASE,
    )
    for mark, group in (".,", ",.")
}
AMOUNT = re.compile(r"-?[$€£¥]?\s?-?\d[\d.,]*\s?[^\d\s]{0,4}")
FORMULA = re.compile(r"'*\s*[=+\-@]")

Row = tuple[int, list[str]]


def folded(text: str) -> str:
    """`text` without the differences that a reader would not notice: case, spacing, encoding."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def heading(name: str) -> str:
    return folded(name.replace("_", " "))


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number."""
    cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    return {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", "."))
        for mark, pattern in NUMBER.items()
        if pattern.fullmatch(cell)
    }


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows below a header that are not empty. `lines` are their places in the file."""

    path: Path
    separator: str
    header: list[str]
    rows: list[list[str]]
    lines: list[int]

    def find(self, *names: str) -> str | None:
        """The first of `names` that heads a column, as the file spells it."""
        spelling = {heading(name): name for name in self.header}
        return next((spelling[key] for key in map(heading, names) if key in spelling), None)

    def text(self, name: str) -> list[str]:
        places = [i for i, head in enumerate(self.header) if heading(head) == heading(name)]
        if len(places) != 1:
            raise ValueError(f"{self.path} has {len(places)} columns named {name!r}; it needs one")
        return [row[places[0]] for row in self.rows]

    def numeric_columns(self, *, besides: Iterable[str | None]) -> list[str]:
        """The named columns with any amount in them: a stray word or a unit must not hide one."""
        taken = {heading(name) for name in besides if name}
        return [
            name
            for name in self.header
            if name and heading(name) not in taken
            if not self.rows or any(readings(x) or AMOUNT.fullmatch(x) for x in self.text(name))
        ]

    def numbers(self, names: Sequence[str]) -> Float[np.ndarray, "rows columns"]:
        """Finite numbers. The other cells decide whether 1,234 is a thousand or about one."""
        if self.rows and folded(next(filter(None, self.rows[-1]))) in ("total", "totals", "sum"):
            raise self.error(-1, "this is a row of totals, not of data. Delete it")
        columns = [self.text(name) for name in names]
        options = {cell: readings(cell) for cell in set().union(*columns)}
        marks = {mark for found in options.values() if len(found) == 1 for mark in found}
        customary = "," if self.separator == ";" else "."

        def value(cell: str) -> float:
            found = options[cell]
            if len(set(found.values())) == 1:
                return next(iter(found.values()))
            if found and len(marks) == 1:
                return found[next(iter(marks))]
            return found[customary] if found and not marks and customary in cell else math.nan

        values = {cell: value(cell) for cell in options}
        array = np.array([[values[cell] for cell in column] for column in columns])
        array = array.reshape(len(names), len(self.rows)).T
        for row, column in np.argwhere(~np.isfinite(array))[:1]:
            cell = columns[column][row]
            problem = f"is {cell!r}, which is not a finite number" if cell else "is empty"
            if len(set(options[cell].values())) == 2:
                both = " or ".join(f"{number:g}" for number in options[cell].values())
                problem = f"is {cell!r}, which could be {both}. Write it with no thousands mark"
                problem += ", or with one more decimal"
            raise self.error(row, f"{names[column]!r} {problem}")
        return array

    def select(self, keep: Iterable[bool]) -> "Table":
        keep = list(keep)
        rows, lines = itertools.compress(self.rows, keep), itertools.compress(self.lines, keep)
        return dataclasses.replace(self, rows=list(rows), lines=list(lines))

    def error(self, row: int, problem: str) -> ValueError:
        return ValueError(f"{self.path}, row {self.lines[row]}: {problem}")


def read_table(path: str | os.PathLike[str], required: Sequence[str] = ()) -> Table:
    """Read the table whose header has the `required` names, or else is the first full row."""
    path = Path(path)
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is above the limit of {MOST_BYTES // 2**20} MB for a CSV file")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'") from None
    separator, header_line = _find_header(path, text, required)
    (_, header), *body = (row for row in _rows(path, text, separator) if row[0] >= header_line)
    for line, cells in body:
        if any(cells[len(header) :]):
            raise ValueError(
                f"{path}, row {line}: {len(cells)} cells under {len(header)} column names. "
                f"Name every column, and put quotes around cells that contain {separator!r}"
            )
    # Files that were joined end to end repeat their header.
    body = [(line, cells) for line, cells in body if cells != header]
    rows = [cells + [""] * (len(header) - len(cells)) for _, cells in body]
    return Table(path, separator, header, rows, [line for line, _ in body])


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    """The rows with something in them, numbered as a spreadsheet shows them."""
    # An unclosed quote would swallow every row below it without a word; the last row shows it.
    source = io.StringIO(text + "\n\0")
    line, cells = 0, ["\0"]
    try:
        reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
        for line, cells in enumerate(reader, 1):
            stripped = [_unguarded(cell.strip()) for cell in cells]
            if any(stripped) and cells != ["\0"]:
                yield line, stripped
    except csv.Error as error:
        raise ValueError(f"{path}, row {line + 1}: {error}. Is a quote not closed?") from None
    if cells != ["\0"]:
        raise ValueError(f"{path}, row {line}: a quote is opened and never closed")


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, int]:
    openings, errors = {}, []
    for separator in SEPARATORS:
        try:
            openings[separator] = list(itertools.islice(_rows(path, text, separator), OPENING_ROWS))
        except ValueError as error:
            errors.append(error)
    wanted = set(map(heading, required))
    candidates = [
        (len(wanted & set(map(heading, cells))), len(cells), -line, separator, cells)
        for separator, rows in openings.items()
        for line, cells in (rows if wanted else _first_full_row(rows))
    ]
    if candidates:
        # Of the rows that have every name, the first is the header.
        found, _, line, separator, cells = max(
            candidates, key=lambda row: (row[0], row[2], row[1]) if wanted else row[:3]
        )
        if found == len(wanted):
            return separator, -line
    if errors:
        raise errors[0]
    if not candidates:
        raise ValueError(f"{path} has no row of column names")
    missing = [name for name in required if heading(name) not in map(heading, cells)]
    raise ValueError(
        f"{path} has no column named {' or '.join(map(repr, missing))}. "
        f"Row {-line} has: {', '.join(map(repr, cells[:30]))}"
    )


def _first_full_row(rows: list[Row]) -> list[Row]:
    """The first row that names the columns in which most rows have a number, if there is one."""
    numeric = Counter(i for _, cells in rows for i, cell in enumerate(cells) if readings(cell))
    # The first of several columns may be an index with no name, as pandas and R write it.
    columns = [i for i, count in numeric.items() if 2 * count >= max(numeric.values())]
    columns = [i for i in columns if i] or columns
    for line, cells in rows if columns else []:
        if all(i < len(cells) and cells[i] for i in columns):
            return [] if all(readings(cells[i]) for i in columns) else [(line, cells)]
    return []


def csv_text(rows: Iterable[Sequence[str | float]], separator: str = ",") -> str:
    """Rows as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    output = io.StringIO()
    csv.writer(output, delimiter=separator, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row]
        for row in rows
    )
    return output.getvalue()


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
