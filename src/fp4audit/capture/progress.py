"""Follows the probe's records as they grow."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fp4audit.probe.events import EVENTS, RECORD_SUFFIX, Finished, Plan, Process, Step
from fp4audit.wording import Say


@dataclass
class _Followed:
    offset: int = 0
    rank: int = 0
    count: int = 0
    finished: bool = False


class Progress:
    def __init__(self, plan: Plan, say: Say) -> None:
        self._plan, self._say = plan, say
        self._processes: dict[int, _Followed] = defaultdict(_Followed)
        self._pid_of_rank: dict[int, int] = {}  # the last to have begun stepping
        self.trainers = self._pid_of_rank.values()
        self._step = 0

    @property
    def is_measuring(self) -> bool:
        return self._plan.warmup <= self._step < self._plan.last_traced_step

    @property
    def is_finished(self) -> bool:
        return bool(self.trainers) and all(self._processes[pid].finished for pid in self.trainers)

    def update(self) -> bool:
        """Read what is new, and tell of each new step. Returns whether anything was."""
        grown = [self._read(path) for path in Path(self._plan.folder).glob(f"*{RECORD_SUFFIX}")]
        step = min((self._processes[pid].count for pid in self.trainers), default=0)
        if step and step != self._step:
            self._step = step
            self._say(f"step {step} of {self._plan.total_steps} ({self._plan.phase(step)})")
        return any(grown)

    def _read(self, path: Path) -> bool:
        process = self._processes[int(path.stem)]
        with path.open("rb") as file:
            file.seek(process.offset)
            lines = [line for line in file if line.endswith(b"\n")]
        process.offset += sum(map(len, lines))
        for line in lines:
            with suppress(ValueError):  # the audit tells of a damaged line
                fields = json.loads(line)
                match EVENTS[fields.pop("event")](**fields):
                    case Process(rank=rank):
                        process.rank = rank
                    case Step(count=count):
                        process.count, self._pid_of_rank[process.rank] = count, int(path.stem)
                    case Finished():
                        process.finished = True
        return bool(lines)
