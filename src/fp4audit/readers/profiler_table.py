"""Reads the table that PyTorch's profiler prints: `key_averages().table()`.

It lists operators, annotations and kernels alike, and shows a kernel's time under each of them.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from fp4audit.errors import InputError
from fp4audit.readers.kernel_summary import KernelTotal, Summary, require_modest
from fp4audit.readers.lines import pasted_lines

_TIME, _SHARE = r"\d{1,15}\.\d+(?:us|ms|s)", r"(?:\d{1,9}(?:\.\d+)?%?|NaN)"
_HEADER = re.compile(r"\bname .*self cpu %.* self cuda .*# of calls", re.IGNORECASE)
_FIGURES = re.compile(
    rf" {_SHARE} {_TIME} {_SHARE} (?P<host>{_TIME}) {_TIME} (?P<device>{_TIME}) (?P<share>{_SHARE})"
    rf" {_TIME} {_TIME}(?: -?[\d.]+ [KMG]?B)* (?P<calls>\d{{1,15}})(?: |$)",
    re.IGNORECASE,
)
_SOME_FIGURES = re.compile(rf"\d% {_TIME}", re.IGNORECASE)
_TOTAL = re.compile(rf"CUDA time total: ({_TIME})", re.IGNORECASE)
_MICROSECONDS = {"us": 1.0, "ms": 1e3, "s": 1e6}
_TRANSFER = re.compile(r"Mem(?:cpy|set)\b", re.IGNORECASE)
# The annotations of PyTorch itself. A kernel's name has no "#" before its arguments.
_ANNOTATION = re.compile(r"ProfilerStep|[^<(]*#|(?:nccl|gloo):\w|FSDP|\w+\.\w|aten::")
# Times have three decimals, so the rows add up to the total only nearly.
_TOLERANCE = 0.02


def is_header(line: str) -> bool:
    return "#" in line and bool(_HEADER.search(_squeezed(line[:3000])))


def parse(path: Path, file: TextIO) -> list[Summary]:
    """Reads each table of a text: every rank may print its own."""
    tables: list[_Table] = []
    rows = size = 0
    for number, line in pasted_lines(file):
        text = _squeezed(line)
        if is_header(text):
            tables.append(_Table())
        elif not tables:
            continue
        elif figures := _FIGURES.search(text):
            tables[-1].add(text[: figures.start()], figures)
            rows, size = rows + 1, size + figures.start()
        elif total := _TOTAL.search(text):
            tables[-1].total_us = _microseconds(total[1])
        elif tables[-1].total_us is None and _SOME_FIGURES.search(text):
            raise InputError(f"{path}: line {number} is cut short or wrapped; copy the table again")
        require_modest(path, rows + 100 * len(tables), size)
    return [table.summary() for table in tables or [_Table()]]


@dataclass
class _Table:
    on_device: list[KernelTotal] = field(default_factory=list)
    on_host: set[str] = field(default_factory=set)
    total_us: float | None = None
    largest: tuple[float, float] = (0.0, 0.0)  # a row's time and percentage, which tell the total

    def add(self, name: str, figures: re.Match[str]) -> None:
        time, calls = _microseconds(figures["device"]), int(figures["calls"])
        if figures["share"].endswith("%") and time:
            self.largest = max(self.largest, (time, float(figures["share"][:-1])))
        if _microseconds(figures["host"]):
            self.on_host.add(name)
        elif time and calls:
            self.on_device.append(KernelTotal(name, calls, time))

    def summary(self) -> Summary:
        # An annotation has a row for the host and one for the device.
        work = [
            row
            for row in self.on_device
            if row.name not in self.on_host and not _ANNOTATION.match(row.name)
        ]
        time, percent = self.largest
        total = self.total_us or (100 * time / percent if percent else 0.0)
        missing = 1 - sum(row.total_us for row in work) / total if total else 1.0
        kernels = [row for row in work if not _TRANSFER.match(row.name)]
        return Summary(kernels, missing if abs(missing) > _TOLERANCE else 0.0)


def _squeezed(line: str) -> str:
    """Evens out a line's spaces. Pasting keeps the columns' order, but seldom their places."""
    return " ".join(line.replace("|", " ").split())


def _microseconds(time: str) -> float:
    number = time.lower().rstrip("ums")
    return float(number) * _MICROSECONDS[time[len(number) :].lower()]
