"""A rehearsal: each rank runs alone, in its turn, and leaves a run folder."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from fp4audit.capture.meeting import Meeting, speaker
from fp4audit.capture.progress import Progress
from fp4audit.capture.protection import Protection, protecting
from fp4audit.capture.rehearsed_ranks import parse_rehearsal
from fp4audit.capture.run_folder import Ending
from fp4audit.capture.session import capture
from fp4audit.probe.events import stage_ranks
from fp4audit.probe.plan import Plan
from fp4audit.wording import say

# A job in which every rank speaks in turn would otherwise run them all.
_MOST_CALLED_ON = 8


def capture_all(
    command: list[str],
    plan: Plan,
    nsys_path: Path | None,
    timeout_s: float,
    rehearse: str | None,
    nsys_options: Sequence[str] = (),
    meeting: Meeting | None = None,
) -> list[Path]:
    """The run folders: `plan.folder`, or one in it for each rank, until one does not end well."""
    turns = None if rehearse is None else parse_rehearsal(rehearse)
    tell = speaker(meeting.task if meeting else None)
    with protecting(plan) as protection:

        def run_once(own: Plan) -> tuple[Ending, Progress]:
            named = turns[0] if turns else None
            return capture(
                command, own, nsys_path, timeout_s, tell, nsys_options, named, protection, meeting
            )

        if turns:
            return _rehearse(plan, *turns, run_once, protection)
        run_once(plan)
        return [Path(plan.folder)]


def _rehearse(
    plan: Plan,
    named: list[int] | None,
    world_size: int,
    run_once: Callable[[Plan], tuple[Ending, Progress]],
    protection: Protection | None,
) -> list[Path]:
    def run(rank: int) -> tuple[Path, Ending, Progress]:
        """Runs a rank, after any that it needs a value from. That one runs once, unjudged."""
        while True:
            folder = tempfile.mkdtemp(dir=scratch)
            Path(scratch, str(rank)).write_bytes(b"")
            own = replace(plan, folder=folder, rank=rank, world_size=world_size, mail=scratch)
            ending, progress = run_once(own)
            if protection:
                protection.end_turn(progress.rehearsing, progress.first_step_at)
            sender = progress.refusal.needs_rank if progress.refusal else None
            if sender is None or len(called) == _MOST_CALLED_ON:
                return Path(folder), ending, progress
            called.append(sender)
            say(f"rank {rank} needs a value from rank {sender}, which therefore runs first")
            if not (helper := run(sender))[1].has_ended_well and not helper[2].refusal:
                return helper

    waiting = list(named or [0])
    called: list[int] = []
    folders: dict[int, Path] = {}
    with tempfile.TemporaryDirectory(dir=plan.folder, ignore_cleanup_errors=True) as scratch:
        while waiting:
            rank = waiting.pop(0)
            folder, ending, progress = run(rank)
            folders[rank] = folder.rename(Path(plan.folder, f"rank{progress.plan.rank}"))
            if not ending.has_ended_well:
                break
            if named is None:
                waiting = sorted({*waiting, *stage_ranks(progress.stages)} - folders.keys())
    return list(folders.values())
