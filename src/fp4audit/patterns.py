r"""Patterns for module paths, and the way back from paths to patterns.

`*` is any text, dots included. `{0-3,7}` is one of these numbers and `{fc1, fc2}` one of these
names, as reports write them. `\` makes the next character plain, as every other one already is.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from fp4audit import limits
from fp4audit.errors import InputError
from fp4audit.wording import fold

_PART = re.compile(r"\{(?P<choices>(?:\\.|[^\\{}])*)\}|(?P<text>(?:\\.|[^\\{}])+)", re.DOTALL)
_CHOICE = re.compile(r"(?:^|,)\s*((?:\\.|[^\\,])*?)\s*(?=,|\Z)", re.DOTALL)
_CHARACTER = re.compile(r"(\*+)|\\?(.)", re.DOTALL)
_RANGE = re.compile(r"([0-9]{1,9})(?:-|\.\.)([0-9]{1,9})")


@dataclass(frozen=True)
class Pattern:
    text: str
    _regex: re.Pattern[str] = field(compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        limits.require_at_most(len(text), limits.PATTERN_CHARACTERS, "characters of a pattern")
        wildcards = re.findall(r"\*+|\{", re.sub(r"(?s)\\.", "_", text))
        limits.require_at_most(len(wildcards), limits.PATTERN_WILDCARDS, "stars and braces")
        parts = list(_PART.finditer(text))
        if sum(len(part[0]) for part in parts) != len(text):
            raise InputError(f"{text!r} has a stray or nested brace, or ends in a backslash")
        regex = "".join(
            _text_regex(part["text"]) if part["text"] else _choices_regex(part["choices"])
            for part in parts
        )
        return cls(text, re.compile(regex, re.DOTALL))

    @property
    def has_wildcard(self) -> bool:
        return any(stars for stars, _ in _CHARACTER.findall(self.text))

    def matches(self, module: str) -> bool:
        return self._regex.fullmatch(module) is not None


def _text_regex(text: str) -> str:
    return "".join(".*" if stars else re.escape(plain) for stars, plain in _CHARACTER.findall(text))


def _choices_regex(choices: str) -> str:
    return "(?:" + "|".join(map(_choice_regex, _CHOICE.findall(choices))) + ")"


def _choice_regex(choice: str) -> str:
    if not (bounds := _RANGE.fullmatch(choice)):
        return _text_regex(choice)
    numbers = range(int(bounds[1]), int(bounds[2]) + 1)
    if not 0 < len(numbers) <= limits.PATTERN_RANGE:
        raise InputError(f"the range {choice} must rise, and by less than {limits.PATTERN_RANGE:,}")
    return f"(?<![0-9])(?:{'|'.join(_decades(numbers))})(?![0-9])"


def _decades(numbers: range) -> Iterator[str]:
    """A range as few alternatives: 8-31 is [8-9], [1-2][0-9] and 3[0-1]."""
    first = numbers.start
    while first < numbers.stop:
        free = 0
        while first and first % (size := 10 ** (free + 1)) == 0 and first + size <= numbers.stop:
            free += 1
        before, digit = divmod(first // 10**free, 10)
        alike = min(10 - digit, (numbers.stop - first) // 10**free)
        yield f"{before or ''}[{digit}-{digit + alike - 1}]{'[0-9]' * free}"
        first += alike * 10**free


def exact_patterns(modules: Iterable[str]) -> list[str]:
    """Few patterns that match these modules and no other that could exist."""
    return fold(".".join(_segments(module)) for module in modules)


def short_patterns(modules: Collection[str], among: Collection[str]) -> list[str]:
    """Few patterns that match these modules and no other of `among`. A whole subtree gets a `*`."""
    chosen = Counter(stem for module in set(modules) for stem in _stems(module))
    existing = Counter(stem for module in {*among, *modules} for stem in _stems(module))

    def path(module: str) -> tuple[str, ...]:
        whole = (stem for stem in _stems(module) if 1 < chosen[stem] == existing[stem])
        stem = next(whole, None)
        return (*stem, "*") if stem else _segments(module)

    return fold(".".join(path(module)) for module in modules)


def _segments(module: str) -> tuple[str, ...]:
    special = r"[\\*{},\s]|(?<=[0-9])-(?=[0-9])"
    return tuple(re.sub(special, r"\\\g<0>", segment) for segment in module.split("."))


def _stems(module: str) -> Iterator[tuple[str, ...]]:
    segments = _segments(module)
    return (segments[:length] for length in range(1, len(segments)))
