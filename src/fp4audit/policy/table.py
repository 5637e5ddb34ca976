"""Typed access to a TOML table. Every error names the file, the key and what would be right."""

import math
from collections.abc import Collection
from typing import Any, NoReturn

from fp4audit.errors import InputError
from fp4audit.wording import nearest


class Table:
    def __init__(self, values: object, place: str) -> None:
        self.place = place
        if not isinstance(values, dict):
            self.refuse(f"must be a table, not {values!r}")
        self.values: dict[str, Any] = values

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self.place}: {problem}")

    def allow_only(self, keys: Collection[str], top_level: Collection[str] = ()) -> None:
        for key in self.values:
            if key in top_level and key not in keys:
                self.refuse(f"{key!r} does not belong here; move it above the first table")
            if key not in keys:
                self.refuse(f"unknown key {key!r}; the nearest is {nearest(key, keys)!r}")

    def require(self, key: str, advice: str) -> None:
        if self.values.get(key, []) == []:
            self.refuse(f"needs {key!r}: {advice}")

    def tables(self, key: str) -> list["Table"]:
        rows = self.values.get(key, [])
        if not isinstance(rows, list):
            self.refuse(f"{key!r} is a list of tables; begin each with [[{key}]]")
        return [Table(row, f"{self.place}: [[{key}]] {n}") for n, row in enumerate(rows, start=1)]

    def texts(self, key: str) -> list[str]:
        """A list of strings, or a single one."""
        value = self.values.get(key, [])
        texts = [value] if isinstance(value, str) else value
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            self.refuse(f"{key} must be a string or a list of strings, not {value!r}")
        return texts

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        return self._chosen(key, self.values[key], choices) if key in self.values else None

    def choices(self, key: str, choices: Collection[str]) -> tuple[str, ...]:
        return tuple(self._chosen(key, text, choices) for text in self.texts(key))

    def number(self, key: str, least: float, most: float) -> float | None:
        value = self.values.get(key)
        if value is None:
            return None
        # Written so that NaN, which would switch a threshold off, fails too.
        if type(value) not in (int, float) or not least <= value <= most:
            bounds = f" from {least:g} to {most:g}" if math.isfinite(most) else ""
            bounds = bounds or (f" of {least:g} or more" if math.isfinite(least) else "")
            self.refuse(f"{key} must be a number{bounds}, not {value!r}")
        number: float = value
        return number

    def like(self, key: str, default: object) -> object:
        """A threshold of the same kind as its default."""
        if isinstance(default, int | float) and not isinstance(default, bool):
            most = 1 if key.endswith("_share") else math.inf
            return self.number(key, -math.inf if default < 0 else 0, most)
        if type(self.values[key]) is not type(default):
            kind = "true or false" if isinstance(default, bool) else f"like {default!r}"
            self.refuse(f"{key} must be {kind}, not {self.values[key]!r}")
        return self.values[key]

    def _chosen(self, key: str, value: object, choices: Collection[str]) -> str:
        word = value.strip().lower() if isinstance(value, str) else None
        if word is None or word not in choices:
            self.refuse(
                f"{key} cannot be {value!r}; the nearest is {nearest(str(value), choices)!r} "
                f"(one of {', '.join(choices)})"
            )
        return word
