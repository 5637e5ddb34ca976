"""Ends the job once the audit has what it needs."""

import os
import sys

from .record import Record


def watch(record: Record) -> None:
    """Called as each interpreter of the job starts."""


def end_job(record: Record) -> None:
    raise SystemExit(0)


def end_at_once(record: Record) -> None:
    """The script swallowed the first ending and trained on."""
    sys.stdout.flush()
    os._exit(0)
