"""Cleans up after an fp4audit that was killed."""

import shutil
from pathlib import Path

from fp4audit.guard.journal import undo
from fp4audit.guard.orders import JOURNAL


def main(folder: str, *temporary_folders: str) -> None:
    undo(Path(folder, JOURNAL))
    for each in (folder, *temporary_folders):
        shutil.rmtree(each, ignore_errors=True)
