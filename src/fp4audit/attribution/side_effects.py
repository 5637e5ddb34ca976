"""Notes on what a job did, or tried to do, to files and processes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from fp4audit.audit.model import Note
from fp4audit.guard.orders import DELETED, REPLACED, STARTED, WRITTEN
from fp4audit.probe.events import SkippedSave
from fp4audit.readers.run_folder import RunFolder
from fp4audit.wording import count, some

_VERBS = {REPLACED: "replace", DELETED: "delete", WRITTEN: "write", STARTED: "run"}
_MOST_IN_A_FOLDER = 3


def side_effects(folder: RunFolder) -> Iterator[Note]:
    manifest, ending = folder.manifest, folder.manifest.ending
    if ending.cut_off:
        harm = "" if manifest.plan.protected else " Whatever that was saving may be incomplete."
        yield Note(f"Cut off unfinished as the job was ended: {some(ending.cut_off)}.{harm}")
    attempts = "; ".join(_attempts(folder))
    if manifest.plan.protected and attempts:
        yield Note(f"The job tried to {attempts}. None of it lasts without --keep-writes.")
    elif attempts:
        yield Note(f"The job was let {attempts}.")
    if ending.left_running:
        yield Note(f"Still running, and ended with the job: {some(ending.left_running)}.")


def _attempts(folder: RunFolder) -> Iterator[str]:
    if savers := [each.saver for record in folder.records for each in record.of(SkippedSave)]:
        yield f"save {some(savers)}"
    files = folder.manifest.files
    for change, verb in _VERBS.items():
        if names := [name for name in files if files[name] == change]:
            yield f"{verb} {some(_folded(names))}"


def _folded(names: Iterable[str], depth: int = 1) -> Iterator[str]:
    """A folder with many files is named once, as deep as they all share it."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        groups[PurePosixPath(name).parts[:depth]].append(name)
    for parts, group in groups.items():
        if len(group) <= _MOST_IN_A_FOLDER:
            yield from group
        elif len({PurePosixPath(name).parts[: depth + 1] for name in group}) <= _MOST_IN_A_FOLDER:
            yield from _folded(group, depth + 1)
        else:
            yield f"{'/'.join(parts)}/ ({count(len(group), 'file')})"
