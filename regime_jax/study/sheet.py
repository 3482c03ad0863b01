"""queries.csv, which people type into, and the answer files that come back."""

import hashlib
import os
from datetime import UTC, datetime
from pathlib import Path

from regime_jax.io.tables import Table, csv_text, folded, heading, read_table
from regime_jax.study.history import LABELS, Answer
from regime_jax.study.store import Study

SHEET = "queries.csv"
COLUMNS = ["id", "round", "left", "right", "answer", "labeller"]
REQUIRED = ("id", "answer")
NAME_COLUMNS = ("labeller", "labeler", "annotator", "rater")


def extended_sheet(study: Study) -> str:
    """The sheet's text, with a row added for each pair that it lacks and nothing else touched."""
    path = study.folder / SHEET
    text, header, separator, present = csv_text([COLUMNS]), COLUMNS, ",", set()
    if path.exists():
        table = read_table(path, REQUIRED)
        text, header, separator = path.read_bytes().decode(), table.header, table.separator
        present = set(map(folded, table.text("id")))
    rows = [
        {"id": pair["id"], "round": pair["round"], "left": left, "right": right}
        for shown in study.shown()
        for pair in shown["pairs"]
        for left, right in [[side["account"] for side in pair["sides"]]]
        if pair["id"] not in present
    ]
    added = csv_text([[row.get(heading(name), "") for name in header] for row in rows], separator)
    return text + ("" if text.endswith(("\n", "\r")) else "\n") + added


def read_answers(
    path: str | os.PathLike[str], study: Study, ids: set[str], labeller: str = ""
) -> list[Answer]:
    """A file's filled rows, oldest first. `labeller` names those that do not name their own."""
    table = read_table(path, REQUIRED)
    table = table.select(map(bool, table.text("answer")))
    pairs = list(map(folded, table.text("id")))
    words = list(map(folded, table.text("answer")))
    names = [" ".join(name.split()) for name in _optional(table, *NAME_COLUMNS)]
    named = {folded(name): name for name in names if name}
    # A name that is typed once stands for the whole file.
    default = " ".join(labeller.split()) or (named.popitem()[1] if len(named) == 1 else "")
    stamps = list(map(_stamp, _optional(table, "answered_at")))

    file = Path(path).resolve()
    # The study's own sheet stays the same file when the folder is moved.
    place = file.name if file.parent == study.folder.resolve() else str(file)
    content = repr(sorted(set(zip(pairs, words, strict=True))))
    digest = hashlib.sha256(content.encode()).hexdigest()[:16]
    now = datetime.now(UTC).isoformat(timespec="seconds")

    answers: list[Answer] = []
    first_rows: dict[tuple[str, str, str], int] = {}
    for row, (pair, word, name, stamp) in enumerate(zip(pairs, words, names, stamps, strict=True)):
        if pair not in ids:
            problem = f"{pair!r} is not a pair of {study.folder}. Is the file from another study?"
            raise table.error(row, problem if pair else "there is an answer but no id")
        if word not in LABELS:
            raise table.error(row, f"the answer {word!r} is not left, right, tie or skip")
        first = first_rows.setdefault((pair, folded(name or default), stamp), row)
        if words[first] != word:
            raise table.error(
                row,
                f"{pair} is {word!r} here and {words[first]!r} in row {table.lines[first]}. "
                "Keep one, or give each its own name in a column `labeller`",
            )
        if first == row:
            answers.append(Answer(pair, name or default, word, stamp, now, place, digest))
    return sorted(answers, key=lambda answer: answer.answered_at)


def _stamp(cell: str) -> str:
    """UTC, as text that sorts. A time that a spreadsheet has robbed of its zone is not used."""
    try:
        time = datetime.fromisoformat(cell.upper())
    except ValueError:
        return ""
    return time.astimezone(UTC).isoformat(timespec="milliseconds") if time.tzinfo else ""


def _optional(table: Table, *names: str) -> list[str]:
    column = table.find(*names)
    return table.text(column) if column else [""] * len(table.rows)
