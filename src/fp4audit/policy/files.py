"""Finds the settings' file and reads it, however an editor saved it."""

import math
import os
import re
import unicodedata
from pathlib import Path

from fp4audit.data import RULES_DIR, tomllib
from fp4audit.errors import InputError

FILE_NAME, PYPROJECT = "fp4audit.toml", "pyproject.toml"
# Windows PowerShell's `>` writes UTF-16, and older editors there write the ANSI code page.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def presets() -> list[str]:
    return sorted(path.stem for path in (RULES_DIR / "presets").glob("*.toml"))


def find_config(start: Path) -> Path | None:
    """The nearest file with settings, in this folder or above it but within its repository."""
    for folder in (start, *start.parents):
        # A dangling link counts: it must be an error, not a gate without its settings.
        found = [folder / FILE_NAME] if os.path.lexists(folder / FILE_NAME) else []
        found += [folder / PYPROJECT] if has_tool_table(folder / PYPROJECT) else []
        paths = [Path(os.path.relpath(path)) for path in found]
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} both hold settings. Keep one of them.")
        if paths:
            return paths[0]
        if os.path.lexists(folder / ".git"):
            break
    return None


def has_tool_table(pyproject: Path) -> bool:
    # One that does not mention fp4audit is not ours to find fault with.
    if not os.access(pyproject, os.R_OK) or "fp4audit" not in _read_text(pyproject):
        return False
    return _tool_table(_read_toml(pyproject)) is not None


def read_config(path: Path) -> object:
    """A file's `[tool.fp4audit]` table, or else all of it."""
    document = _read_toml(path)
    table = _tool_table(document)
    if table is None and path.name == PYPROJECT:
        raise InputError(f"{path}: there is no [tool.fp4audit] table")
    if table is not None and path.name != PYPROJECT and len(document) > 1:
        raise InputError(f"{path}: put every setting under [tool.fp4audit], or none")
    return document if table is None else table


def _tool_table(document: dict[str, object]) -> object:
    tools = document.get("tool")
    return tools.get("fp4audit") if isinstance(tools, dict) else None


def _read_toml(path: Path) -> dict[str, object]:
    text = _read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}{_culprit(text, error)}") from error


def _culprit(text: str, error: Exception) -> str:
    """The line of a syntax error. Pasted text brings spaces and quotes that only look right."""
    if not (place := re.search(r"at line (\d+), column (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    character = line[int(place[2]) - 1 :][:1]
    odd = "" if character.isascii() else f" (retype its {unicodedata.name(character, 'symbol')})"
    return f": {line.strip()[:100]}{odd}"


def _read_text(path: Path) -> str:
    from charset_normalizer import from_bytes  # slow to import, and many runs have no settings

    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    decoded = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if decoded is None or "\0" in str(decoded):
        raise InputError(f"{path}: not text in a known encoding. Save it as UTF-8.")
    return re.sub(r"\r+\n?", "\n", str(decoded))
