"""Joins what the audits of a job's tasks remark, so that a thousand say no more than two."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from fp4audit.attribution.side_effects import attempted
from fp4audit.attribution.unrecognised import weigh_again
from fp4audit.audit.model import EARLY_END, LOST_PEER, UNKNOWN_KERNELS, Audit, Gap, Note
from fp4audit.audit.store import SUFFIX
from fp4audit.capture.run_folder import LOG_SUFFIX
from fp4audit.wording import count

REMARK_TABLES = ("gaps", "notes")
_Remark = TypeVar("_Remark", Gap, Note)


class Remarks:
    def __init__(self) -> None:
        self._gaps: list[tuple[str, Gap]] = []  # each with the name of its file
        self._notes: list[tuple[str, Note]] = []
        self._parts = 0

    def add(self, name: str, part: Audit) -> None:
        self._parts += 1
        self._gaps += [(name, gap) for gap in part.gaps]
        self._notes += [(name, note) for note in part.notes]

    def put_into(self, job: Audit) -> None:
        attempts = {k: change for _, note in self._notes for k, change in note.attempts.items()}
        notes = [(name, note) for name, note in self._notes if not note.attempts]
        job.gaps = _folded(self._with_one_cause())
        job.notes = [*_folded(notes), *attempted(attempts)]
        remarks: list[Gap | Note] = [*job.gaps, *job.notes]
        if self._parts > 1 and any(each.topic == UNKNOWN_KERNELS for each in remarks):
            weigh_again(job)

    def _with_one_cause(self) -> list[tuple[str, Gap]]:
        """The gaps, with only the first early end that did not just follow from another."""
        ends = [each for each in self._gaps if each[1].topic in (EARLY_END, LOST_PEER)]
        if self._parts == 1 or not ends:
            return self._gaps
        name, first = min(ends, key=lambda e: (e[1].topic == LOST_PEER, e[1].time or math.inf))
        log = Path(name.removesuffix(SUFFIX) + LOG_SUFFIX)
        where = f"The first to fail wrote {log.name}." if log.is_file() else None
        cause = replace(first, fix=" ".join(filter(None, (first.fix, where))) or None)
        own = [(name, cause if gap is first else gap) for each, gap in self._gaps if each == name]
        others = (each for each in self._gaps if each[0] != name)
        return own + [each for each in others if each[1].topic not in (EARLY_END, LOST_PEER)]


def _folded(remarks: list[tuple[str, _Remark]]) -> list[_Remark]:
    """Each remark once. Those of other files that differ from it only in numbers are counted."""
    alike: dict[tuple[str, str | None], list[tuple[str, _Remark]]] = {}
    for name, remark in remarks:
        alike.setdefault((re.sub(r"\d[\d.,]*", "0", remark.message), remark.topic), []).append(
            (name, remark)
        )
    folded: list[_Remark] = []
    for group in alike.values():
        own = [remark for name, remark in group if name == group[0][0]]
        said = {remark.message for remark in own}
        if others := {name for name, remark in group if remark.message not in said}:
            likewise = f"Likewise in {count(len(others), 'other audit')}."
            own[-1] = replace(own[-1], message=f"{own[-1].message} {likewise}")
        folded += own
    return folded
