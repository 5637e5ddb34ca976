"""`fp4audit watch`: judges the looks that the probe takes, and keeps a campaign's verdict."""

from collections.abc import Sequence
from pathlib import Path

from fp4audit.errors import InputError

MANIFEST = "fp4audit-watch.json"


def is_watch_folder(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def campaign_among(paths: Sequence[Path]) -> Path | None:
    folder = next(filter(is_watch_folder, paths), None)
    if folder and len(paths) > 1:
        raise InputError(f"{folder} holds a whole campaign, so give it by itself")
    return folder
