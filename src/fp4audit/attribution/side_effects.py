"""Notes on what a job did, or tried to do, to files and processes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from fp4audit.audit.model import Note
from fp4audit.guard.orders import DELETED, REPLACED, SAVED, SENT, STARTED, WRITTEN
from fp4audit.probe.events import SkippedSave
from fp4audit.wording import count, some

if TYPE_CHECKING:  # it brings numpy, which merging saved audits does not need
    from fp4audit.readers.run_folder import RunFolder

_VERBS = {
    SAVED: "save",
    REPLACED: "replace",
    DELETED: "delete",
    WRITTEN: "write",
    SENT: "change a store with",
    STARTED: "run",
}
_MOST_IN_A_FOLDER = 3


def side_effects(folder: "RunFolder") -> Iterator[Note]:
    manifest, ending = folder.manifest, folder.manifest.ending
    if ending.cut_off:
        harm = "" if manifest.plan.protected else " Whatever that was saving may be incomplete."
        yield Note(f"Cut off unfinished as the job was ended: {some(ending.cut_off)}.{harm}")
    savers = [each.saver for record in folder.records for each in record.of(SkippedSave)]
    if manifest.plan.protected:
        yield from attempted(dict.fromkeys(savers, SAVED) | manifest.files)
    else:
        if savers:
            yield Note(f"A rehearsal has no peers to save with, so it skipped {some(savers)}.")
        if manifest.files:
            yield Note(f"The job was allowed to {_listed(manifest.files)}.")
    if ending.left_running:
        yield Note(f"Still running, and ended with the job: {some(ending.left_running)}.")


def attempted(attempts: dict[str, str]) -> Iterator[Note]:
    """One line for all that the job tried to change."""
    if attempts:
        tried = f"The job tried to {_listed(attempts)}."
        yield Note(f"{tried} None of it lasts without --keep-writes.", attempts)


def _listed(changes: dict[str, str]) -> str:
    parts = []
    for change, verb in _VERBS.items():
        if names := [name for name in changes if changes[name] == change]:
            parts.append(f"{verb} {some(_folded(names))}")
    return "; ".join(parts)


def _folded(names: Iterable[str], depth: int = 1) -> Iterator[str]:
    """Names a folder with many files once, as deep as they all share it."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        groups[PurePosixPath(name).parts[:depth]].append(name)
    for parts, group in groups.items():
        if len(group) <= _MOST_IN_A_FOLDER:
            yield from group
        elif len(deeper := list(_folded(group, depth + 1))) <= _MOST_IN_A_FOLDER:
            yield from deeper
        else:
            yield f"{'/'.join(parts)}/ ({count(len(group), 'file')})"
