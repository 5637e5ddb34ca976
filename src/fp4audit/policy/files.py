"""Finds the settings' file and reads it, however an editor saved it."""

import math
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fp4audit import limits
from fp4audit.data import RULES_DIR, tomllib
from fp4audit.errors import InputError
from fp4audit.policy.near_misses import is_mentioned, misnamed_files, misplaced_keys
from fp4audit.wording import Say, say

FILE_NAME, PYPROJECT = "fp4audit.toml", "pyproject.toml"
# Windows PowerShell's `>` writes UTF-16, and older editors there write the ANSI code page.
_ENCODINGS = ["utf_16", "cp1252"]
# One that is not closed ends where it must, and is the parser's to refuse.
_STRING_OR_COMMENT = re.compile(
    r'''"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"{0,5}|"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'''
    r"""|'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*""",
    re.DOTALL,
)


def presets() -> list[str]:
    return sorted(path.stem for path in (RULES_DIR / "presets").glob("*.toml"))


def find_config(start: Path, tell: Say = say) -> Path | None:
    """The nearest file with settings, in this folder or above it but within its repository."""
    for folder in _upwards(start):
        paths = _configs_in(folder, tell)
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} both hold settings. Keep one of them.")
        for path in map(_relative, misnamed_files(folder)):
            problem = f"{path} is not read: settings belong in {FILE_NAME} or {PYPROJECT}."
            # A file of another format may be another program's.
            if ".toml" in path.name.lower() and not paths:
                raise InputError(f"{problem} Rename it, or pass --config.")
            tell(problem)
        if paths:
            if hidden := config_above(folder, tell):
                tell(f"{paths[0]} is read instead of {hidden}. To choose, pass --config.")
            return paths[0]
    return None


def config_above(folder: Path, tell: Say = say) -> Path | None:
    """The file that one in this folder hides."""
    for parent in list(_upwards(folder))[1:]:
        with suppress(InputError):  # it is not read, so its mistakes are no matter here
            if paths := _configs_in(parent, tell):
                return paths[0]
    return None


def has_tool_table(pyproject: Path, tell: Say = say) -> bool:
    if not os.path.lexists(pyproject):
        return False
    if not os.access(pyproject, os.R_OK):
        tell(f"{pyproject} cannot be read, nor any settings in it")
        return False
    try:
        document = _read_toml(pyproject)
    except InputError:
        # One that does not mention fp4audit is not ours to find fault with.
        if is_mentioned(_read_text(pyproject)):
            raise
        return False
    return _tool_table(pyproject, document) is not None


def read_config(path: Path) -> object:
    """A file's `[tool.fp4audit]` table, or else all of it."""
    document = _read_toml(path)
    if path.name != PYPROJECT and "tool" not in document:
        return document
    if path.name != PYPROJECT and len(document) > 1:
        raise InputError(f"{path}: put every setting under [tool.fp4audit], or none")
    if (table := _tool_table(path, document)) is None:
        raise InputError(f"{path}: there is no [tool.fp4audit] table")
    return table


def _upwards(start: Path) -> Iterator[Path]:
    for folder in (start, *start.parents):
        yield folder
        if os.path.lexists(folder / ".git"):
            break


def _configs_in(folder: Path, tell: Say) -> list[Path]:
    own, pyproject = _relative(folder / FILE_NAME), _relative(folder / PYPROJECT)
    # A dangling link counts: it must be an error, not a gate without its settings.
    found = [own] if os.path.lexists(own) else []
    return [*found, pyproject] if has_tool_table(pyproject, tell) else found


def _relative(path: Path) -> Path:
    return Path(os.path.relpath(path))


def _tool_table(path: Path, document: dict[str, object]) -> object:
    for written, meant in misplaced_keys(document):
        raise InputError(f"{path}: {written} is not read; write {meant}")
    tools = document.get("tool")
    return tools.get("fp4audit") if isinstance(tools, dict) else None


def _read_toml(path: Path) -> dict[str, object]:
    text = _read_text(path)
    _require_modest(path, text)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}{_culprit(text, error)}") from error


def _require_modest(path: Path, text: str) -> None:
    """Refuses huge TOML: the parser's memory grows with the square of a key's parts."""
    bare = _STRING_OR_COMMENT.sub("_", text)
    parts = 1 + max(run.count(".") for run in re.split(r"[^\w. \t-]+", bare))
    longest = max(map(len, re.findall(r"[\w-]+", bare)), default=0)
    items = sum(map(bare.count, "=.[{"))
    for count, limit, what in (
        (parts, limits.KEY_PARTS, "parts of a dotted key"),
        (longest, limits.BARE_WORD_CHARACTERS, "characters of a key or number"),
        (items, limits.SETTINGS_ITEMS, "keys, tables and lists"),
    ):
        limits.require_at_most(count, limit, f"{path}: {what}")


def _culprit(text: str, error: Exception) -> str:
    """The line of a syntax error. Pasted text brings spaces and quotes that only look right."""
    if not (place := re.search(r"at line (\d+), column (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    character = line[int(place[2]) - 1 :][:1]
    odd = "" if character.isascii() else f" (retype its {unicodedata.name(character, 'symbol')})"
    return f": {line.strip()[:100]}{odd}"


def _read_text(path: Path) -> str:
    try:
        data = limits.read_small_file(path, limits.SETTINGS_BYTES, "settings")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    decoded: object
    try:
        decoded = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        from charset_normalizer import from_bytes  # slow to import, and seldom needed

        decoded = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if decoded is None or "\0" in str(decoded):
        raise InputError(f"{path}: not text in a known encoding. Save it as UTF-8.")
    return re.sub(r"\r+\n?", "\n", str(decoded))
