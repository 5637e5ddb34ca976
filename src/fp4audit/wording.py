"""Short human forms of names, numbers and lists."""

import difflib
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

Say = Callable[[str], None]
# A number that is a whole segment of a module path.
INDEX = re.compile(r"(?<![^.])\d{1,9}(?![^.])")
_PLAIN_NUMBER = re.compile(r"0|[1-9][0-9]{0,3}")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(microseconds: float) -> str:
    if abs(microseconds) < 1000:
        return f"{microseconds:.0f} us"
    milliseconds = microseconds / 1000
    return f"{milliseconds:.{1 if abs(milliseconds) < 100 else 0}f} ms"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def some_share(share: float) -> str:
    """Of something that is there, and so must not read as none."""
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def give_or_take(figure: str, spread: float | None) -> str:
    """A figure with its spread, which is a share of it: "54.1 ms ±0.4%"."""
    return figure if spread is None else f"{figure} ±{spread:.1%}"


def some(items: Iterable[str], most: int = 3) -> str:
    """The first few distinct items, and how many more there are."""
    distinct = list(dict.fromkeys(items))
    rest = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + rest


def nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0)[0]


def short_kernel(name: str | None) -> str:
    """A kernel's name without its return type, namespaces and parameters."""
    if not name:
        return "no kernel"
    function = (
        name.removeprefix("void ").replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    )
    # nsys gives each number of a template its type, as in <(int)4>.
    function = re.sub(r"\([\w: ]+\)(?=-?\d)", "", function)
    function = re.sub(r"^(\w+::)+", "", function.partition("(")[0])
    return function if len(function) <= 110 else function[:107] + "..."


def spans(numbers: Iterable[int], most: int | None = None) -> str:
    """[0, 1, 2, 5] is "0-2,5". With `most`, only so many of the parts are named."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return some(parts, most) if most else ",".join(parts)


def split_index(module: str) -> tuple[str, int | None, str]:
    """A module path around its first number: "layers.3.fc1" is ("layers.", 3, ".fc1")."""
    match = INDEX.search(module)
    return (
        (module[: match.start()], int(match[0]), module[match.end() :])
        if match
        else (module, None, "")
    )


def fold(modules: Iterable[str]) -> list[str]:
    """Module paths with what they share written once: "layers.{0-3}.experts.{0-7}.{fc1, fc2}"."""
    paths = [tuple(module.split(".")) for module in dict.fromkeys(modules)]
    for position in reversed(range(max(map(len, paths), default=0))):
        paths = _join_numbers(paths, position)
    tails: dict[tuple[str, ...], list[str]] = defaultdict(list)
    whole = []
    for path in paths:
        # Braces do not nest, so a tail begins after the last of them, or else the first number.
        numbered = (at for at, part in enumerate(path, 1) if INDEX.fullmatch(part))
        braced = (at for at, part in enumerate(path, 1) if part.startswith("{"))
        end = max(braced, default=next(numbered, 0))
        if 0 < end < len(path):
            tails[path[:end]].append(".".join(path[end:]))
        else:
            whole.append(".".join(path))
    return [".".join((*stem, _braced(own, ", ".join(own)))) for stem, own in tails.items()] + whole


def _join_numbers(paths: list[tuple[str, ...]], position: int) -> list[tuple[str, ...]]:
    """Joins the paths that differ only in a number at this position."""
    numbers: dict[tuple[tuple[str, ...], tuple[str, ...] | None], list[str]] = defaultdict(list)
    for path in paths:
        if position < len(path) and INDEX.fullmatch(path[position]):
            numbers[path[:position], path[position + 1 :]].append(path[position])
        else:
            numbers[path, None] = []
    return [
        before if after is None else (*before, _braced(found, _ranges(found)), *after)
        for (before, after), found in numbers.items()
    ]


def _ranges(numbers: list[str]) -> str:
    """Writes numbers as ranges. Those stand for plain numbers, so such as "007" are listed."""
    is_plain = all(map(_PLAIN_NUMBER.fullmatch, numbers))
    return spans(map(int, numbers)) if is_plain else ",".join(numbers)


def _braced(choices: list[str], joined: str) -> str:
    return joined if len(choices) == 1 else "{" + joined + "}"


def say(message: str) -> None:
    """Tells the user something on standard error. Standard output is for the result."""
    with suppress(OSError, ValueError, AttributeError):  # a run outlives its standard error
        sys.stderr.write(f"fp4audit: {message}\n")
        sys.stderr.flush()
