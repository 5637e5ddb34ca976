"""Gives the tasks of one `srun` one verdict: one task judges all audits, and all exit alike."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from fp4audit.capture.meeting import Arrival, Meeting, Task
from fp4audit.capture.run_folder import LOG_SUFFIX
from fp4audit.cli.judging import Judging, pause_garbage_collection
from fp4audit.cli.output import RUNS_FOLDER
from fp4audit.errors import INTERRUPTED, USAGE_ERROR, InputError
from fp4audit.wording import count, say, spans

if TYPE_CHECKING:
    from fp4audit.audit.model import Audit
    from fp4audit.policy.settings import Settings


@contextmanager
def meeting_of(task: Task | None, judging: Judging, timeout_s: float) -> Iterator[Meeting | None]:
    """Takes part in the tasks' meeting, and tells the others however this command ends."""
    if task is None:
        yield None
        return
    place = Path(judging.save or RUNS_FOLDER)
    folder, name = (place.parent, place.name) if judging.saves_one_file else (place, "")
    try:
        meeting, exit_code = Meeting(folder, name, task, timeout_s), USAGE_ERROR
    except OSError as error:
        raise InputError(
            f"{folder}: the tasks cannot meet there: {error.strerror}; give --save a shared folder"
        ) from error
    try:
        yield meeting
    except (SystemExit, KeyboardInterrupt) as ending:
        exit_code = getattr(ending, "code", INTERRUPTED)
        raise
    finally:
        # Slurm may answer the first exit with SIGTERM, whose code `srun` would then end with.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with suppress(OSError):
            sys.stdout.flush()
        with suppress(OSError):
            if not meeting.has_arrived:
                meeting.call_off()
                meeting.arrive(Arrival())
        if meeting.is_judge:
            meeting.give_verdict(exit_code)
        elif meeting.has_verdict:
            meeting.wait_for_close()
        else:
            meeting.leave(is_last=is_alone(meeting, judging))


def is_alone(meeting: Meeting, judging: Judging) -> bool:
    """Whether no other task shares this one's `--save` file, as where each names its own."""
    return judging.saves_one_file and len(meeting.started()) == 1


def conclude(
    meeting: Meeting,
    judging: Judging,
    settings: "Settings",
    audit: "Audit",
    saved: Path | None,
    once_decided: Callable[[], None],
) -> NoReturn:
    """Exit with the verdict on the whole job. A task that ran a whole job gives its own."""
    try:
        _conclude(meeting, judging, settings, audit, saved)
    except SystemExit as ending:
        if ending.code in (0, 1):  # a pass or a fail
            once_decided()
        raise


def _conclude(
    meeting: Meeting, judging: Judging, settings: "Settings", audit: "Audit", saved: Path | None
) -> NoReturn:
    ranks, is_apart = [rank.rank for rank in audit.ranks], audit.has_all_ranks
    if saved:
        meeting.hold(saved.with_suffix(LOG_SUFFIX))
        saved = meeting.hold(saved)
    arrival = Arrival(str(saved) if saved else None, ranks, audit.run.world_size, is_apart)
    meeting.arrive(arrival)
    if is_apart or is_alone(meeting, judging):
        judging.conclude(audit, settings)
    if (exit_code := meeting.verdict()) is not None:
        sys.exit(exit_code)
    if meeting.is_judge:
        judging.conclude(_whole_job(meeting, judging, settings, audit), settings)
    say("no verdict covers this task: its judge died, or went on without it. Use `fp4audit report`")
    sys.exit(INTERRUPTED)


def _whole_job(meeting: Meeting, judging: Judging, settings: "Settings", own: "Audit") -> "Audit":
    from fp4audit.audit import store
    from fp4audit.audit.model import Gap
    from fp4audit.kernels.classifier import Classifier
    from fp4audit.loading.inputs import load_job

    say(f"waiting for the audits of {count(meeting.task.count, 'task')}")
    pause_garbage_collection()
    absent: list[int] = []
    audits = _audits(meeting, settings.ranks, absent)
    first = next(audits, None)
    job = load_job(chain([first], audits), Classifier(settings.kernels)) if first else own
    if absent:
        message = f"Of {count(meeting.task.count, 'task')}, these left no audit: {spans(absent)}."
        advice = (
            f"A task counts as lost after {meeting.silence_s:g} s without a sign of life. See its "
            "output, and see that every node and container shares the --save folder."
        )
        job.gaps.append(Gap(message, advice))
    if judging.saves_one_file:
        store.save(job, judging.save_path(""))
    return job


def _audits(meeting: Meeting, meant: frozenset[int] | None, absent: list[int]) -> Iterator[Path]:
    """The tasks' audits as they come, so that they are read while others are still written."""
    started, seen = meeting.started(), set[int]()
    for number in sorted(range(meeting.task.count), key=lambda each: each not in started):
        # A task that runs no check is not missed if the others have every rank.
        if number not in started and meant and meant <= seen and number not in meeting.started():
            continue
        arrival = meeting.arrival_of(number) or Arrival()
        if arrival.audit and not arrival.is_apart and Path(arrival.audit).is_file():
            seen.update(arrival.ranks)
            meant = meant or frozenset(range(arrival.world_size or 0) if arrival.ranks else ())
            yield Path(arrival.audit)
        elif not arrival.is_apart:
            absent.append(number)
