"""The output formats. A writer's module is imported only when it is used."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

from fp4audit.errors import InputError

# The formats that are drawn from a document, and the module whose `draw` does so.
_DRAWERS = {"text": "render.terminal", "markdown": "render.markdown", "html": "render.html.page"}
# For each format that a kind of result has, the module that gives it: by `describe` if the
# format is drawn, and otherwise by `write`.
Writers = Mapping[str, str]
REPORT: Writers = {
    "text": "render.report_document",
    "json": "render.json_report",
    "sarif": "render.sarif",
    "junit": "render.junit",
    "markdown": "render.report_document",
    "html": "render.report_document",
}
_SUFFIXES = {".txt": "text", ".json": "json", ".sarif": "sarif", ".xml": "junit"}
_SUFFIXES |= {".md": "markdown", ".html": "html", ".htm": "html"}
_SUFFIXES |= {".toml": "map", ".yaml": "megatron", ".yml": "megatron", ".fqns": "torchtitan"}
_SUFFIXES |= {".overrides": "bionemo"}


def format_of(path: Path, writers: Writers) -> str:
    known = {suffix: name for suffix, name in _SUFFIXES.items() if name in writers}
    if path.suffix.lower() not in known:
        raise InputError(
            f"-o {path}: the suffix chooses the format, and must be one of {', '.join(known)}"
        )
    return known[path.suffix.lower()]


def write(result: object, writers: Writers, format_name: str, out: TextIO) -> None:
    view = importlib.import_module(f"fp4audit.{writers[format_name]}")
    if drawer := _DRAWERS.get(format_name):
        importlib.import_module(f"fp4audit.{drawer}").draw(view.describe(result), out)
    else:
        view.write(result, out)


def views_of(package: str) -> Writers:
    """The formats of a command that owns its views."""
    modules = {"text": "document", "json": "json_view", "html": "document"}
    return {name: f"{package}.views.{module}" for name, module in modules.items()}
