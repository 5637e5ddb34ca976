"""Tells a file's format from its first bytes."""

import re
from enum import Enum

from fp4audit import sqlite_file
from fp4audit.readers import kernel_summary, profiler_table
from fp4audit.readers.lines import without_colours, without_margin
from fp4audit.readers.unpack import ZIP_MAGIC, Contents

# An object's first key or an array of objects. A log's "[2026-" or "[rank0]" is neither.
_JSON_START = re.compile(r'\s*(?:\{\s*(?:["}]|$)|\[\s*(?:[\[\]{]|$))')
_TAR_MAGIC = slice(257, 262)


class Format(Enum):
    EMPTY = "empty"
    SQLITE = "sqlite"
    NSYS_REPORT = "nsys-rep"
    JSON = "json"
    SUMMARY = "summary"
    PROFILER_TABLE = "profiler-table"
    TEXT = "text"
    TAR = "tar"
    ZIP = "zip"
    BINARY = "binary"


def detect(contents: Contents) -> Format:
    head = contents.head
    if not head:
        return Format.EMPTY
    if head.startswith(sqlite_file.MAGIC):
        return Format.SQLITE
    if head.startswith(b"NVIDIA Tegra Profiler Report"):
        return Format.NSYS_REPORT
    if head[_TAR_MAGIC] == b"ustar":
        return Format.TAR
    if head.startswith(ZIP_MAGIC):
        return Format.ZIP
    text = head.decode(contents.encoding, errors="replace")
    if "\0" in text[:1024]:
        return Format.BINARY
    lines = without_colours(text).splitlines() or [""]
    # A job may log one object to a line.
    is_log = len(lines) > 1 and lines[0].rstrip().endswith("}") and "traceEvents" not in text
    if _JSON_START.match(text) and not (is_log and lines[0].startswith("{")):
        return Format.JSON
    if any(map(kernel_summary.is_header, lines)):
        return Format.SUMMARY
    return Format.PROFILER_TABLE if any(map(profiler_table.is_header, lines)) else Format.TEXT


def may_head_table(text: str) -> bool:
    return "Instances" in text or "# of Calls" in text


def table_headed_by(line: str) -> Format | None:
    """The kind of table of kernels that a line heads, as at the end of a job's long output."""
    if profiler_table.is_header(line):
        return Format.PROFILER_TABLE
    return Format.SUMMARY if kernel_summary.heads_kernels(without_margin(line)) else None
