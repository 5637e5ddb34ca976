"""The output formats. A writer's module is imported only when it is used."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

from fp4audit.errors import InputError

# For each format that a kind of result has, its writer as "module:function" in this package.
Writers = Mapping[str, str]
REPORT: Writers = {
    "text": "text:write",
    "json": "json_report:write",
    "sarif": "sarif:write",
    "junit": "junit:write",
    "markdown": "markdown:write",
    "html": "html:write",
}
COMPARISON: Writers = {
    "text": "compare_text:write",
    "json": "compare_json:write",
    "html": "html:write_comparison",
}
BENCH: Writers = {
    "text": "bench_text:write",
    "json": "bench_json:write",
    "html": "html:write_bench",
}
_SUFFIXES = {
    ".txt": "text",
    ".json": "json",
    ".sarif": "sarif",
    ".xml": "junit",
    ".md": "markdown",
    ".html": "html",
    ".htm": "html",
}


def format_of(path: Path, writers: Writers) -> str:
    known = {suffix: name for suffix, name in _SUFFIXES.items() if name in writers}
    if path.suffix.lower() not in known:
        raise InputError(
            f"-o {path}: the suffix chooses the format, and must be one of {', '.join(known)}"
        )
    return known[path.suffix.lower()]


def write(result: object, writers: Writers, format_name: str, out: TextIO) -> None:
    module, _, function = writers[format_name].partition(":")
    getattr(importlib.import_module(f"{__package__}.{module}"), function)(result, out)
