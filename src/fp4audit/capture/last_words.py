"""What the job and the profiler said of their end."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from fp4audit.capture.log_redaction import secrets_of_job
from fp4audit.capture.progress import Progress
from fp4audit.capture.redaction import without_paths
from fp4audit.capture.run_folder import JOB_LOG, PROFILER_LOG, Ending, decode_event
from fp4audit.probe.events import Uncaught
from fp4audit.probe.folders import RECORD_SUFFIX

# Both torchrun's --tee and torch itself put the rank before a line.
_EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)*((?:\w+\.)*\w*(?:Error|Exception)\b.*)")
_ASSERTION = re.compile(r"(?:\[\w+\]:\s*)*(assert .*)")
_COMPLAINT = re.compile(r"error|fail|unable|unrecog|not found", re.IGNORECASE)
# A launcher's own report only says that a rank failed.
_LAUNCHER_REPORT = re.compile(
    r"ChildFailedError|torch[/.]distributed[/.]elastic|accelerate/commands/|CalledProcessError.*\.py'"
)
_RANK_PREFIX = re.compile(r"^(?:\[\w+\]: ?)+")
_TAIL_BYTES, _TAIL_LINES = 1 << 22, 2000
_MOST_LINES_AFTER_A_CRASH, _MOST_LINES_OF_AN_ERROR = 20, 6
# A traceback, or a line of a log.
_NO_LONGER_THE_ERROR = re.compile(r"Traceback|\[|[A-Z]\d{4} |USDT")


def read_ending(
    folder: Path, reason: str, exit_code: int | None, command: list[str], has_profiler_failed: bool
) -> Ending:
    lines = _last_lines(folder / JOB_LOG)
    error = _cause(lines, set(_uncaught(folder))) if exit_code and reason == "exited" else None
    if error:
        error = without_paths(error, secrets=secrets_of_job([folder / JOB_LOG], command))
    said = _last_lines(folder / PROFILER_LOG)
    last = said[-1] if said and has_profiler_failed else None
    complaint = next(filter(_COMPLAINT.search, said), last)
    return Ending(
        reason, exit_code, error, complaint and without_paths(complaint, command)[:300], not lines
    )


def is_launchers_report(error: str) -> bool:
    return bool(_LAUNCHER_REPORT.search(error))


def hidden_failure(progress: Progress) -> str | None:
    """How training failed, by the probe's account. `| tee` and `|| true` hide an exit code."""
    suspects = set(progress.trainers) or progress.multiplying or set(progress.uncaught)
    errors = [error for pid, error in progress.uncaught.items() if pid in suspects]
    if errors:
        return min(errors, key=is_launchers_report)
    has_vanished = (
        set(progress.trainers) - progress.announced("exited") - progress.announced("unwound")
    )
    return "a training process was killed" if has_vanished else None


def _cause(lines: list[str], uncaught: set[str]) -> str | None:
    """The last line that the probe saw end a process, or the last exception that little follows.

    A job may print an exception that it has handled, and fail much later for another reason.
    """
    endings = tuple(text for text in uncaught if not _LAUNCHER_REPORT.search(text))
    errors = dict(_errors(lines))
    for at in reversed(range(len(lines))):
        if _LAUNCHER_REPORT.search(errors.get(at, "")):
            continue
        if lines[at] in endings or (at in errors and lines[at].endswith(endings)):
            return _whole(errors.get(at, lines[at]), lines[at + 1 :])
        if at in errors:
            after = list(takewhile(lambda line: not _LAUNCHER_REPORT.search(line), lines[at + 1 :]))
            if len(after) <= _MOST_LINES_AFTER_A_CRASH:
                return f"{errors[at][:180]} (then: {after[-1]})" if after else errors[at]
    return next((error for error in errors.values() if _LAUNCHER_REPORT.search(error)), None)


def _whole(error: str, after: list[str]) -> str:
    """An error, with the lines that its colon announces."""
    rest = (_RANK_PREFIX.sub("", line) for line in after[:_MOST_LINES_OF_AN_ERROR])
    own = takewhile(lambda line: not _NO_LONGER_THE_ERROR.match(line), rest)
    return " ".join([error, *own]) if error.endswith(":") else error


def _uncaught(folder: Path) -> Iterator[str]:
    """The exceptions and the messages to `sys.exit` that ended the job's processes."""
    for record in folder.glob(f"*{RECORD_SUFFIX}"):
        for line in _last_lines(record):
            with suppress(ValueError):
                if isinstance(event := decode_event(line.encode()), Uncaught):
                    # An exception without a message is printed without a colon.
                    error = event.error.strip()
                    yield from filter(None, [error, error.removesuffix(":")])


def _errors(lines: list[str]) -> Iterator[tuple[int, str]]:
    assertion = None
    for at, line in enumerate(lines):
        assertion = _ASSERTION.match(line) or assertion
        if match := _EXCEPTION.match(line):
            # Most of Megatron's checks of its flags have no message.
            is_mute = match[1] == "AssertionError"
            yield at, f"{match[1]} at `{assertion[1]}`" if is_mute and assertion else match[1]
            assertion = None


def _last_lines(path: Path) -> list[str]:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        lines = file.read(_TAIL_BYTES).splitlines()[-_TAIL_LINES:]
    return [text for line in lines if (text := line.decode(errors="replace").strip())]
