"""Finds settings that were meant for fp4audit, but stand where it does not read them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path

from fp4audit import limits
from fp4audit.data import load_rules
from fp4audit.precision import BITS

_NAME, _TABLE = "fp4audit", "tool.fp4audit"
_KEYS = {"preset", "expect", "fail_on", "allow_high_precision", "ranks"}
_KEYS |= {"precision", "allow", "rules", "kernel"}
_KEYS_OF_ROWS = {"modules", "function", "match"}
# Not .json or .txt, which a report may be.
_FILE = re.compile(r"(.+?)(?:\.(?:toml(?:\.txt|\.toml)?|tml|tmol|ya?ml|ini|cfg|conf)|rc)", re.I)
_SECTION = re.compile(r"^\[(?:tool[:.])?(.{6,12})\]", re.MULTILINE)
_DEEPEST = 6


def is_mentioned(text: str) -> bool:
    return any(map(_is_near, re.findall(r"(?i)fp[\w-]{4,9}", text)))


def misnamed_files(folder: Path) -> Iterator[Path]:
    with suppress(OSError):
        yield from folder.glob(f".config/{_NAME}.toml")
        for path in sorted(folder.iterdir()):
            name = path.name
            if name in ("setup.cfg", "tox.ini"):
                with path.open(errors="replace") as file:
                    sections = _SECTION.findall(file.read(limits.SETTINGS_BYTES))
                if any(map(_is_near, sections)):
                    yield path
            elif (match := _FILE.fullmatch(name.strip())) and _is_near(match[1]):
                # Where letter case does not count, FP4Audit.toml is the file itself.
                own = folder / f"{_NAME}.toml"
                if not (name.lower() == own.name and os.path.lexists(own)):
                    yield path


def misplaced_keys(table: dict[str, object], *above: str) -> Iterator[tuple[str, str]]:
    """Finds our keys in the wrong place of a pyproject.toml, each as written and as meant."""
    for key, value in table.items():
        place = (*above, key)
        if place == ("tool", _NAME):
            continue
        written = ".".join(f'"{part}"' if "." in part else part for part in place)
        is_high = above in ((), ("tool",))
        if _is_near(key) and (is_high or (isinstance(value, dict) and _KEYS & value.keys())):
            yield f"[{written}]", f"[{_TABLE}]"
        elif key in _KEYS and (not above or _looks_like_ours(key, value, is_high)):
            yield written, f"{_TABLE}.{key}"
        elif isinstance(value, dict) and len(place) < _DEEPEST:
            yield from misplaced_keys(value, *place)


def _looks_like_ours(key: str, value: object, is_high: bool) -> bool:
    """Whether a key's value is of our kind. Other tools have `allow` and `precision` too."""
    if key == "expect":
        return str(value).lower() in BITS
    if key == "rules":
        return is_high and isinstance(value, dict) and bool(load_rules("checks").keys() & value)
    rows = value if isinstance(value, list) and is_high else []
    return any(isinstance(row, dict) and _KEYS_OF_ROWS & row.keys() for row in rows)


@lru_cache(1024)
def _is_near(word: str) -> bool:
    """Whether a word misspells our name. A longer one, such as fp4audit-ci, is another's."""
    letters = re.sub(r"[\W_]", "", word.lower())
    if letters.startswith(_NAME):
        return letters in (_NAME, f"{_NAME}s", f"{_NAME}config")
    return SequenceMatcher(None, letters, _NAME).ratio() >= 0.8
