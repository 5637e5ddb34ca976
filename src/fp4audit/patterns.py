r"""Patterns for module paths, and the way back from paths to patterns.

`*` is any text, dots included. `{0-3,7}` is one of these numbers and `{fc1, fc2}` one of these
names, as reports write them. `\` makes the next character plain, as every other one already is.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from fp4audit import limits
from fp4audit.errors import InputError
from fp4audit.wording import spans

_PART = re.compile(r"\{(?P<choices>(?:\\.|[^\\{}])*)\}|(?P<text>(?:\\.|[^\\{}])+)", re.DOTALL)
_CHOICE = re.compile(r"(?:^|,)\s*((?:\\.|[^\\,])*?)\s*(?=,|\Z)", re.DOTALL)
_CHARACTER = re.compile(r"(\*+)|\\?(.)", re.DOTALL)
_NUMBER = re.compile(r"0|[1-9][0-9]{0,3}")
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
    """A range as few alternatives: 8-31 is 8, 9, 1[0-9], 2[0-9], 30 and 31."""
    first = numbers.start
    while first < numbers.stop:
        free = 0
        while first and first % (size := 10 ** (free + 1)) == 0 and first + size <= numbers.stop:
            free += 1
        yield f"{first // 10**free}{'[0-9]' * free}"
        first += 10**free


def exact_patterns(modules: Iterable[str]) -> list[str]:
    """Few patterns that match these modules and no other that could exist."""
    return _fold(_segments(module) for module in modules)


def short_patterns(modules: Collection[str], among: Collection[str]) -> list[str]:
    """Few patterns that match these modules and no other of `among`. A whole subtree gets a `*`."""
    chosen = Counter(stem for module in set(modules) for stem in _stems(module))
    existing = Counter(stem for module in {*among, *modules} for stem in _stems(module))

    def path(module: str) -> tuple[str, ...]:
        whole = (stem for stem in _stems(module) if 1 < chosen[stem] == existing[stem])
        stem = next(whole, None)
        return (*stem, "*") if stem else _segments(module)

    return _fold(map(path, modules))


def _segments(module: str) -> tuple[str, ...]:
    special = r"[\\*{},\s]|(?<=[0-9])-(?=[0-9])"
    return tuple(re.sub(special, r"\\\g<0>", segment) for segment in module.split("."))


def _stems(module: str) -> Iterator[tuple[str, ...]]:
    segments = _segments(module)
    return (segments[:length] for length in range(1, len(segments)))


def _fold(paths: Iterable[tuple[str, ...]]) -> list[str]:
    """Joins paths that differ in one number, and then those that differ in their last name."""
    folded = list(dict.fromkeys(paths))
    for position in reversed(range(max(map(len, folded), default=0))):
        folded = _join_numbers(folded, position)
    names: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
    for path in folded:
        stands_alone = len(path) == 1 or path[-1].startswith(("{", "*"))
        names[path[:-1], path[-1] if stands_alone else ""].append(path[-1])
    return [".".join((*stem, _braced(ends, ", ".join(ends)))) for (stem, _), ends in names.items()]


def _join_numbers(paths: list[tuple[str, ...]], position: int) -> list[tuple[str, ...]]:
    numbers: dict[tuple[tuple[str, ...], tuple[str, ...] | None], list[str]] = defaultdict(list)
    for path in paths:
        if position < len(path) and _NUMBER.fullmatch(path[position]):
            numbers[path[:position], path[position + 1 :]].append(path[position])
        else:
            numbers[path, None] = []
    return [
        before if after is None else (*before, _braced(found, spans(map(int, found))), *after)
        for (before, after), found in numbers.items()
    ]


def _braced(choices: list[str], joined: str) -> str:
    return joined if len(choices) == 1 else "{" + joined + "}"
