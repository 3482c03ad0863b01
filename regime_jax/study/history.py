"""Every answer ever imported, and the rules that decide which of them count. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from regime_jax.io.tables import folded

# The second trajectory of a pair is the right one.
LABELS = {"left": 0.0, "right": 1.0, "tie": 0.5, "skip": math.nan}


class Answer(NamedTuple):
    """`labeller` is empty if none was named, and `answered_at` unless the page recorded it.

    `digest` stands for the file's answers. `formerly` is another name under which this label was
    counted until now. A `late` answer arrived after a newer one, and never counts.
    """

    id: str
    labeller: str
    answer: str
    answered_at: str
    imported_at: str
    file: str
    digest: str
    formerly: str | None = None
    late: bool = False


class History:
    """`entries` only grows. `standing[id][folded name]` is the answer that counts."""

    def __init__(self, entries: Iterable[Answer]) -> None:
        self.entries: list[Answer] = []
        self.standing: dict[str, dict[str, Answer]] = defaultdict(dict)
        self._by_pair: dict[str, list[Answer]] = defaultdict(list)
        for entry in entries:
            self._append(entry)

    def counted(self) -> list[Answer]:
        return [answer for pair in self.standing.values() for answer in pair.values()]

    def merge(self, files: Iterable[list[Answer]]) -> dict[str, int]:
        """Add the files' answers, and count what became of them."""
        outcomes = dict.fromkeys(("new", "changed", "repeated", "outdated"), 0)
        unnamed: dict[str, Answer] = {}
        for answers in files:
            present = {(answer.id, folded(answer.labeller)) for answer in answers}
            for answer in answers:
                outcome = self._add(self._attributed(answer, present))
                outcomes[outcome] += 1
                if not answer.labeller and outcome in ("new", "changed"):
                    _refuse_conflict(unnamed.setdefault(answer.id, answer), answer)
        return outcomes

    def _attributed(self, answer: Answer, present: set[tuple[str, str]]) -> Answer:
        """Recognise a label that already counts under another name, or under none."""
        for name, old in self.standing[answer.id].items():
            if (answer.id, name) in present:
                continue
            same_file = old.file == answer.file or old.digest == answer.digest
            if same_file and not answer.labeller:
                return answer._replace(labeller=old.labeller)
            # One key press has one time, to the millisecond, whatever name it is saved under.
            same_press = answer.answered_at and _same_press(old, answer)
            if same_press or (same_file and not name):
                return answer._replace(formerly=old.labeller)
        return answer

    def _add(self, answer: Answer) -> str:
        name, standing = folded(answer.labeller), self.standing[answer.id]
        current = standing.get(name)
        replaced = current if answer.formerly is None else standing[folded(answer.formerly)]
        unchanged = replaced is not None and replaced.answer == answer.answer
        if self._is_resent(answer) or (
            current and answer.formerly is None and _same_press(current, answer)
        ):
            return "repeated" if unchanged or not replaced else "outdated"
        late = current is not None and "" < answer.answered_at < current.answered_at
        self._append(answer._replace(late=late))
        if unchanged:
            return "repeated"
        return "outdated" if late else "changed" if replaced else "new"

    def _is_resent(self, answer: Answer) -> bool:
        """An old file must not undo a correction, though an edit back to an old answer must."""
        name = folded(answer.labeller)
        own = [old for old in self._by_pair[answer.id] if folded(old.labeller) == name]
        earlier = [old for old in own if old.file == answer.file] or [
            old for old in own if old.digest == answer.digest
        ]
        # Each of the page's files repeats every earlier key press.
        if answer.answered_at and answer.formerly is None:
            return any(_same_press(old, answer) for old in own)
        return bool(earlier) and _same_press(earlier[-1], answer)

    def _append(self, entry: Answer) -> None:
        self.entries.append(entry)
        self._by_pair[entry.id].append(entry)
        if entry.formerly is not None:
            del self.standing[entry.id][folded(entry.formerly)]
        if not entry.late:
            self.standing[entry.id][folded(entry.labeller)] = entry


def _same_press(first: Answer, second: Answer) -> bool:
    return (first.answer, first.answered_at) == (second.answer, second.answered_at)


def _refuse_conflict(first: Answer, second: Answer) -> None:
    if first.file != second.file and first.answer != second.answer:
        raise ValueError(
            f"{first.id} is {first.answer!r} in {first.file} and {second.answer!r} in "
            f"{second.file}, and neither names a labeller. For two people, import each file with "
            "--labeller NAME. For a correction, import the older file first, on its own"
        )
