"""Reads what the probe wrote in one process."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fp4audit.probe.protocol import MEASURED, RECORD_SUFFIX, WARMUP

Event = dict[str, Any]


@dataclass
class ProcessRecord:
    pid: int
    events: defaultdict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))

    @property
    def facts(self) -> Event:
        """The latest word on rank, GPU, versions and memory."""
        return {key: value for event in self.events["process"] for key, value in event.items()}

    @property
    def rank(self) -> int:
        return int(self.facts.get("rank", 0))

    @property
    def steps(self) -> list[Event]:
        """Steps that were counted before the probe found a better sign of one are warm-up."""
        recounted = max((event["after"] for event in self.events["restart"]), default=0)
        return [
            step | {"phase": WARMUP} if step["step"] <= recounted else step
            for step in self.events["step"]
        ]

    @property
    def measured_steps(self) -> list[int]:
        return [step["step"] for step in self.steps if step["phase"] == MEASURED]

    @property
    def step_count(self) -> int:
        return int(self.steps[-1]["count"]) if self.steps else 0

    @property
    def unseen_modules(self) -> list[str]:
        """Those with a weight matrix that no GEMM had used by the last count."""
        return [module for event in self.events["unseen"][-1:] for module in event["modules"]]

    @property
    def finished(self) -> bool:
        return bool(self.events["finished"])


def read_records(folder: Path) -> list[ProcessRecord]:
    return [_read(path) for path in sorted(folder.glob(f"*{RECORD_SUFFIX}"))]


def _read(path: Path) -> ProcessRecord:
    record = ProcessRecord(int(path.stem))
    # The last line is unfinished while the job writes it, or if the job was killed.
    for line in path.read_text(encoding="utf-8").split("\n")[:-1]:
        event = json.loads(line)
        record.events[event.pop("event")].append(event)
    return record
