"""Notes on what a run left behind: files, checkpoints, and work that was cut off."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from fp4audit.audit.model import Note
from fp4audit.capture.run_folder import DELETED, REPLACED, WRITTEN, Manifest
from fp4audit.wording import count, some

_VERBS = {REPLACED: "Replaced or changed", DELETED: "Deleted", WRITTEN: "Written"}
# A checkpoint's folder, and the file that its framework writes last.
_FOLDERS = {
    r"step-\d+": r"{folder}/(\.metadata|model\.safetensors\.index\.json)",  # torchtitan
    r"checkpoint-\d+": r"{folder}/trainer_state\.json",  # Hugging Face
    r"iter_\d+": r"{parent}latest_checkpointed_iteration\.txt",  # Megatron
    r"global_step\d+": r"{parent}latest",  # DeepSpeed
}
_RESUMED_FILE = re.compile(
    r"(^|/)(latest_checkpointed_iteration\.txt|[^/]*\.ckpt"
    r"|[^/]*(last|latest|ckpt|checkpoint)[^/]*\.(pth?|safetensors|bin|tar))$"
)
_MOST_IN_A_FOLDER = 3


def side_effects(manifest: Manifest) -> Iterator[Note]:
    files, ending = manifest.files, manifest.ending
    if ending.cut_off:
        yield Note(
            f"Cut off unfinished as the job was ended: {some(ending.cut_off)}. "
            "Whatever that was saving may be incomplete."
        )
    yield from _checkpoints([name for name, change in files.items() if change != DELETED])
    for change, verb in _VERBS.items():
        if names := [name for name in files if files[name] == change]:
            yield Note(f"{verb} while the job ran: {some(_folded(names), 6)}.")
    if ending.left_running:
        yield Note(f"Still running, and ended with the job: {some(ending.left_running)}.")


def _checkpoints(names: list[str]) -> Iterator[Note]:
    whole: list[str] = []
    halves: list[str] = []
    listing = "\n".join(names)
    for pattern, last_file in _FOLDERS.items():
        matches = (re.match(rf"((.*/)?{pattern})/", name) for name in names)
        for folder, parent in dict.fromkeys(match.groups("") for match in matches if match):
            mark = last_file.format(folder=re.escape(folder), parent=re.escape(parent))
            (whole if re.search(f"(?m)^{mark}$", listing) else halves).append(folder)
    inside = tuple(f"{folder}/" for folder in whole + halves)
    whole += [name for name in names if _RESUMED_FILE.search(name) and not name.startswith(inside)]
    if whole:
        yield Note(
            f"The real launch may resume from a checkpoint of this short run: {some(whole, 4)}. "
            "Remove or restore it first."
        )
    if halves:
        yield Note(
            f"A checkpoint of this run looks half-written: {some(halves)}. "
            "Remove it, or the real launch may try to resume from it."
        )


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
