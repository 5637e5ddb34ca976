"""Follows the probe's records as they grow."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fp4audit.capture.processes import pid_is_alive
from fp4audit.capture.run_folder import decode_event
from fp4audit.guard.orders import DELETED, REPLACED
from fp4audit.probe import events
from fp4audit.probe.events import Finished, Process, Step
from fp4audit.probe.folders import RECORD_SUFFIX
from fp4audit.probe.plan import Plan
from fp4audit.wording import Say


@dataclass
class _Followed:
    offset: int = 0
    rank: int = 0
    count: int = 0
    finished: bool = False


class Progress:
    def __init__(self, plan: Plan, say: Say) -> None:
        self.plan, self._say = plan, say
        self._processes: dict[int, _Followed] = defaultdict(_Followed)
        self._pid_of_rank: dict[int, int] = {}  # the last to have begun stepping
        self.trainers = self._pid_of_rank.values()
        self.multiplying: set[int] = set()  # the processes that have run a GEMM
        self.gpus: set[str] = set()  # their GPUs' UUIDs
        self.rehearsing: set[int] = set()  # and those whose peers are stood in for
        self.blind_to_steps: set[int] = set()  # and those that lack the function of --step-on
        self.changes: dict[str, str] = {}  # to old files, where nothing protects them
        self.uncaught: dict[int, str] = {}
        self.first_step_at: float | None = None
        self.is_rehearsal = plan.rank is not None
        self.stages: list[events.Stages] = []
        self.refusal: events.Refusal | None = None
        self.step = 0
        self._phases: dict[int, str] = {}

    def announced(self, stage: str) -> set[int]:
        """The processes that have reached a stage."""
        return {int(marker.stem) for marker in Path(self.plan.folder).glob(f"[0-9]*.{stage}")}

    @property
    def is_measuring(self) -> bool:
        """Whether a step is being timed. After the trace, the job pauses."""
        return self.step >= self.plan.warmup and self.step != self.plan.last_traced_step

    @property
    def is_finished(self) -> bool:
        return bool(self.trainers) and all(self._processes[pid].finished for pid in self.trainers)

    @property
    def is_over(self) -> bool:
        """Some rank has finished, and waits to be ended. No other still trains."""
        rest = [pid for pid in self.trainers if not self._processes[pid].finished]
        return len(rest) < len(self.trainers) and not any(map(pid_is_alive, rest))

    def update(self) -> bool:
        """Read what is new, and tell of each new step. Returns whether anything was."""
        grown = [self._read(path) for path in Path(self.plan.folder).glob(f"*{RECORD_SUFFIX}")]
        step = min((self._processes[pid].count for pid in self.trainers), default=0)
        if step and step != self.step and not self.plan.preview:
            is_further = step > self.plan.total_steps
            if not is_further:
                self._say(f"step {step} of {self.plan.total_steps} ({self._phases[step]})")
            elif self.step <= self.plan.total_steps:
                self._say(f"timing further steps, for at most {self.plan.further_s:g} s")
            self.step = step
        return any(grown)

    def _read(self, path: Path) -> bool:
        pid = int(path.stem)
        process = self._processes[pid]
        with path.open("rb") as file:
            file.seek(process.offset)
            lines = [line for line in file if line.endswith(b"\n")]
        process.offset += sum(map(len, lines))
        for line in lines:
            with suppress(ValueError):  # the audit tells of a damaged line
                match decode_event(line):
                    case Process(rank=rank, gpu_uuid=uuid):
                        process.rank = rank
                        self.gpus.update([uuid] if uuid else [])
                        self.multiplying.add(pid)
                    case Step(count=count, time=time, phase=phase):
                        self._phases[count] = phase
                        process.count, self._pid_of_rank[process.rank] = count, pid
                        self.first_step_at = self.first_step_at or time
                    case events.Uncaught(error=error):
                        self.uncaught[pid] = error
                    case events.Problem(hides_steps=True):
                        self.blind_to_steps.add(pid)
                    case events.Wrote(path=changed, deleted=deleted):
                        self.changes[changed] = DELETED if deleted else REPLACED
                    case events.Rehearsing():
                        self.is_rehearsal = True
                        self.rehearsing.add(pid)
                    case events.Stages() as stages:
                        self.stages.append(stages)
                    case events.Refusal() as refusal:
                        self.refusal = refusal
                    case Finished():
                        process.finished = True
        return bool(lines)
