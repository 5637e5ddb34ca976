"""Reads the kernel summary that `nsys stats` prints as CSV or text, however it was saved."""

import csv
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from fp4audit import limits
from fp4audit.errors import InputError, UnrelatedFileError
from fp4audit.readers.lines import pasted_lines

_ADVICE = "make one with `nsys stats -r cuda_gpu_kern_sum --format csv`"
_DELIMITERS, _BLANKS = ",;\t|", " "
_TITLE = re.compile(r"(?:(?:Total|Kernel|Num) )?\w+(?: ?\(\S+\))?", re.IGNORECASE)
_RULE = re.compile(r"[-+=:|\s]*")
_STARTS_ROW_OF_TEXT = re.compile(r"\d+(?:[.,]\d+)?%?(?:\s+\d|\s*$)")
# An ellipsis that was saved or read in another encoding.
_GARBLED_ELLIPSIS = re.compile(r"(?:\ufffd+|\u00e2\u20ac\u00a6|\u0393\u00c7\u00aa|\?)$")
_TELLING_TITLES = ("time(%)", "totaltime", "instances", "kerninst", "stddev(")
_TOTAL = re.compile(r"totaltime(?:\((\w+)\))?")
_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "µs": 1.0, "μs": 1.0, "ms": 1e3, "s": 1e6, "sec": 1e6}
_SPACES = re.compile(r"[\s'\u2019_]")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])(?:\d{2,3}\1)*\d{3}")
_PLAIN = re.compile(r"\+?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE)
_LARGEST = 2**53
# nsys prints shares with one decimal.
_SHARE_STEP = 0.1
_WHOLE = 0.98


class KernelTotal(NamedTuple):
    name: str
    calls: int
    total_us: float


@dataclass(frozen=True)
class Summary:
    rows: list[KernelTotal]
    # Of the kernels' time: what the percentages show, but no row holds. Negative for a surplus.
    missing_share: float


class _Header(NamedTuple):
    delimiter: str
    columns: dict[str, int]  # by title, in lower case and without spaces
    unit: str


def is_header(line: str) -> bool:
    """Whether this line heads a table of `nsys stats`, in any layout."""
    squeezed = _SPACES.sub("", line[:1000]).lower()
    return sum(title in squeezed for title in _TELLING_TITLES) >= 2


def heads_kernels(line: str) -> bool:
    return is_header(line) and _header(line) is not None


def parse(path: Path, file: TextIO) -> Summary:
    numbered = pasted_lines(file)
    header = next(filter(None, (_header(line) for _, line in numbered if is_header(line))), None)
    if header is None:
        raise UnrelatedFileError(
            f"{path}: no table with the columns Total Time, Instances and Name; {_ADVICE}"
        )
    if header.unit not in _MICROSECONDS:
        raise InputError(f"{path}: the total time is in the unknown unit {header.unit!r}")
    records, size = [], 0
    for record in _records(path, header, numbered):
        records.append(record)
        size += sum(map(len, record[1].values()))
        require_modest(path, len(records), size)
    # A share is at most 100, so a comma in it can only be a decimal one.
    marks = {mark for _, cells, _ in records for mark in ".," if mark in cells.get("share", "")}
    decimal = marks.pop() if len(marks) == 1 else "," if header.delimiter == ";" else "."
    rows, shares = [], []
    for number, cells, _ in records:
        try:
            calls = _number(cells["calls"], decimal, is_whole=True)
            total = _number(cells["total"], decimal, is_whole=header.unit == "ns")
            if not (calls >= 1 and calls.is_integer()):
                raise ValueError(f"{cells['calls']!r} is no count of kernels")
            shares.append((_number(cells.get("share") or "0", decimal, is_whole=False), total))
        except ValueError as error:
            raise InputError(f"{path}: line {number}: {error}") from None
        if "kernel" in cells.get("category", "kernel").lower():
            name = _GARBLED_ELLIPSIS.sub("...", cells["name"])
            rows.append(KernelTotal(name, int(calls), total * _MICROSECONDS[header.unit]))
    missing = _missing_share(shares)
    # What is pasted seldom ends its last line.
    if missing and not records[-1][2] and header.delimiter not in (_BLANKS, "|"):
        raise _cut_short(path, records[-1][0])
    return Summary(rows, missing)


def require_modest(path: Path, rows: int, characters: int) -> None:
    if rows > limits.TABLE_ROWS or characters > limits.TABLE_BYTES:
        raise InputError(
            f"{path}: too large for a table of kernels, with over {limits.TABLE_ROWS:,} rows or "
            f"{limits.TABLE_BYTES >> 20} MiB; give the trace itself"
        )


def _header(line: str) -> _Header | None:
    delimiter = max(_DELIMITERS, key=line.count)
    if line.count(delimiter) < 2:
        delimiter, line = _BLANKS, " ".join(line.split())
    cells = line.split(delimiter)
    if delimiter == _BLANKS:  # a grid and a block are three numbers each
        cells = [each for t in _TITLE.findall(line) for each in [t] * (3 if "XYZ" in t else 1)]
    titles = [_SPACES.sub("", cell).strip('"').lower() for cell in cells]
    roles = {"instances": "calls", "name": "name", "kernelname": "name", "operation": "name"}
    roles |= {"time(%)": "share", "time": "share", "category": "category"}
    columns = {roles[title]: at for at, title in enumerate(titles) if title in roles}
    for at, title in enumerate(titles):
        if (total := _TOTAL.fullmatch(title)) and {"calls", "name"} <= columns.keys():
            return _Header(delimiter, columns | {"total": at}, total[1] or "ns")
    return None


def _records(
    path: Path, header: _Header, lines: Iterator[tuple[int, str]]
) -> Iterator[tuple[int, dict[str, str], bool]]:
    """Each row's line number, its cells by role, and whether its line is ended."""
    in_table = True
    for number, line in lines:
        # A redirect may hold further reports, each announced like this.
        if line.startswith("Processing ["):
            in_table = False
        if is_header(line) and not line.lstrip('" ')[:1].isdigit():
            if _header(line) != header:
                in_table = False
            elif not in_table:
                raise InputError(f"{path}: line {number}: a second summary; keep one to a file")
        elif in_table and (cells := _cells(path, header, number, line)):
            yield number, cells, line.endswith("\n")


def _cells(path: Path, header: _Header, number: int, line: str) -> dict[str, str] | None:
    """A row's cells by role. None for an empty line, a remark or a sum."""
    starts_with_number = line.lstrip('" |')[:1].isdigit()
    if _RULE.fullmatch(line):
        return None
    if header.delimiter == _BLANKS:
        if not _STARTS_ROW_OF_TEXT.match(line.strip()):
            return None
        # The name comes last, and may hold spaces. A narrow space groups digits.
        row = re.split(r"[ \t\xa0]+", line.strip(), maxsplit=header.columns["name"])
    elif line.count('"') % 2 and starts_with_number:
        raise _cut_short(path, number)
    else:
        try:
            row = next(csv.reader([line], delimiter=header.delimiter, skipinitialspace=True), [])
        except csv.Error as error:
            raise InputError(f"{path}: line {number}: {error}") from None
    if len(row) <= max(header.columns.values()):
        if starts_with_number and (len(row) > 1 or not line.endswith("\n")):
            raise _cut_short(path, number)
        return None
    cells = {role: row[at].strip() for role, at in header.columns.items()}
    is_sum = any(cell.strip().lower() in ("total", "sum") for cell in row)
    if is_sum or not (cells["name"] or cells["calls"] or cells["total"]):
        return None
    if not cells["name"]:
        raise InputError(f"{path}: line {number}: the row has no kernel name")
    return cells


def _number(cell: str, decimal: str, is_whole: bool) -> float:
    text = _SPACES.sub("", cell).removesuffix("%")
    if grouped := is_whole and _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    whole, _, fraction = text.partition(decimal)
    if _GROUPED.fullmatch(whole):
        whole = re.sub("[.,]", "", whole)
    text = f"{whole}.{fraction}" if fraction else whole
    if not (_PLAIN.fullmatch(text) and float(text) < _LARGEST):
        raise ValueError(f"{cell[:40]!r} is not a number")
    return float(text)


def _missing_share(shares: list[tuple[float, float]]) -> float:
    """The share of time that no row holds, where the rows' percentages agree on the whole."""
    telling = [(share, time) for share, time in shares if share > _SHARE_STEP]
    least = max((100 * time / (share + _SHARE_STEP) for share, time in telling), default=0)
    most = min((100 * time / (share - _SHARE_STEP) for share, time in telling), default=math.inf)
    present = sum(time for _, time in shares)
    return 1 - present / least if least <= most and present < _WHOLE * least else 0.0


def _cut_short(path: Path, line: int) -> InputError:
    return InputError(f"{path}: line {line} is cut short; copy or write the summary again")
