"""Reads a job's text output, which may hold cuBLASLt's lines, Transformer Engine's, or both."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from fp4audit.errors import InputError
from fp4audit.readers import cublaslt_log, te_log
from fp4audit.readers.cublaslt_log import Matmul
from fp4audit.readers.formats import Format, may_head_table, table_headed_by
from fp4audit.readers.lines import Quote, numbered_lines

_CUBLASLT, _TE_ATTENTION = "[cublasLt]", "| DotProductAttention"


@dataclass
class Log:
    matmuls: Counter[Matmul] = field(default_factory=Counter)
    garbled_matmuls: int = 0
    te_lines: list[Quote] = field(default_factory=list)
    is_recognised: bool = False  # either library wrote to it, if nothing of use
    table: Format | None = None  # of a table of kernels among its lines


def parse(path: Path, file: TextIO) -> Log:
    log = Log()
    log.te_lines = te_log.pick_lines(_other_lines(path, file, log))
    log.is_recognised |= bool(log.te_lines)
    return log


def _is_of_interest(text: str) -> bool:
    is_marked = _CUBLASLT in text or _TE_ATTENTION in text or may_head_table(text)
    return is_marked or te_log.kind_of(text) is not None


def _other_lines(path: Path, file: TextIO, log: Log) -> Iterator[str]:
    """Count cuBLASLt's lines into `log` and pass on the rest."""
    for number, line in numbered_lines(file, _is_of_interest):
        if _CUBLASLT not in line:
            log.is_recognised |= _TE_ATTENTION in line
            if not log.table and may_head_table(line):
                log.table = table_headed_by(line)
            yield line
            continue
        log.is_recognised = True
        for call in cublaslt_log.split_calls(line):
            if matmul := cublaslt_log.parse_line(call):
                log.matmuls[matmul] += 1
            elif line.endswith("\n"):
                log.garbled_matmuls += 1
            else:
                raise InputError(
                    f"{path}: line {number:,} is cut short; copy the log again, or if the job was "
                    "killed, delete that line"
                )
