"""Copies a job's log without its secrets. The log may be huge, binary or one endless line."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal, TextIO

from fp4audit.capture.redaction import hide, known_secrets, named_secrets, secret_spans

BLOCK = 1 << 20
_MARGIN = 1 << 14  # more than any secret with its name, so that none is missed at a block's edge
_MOST_LEARNED = 200


def secrets_of_job(logs: Sequence[Path], command: Iterable[str] = ()) -> set[str]:
    """Collects a job's secrets, also those that only its logs show, as under `set -x`."""
    learned: set[str] = set()
    for log in logs:
        for text, _, _ in _windows(log):
            new = (secret for secret in dict.fromkeys(named_secrets(text)) if secret not in learned)
            learned.update(list(islice(new, _MOST_LEARNED - len(learned))))
    return learned | known_secrets(command)


def copy_redacted(logs: Sequence[Path], target: Path, secrets: set[str]) -> None:
    """Copies logs without their secrets. Folders stay: a traceback needs them."""
    with _open(target, "w") as copy:
        for log in logs:
            for text, begin, stop in _windows(log):
                copy.write(hide(text, secret_spans(text, secrets), begin, stop))


def _windows(log: Path) -> Iterator[tuple[str, int, int]]:
    """Each block with some of its neighbours, and where in that text it begins and stops."""
    with _open(log, "r") as file:
        before, block = "", file.read(BLOCK)
        while block:
            following = file.read(BLOCK)
            yield before + block + following[:_MARGIN], len(before), len(before) + len(block)
            before, block = block[-_MARGIN:], following


def _open(path: Path, mode: Literal["r", "w"]) -> TextIO:
    return path.open(mode, encoding="utf-8", errors="surrogateescape", newline="")
