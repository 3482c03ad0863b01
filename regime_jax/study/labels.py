"""Importing answers, and reading them back. None of this needs JAX.

All answers live in one file that is replaced in one step, under a lock, so an import happens whole
or not at all.
"""

import dataclasses
import os
from collections import Counter, defaultdict

import numpy as np
from filelock import FileLock
from jaxtyping import Float

from regime_jax.io.tables import folded
from regime_jax.study.history import LABELS, Answer, History
from regime_jax.study.sheet import read_answers
from regime_jax.study.store import Folder, Study, open_study, read_json, write_json

LEDGER = "labels.json"
MOST_ANSWERS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Imported:
    """Counts of rows. `outdated` ones were left aside for the same labeller's later answer."""

    new: int
    changed: int
    repeated: int
    outdated: int
    unnamed: int


@dataclasses.dataclass(frozen=True)
class Status:
    """`answered` and `pending` count pairs. `labels` counts answers other than skips.

    `features` is empty where they are generic.
    """

    features: list[str]
    rounds: int
    pairs: int
    answered: int
    pending: int
    labels: int
    answers: dict[str, int]
    labellers: dict[str, int]


@dataclasses.dataclass(frozen=True)
class Comparisons:
    """A row for each answer that is not a skip, as `fit_reward` takes them: right minus left."""

    ids: list[str]
    labellers: list[str]
    differences: Float[np.ndarray, "n d"]
    labels: Float[np.ndarray, "n"]


def import_answers(folder: Folder, *files: str | os.PathLike[str], labeller: str = "") -> Imported:
    """Add the answers in `files`, all or nothing. `labeller` names the rows that have no name."""
    study = open_study(folder)
    ids = set(study.ids())
    sheets = [read_answers(file, study, ids, labeller) for file in files]
    with FileLock(study.folder / ".labels.lock"):
        history = read_history(study)
        _refuse_second_name(history, sheets)
        before = len(history.entries)
        outcomes = history.merge(sheets)
        if len(history.entries) > MOST_ANSWERS:
            raise ValueError(f"a study holds at most {MOST_ANSWERS:,} answers")
        if len(history.entries) > before:
            fields = {"columns": Answer._fields, "history": history.entries}
            write_json(study.folder / LEDGER, fields)
    unnamed = sum(not entry.labeller for entry in history.entries[before:])
    return Imported(**outcomes, unnamed=unnamed)


def _refuse_second_name(history: History, sheets: list[list[Answer]]) -> None:
    """A mistyped name, or a sheet that is passed on, must not make two people's labels of one's.

    The page's answers need no such care, since their times identify them.
    """
    given: dict[tuple[str, str], list[Answer]] = defaultdict(list)
    for old in history.counted():
        if old.labeller and not old.answered_at:
            given[old.file, folded(old.labeller)].append(old)
    for sheet in filter(None, sheets):
        held = {(answer.id, answer.answer) for answer in sheet}
        present = {(answer.id, folded(answer.labeller)) for answer in sheet}
        added = {pair for pair, name in present if name and name not in history.standing[pair]}
        for (file, name), earlier in given.items():
            if (
                file == sheet[0].file
                and all((old.id, old.answer) in held for old in earlier)
                and any(old.id in added and (old.id, name) not in present for old in earlier)
            ):
                raise ValueError(
                    f"{file} has answers that were imported before for {earlier[0].labeller!r}, "
                    "and would count twice. If they are that person's, put that name beside each "
                    "in the column `labeller`. If another person gave them too, import a copy of "
                    "the file"
                )


def read_history(study: Study) -> History:
    path = study.folder / LEDGER
    return History(Answer(*row) for row in (read_json(path)["history"] if path.exists() else []))


def answers(folder: Folder, *, history: bool = False) -> list[Answer]:
    """The answers that count, or with `history` every one that was imported, oldest first."""
    record = read_history(open_study(folder))
    return record.entries if history else record.counted()


def status(folder: Folder) -> Status:
    study = open_study(folder)
    counted = read_history(study).counted()
    answered = len({answer.id for answer in counted})
    words = Counter(answer.answer for answer in counted)
    spelling = {folded(answer.labeller): answer.labeller for answer in counted}
    people = Counter(spelling[folded(answer.labeller)] for answer in counted)
    return Status(
        features=[] if "summary" in study.source else study.feature_names,
        rounds=len(study.rounds),
        pairs=sum(study.rounds),
        answered=answered,
        pending=sum(study.rounds) - answered,
        labels=len(counted) - words["skip"],
        answers={word: words[word] for word in LABELS},
        labellers=dict(sorted(people.items())),
    )


def comparisons(folder: Folder) -> Comparisons:
    """The labels in the order of their pairs, so the order of imports changes nothing."""
    study = open_study(folder)
    standing = read_history(study).standing
    used = [
        (row, answer)
        for row, pair in enumerate(study.ids())
        for _, answer in sorted(standing[pair].items())
        if answer.answer != "skip"
    ]
    return Comparisons(
        ids=[answer.id for _, answer in used],
        labellers=[answer.labeller for _, answer in used],
        differences=study.differences()[[row for row, _ in used]],
        labels=np.array([LABELS[answer.answer] for _, answer in used]),
    )
