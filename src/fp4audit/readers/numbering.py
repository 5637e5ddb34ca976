"""Turns the values that a trace repeats into small numbers."""

from collections.abc import Hashable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


class Numbering(dict[Key, int]):
    """Gives each distinct key a number, from 0 in the order of first use."""

    def __missing__(self, key: Key) -> int:
        self[key] = number = len(self)
        return number
