"""Copies a run folder to where it is kept: whole, redacted, and for its owner alone."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fp4audit.capture.log_redaction import copy_redacted
from fp4audit.capture.redaction import without_secrets
from fp4audit.capture.run_folder import JOB_LOG, MANIFEST, PROFILER_LOG
from fp4audit.files import partial_beside
from fp4audit.probe import events
from fp4audit.probe.folders import RECORD_SUFFIX

# These quote the job. The others hold names and figures, which must stay as they are.
_QUOTING = (events.Uncaught, events.Problem, events.Note, events.Refusal)


def keep(folder: Path, target: Path, secrets: set[str]) -> Path:
    """Copies a run to `target`, or beside it if something is there, and returns the copy."""
    draft = partial_beside(target)
    try:
        _copy(folder, draft, secrets)
        if os.path.lexists(target):
            target = Path(tempfile.mkdtemp(target.suffix, f"{target.stem}-", target.parent))
        return draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _copy(folder: Path, target: Path, secrets: set[str]) -> None:
    target.mkdir(0o700)
    for path in (each for each in folder.iterdir() if not each.is_symlink()):
        copy = target / path.name
        if path.is_dir():
            _copy(path, copy, secrets)
        elif path.is_file():
            copy.touch(0o600)
            if path.name in (JOB_LOG, PROFILER_LOG):
                copy_redacted([path], copy, secrets)
            elif path.name == MANIFEST:
                manifest = json.loads(path.read_bytes())
                manifest["ending"] = _redacted(manifest["ending"], secrets)
                copy.write_text(json.dumps(manifest), encoding="utf-8")
            elif path.suffix == RECORD_SUFFIX:
                with copy.open("wb") as file:
                    file.writelines(_redacted_events(path, secrets))
            else:
                shutil.copyfile(path, copy)


def _redacted_events(record: Path, secrets: set[str]) -> Iterator[bytes]:
    with record.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # the audit tells of a damaged line
                if events.EVENTS[(fields := json.loads(line))["event"]] in _QUOTING:
                    line = json.dumps(_redacted(fields, secrets)).encode() + b"\n"
            yield line


def _redacted(fields: dict[str, object], secrets: set[str]) -> dict[str, object]:
    return {k: without_secrets(v, secrets) if isinstance(v, str) else v for k, v in fields.items()}
