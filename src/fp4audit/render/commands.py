"""A launch command has a hundred flags. These are the few that a reader needs."""

import re
import textwrap

_LONGEST = 100
_FLAG = re.compile(r" (?=--?[A-Za-z])")
_ON_PRECISION = re.compile(r"fp[48]|float8|quantiz|precision|compile|transformer-impl|layers-bf16")
_SCRIPT = re.compile(r"\S+\.(?:py|sh)(?!\S)|(?<!\S)-m \S+")


def short_command(command: str | None) -> str | None:
    """The program, its script and the flags on precision."""
    if not command or len(command) <= _LONGEST:
        return command
    start, *flags = _FLAG.split(command)
    script = _SCRIPT.search(command)
    kept = [start, *([script[0]] if script and script[0] not in start else [])]
    kept += [
        flag
        for flag in flags
        if _ON_PRECISION.search(flag.partition(" ")[0]) or "quantize." in flag
    ]
    return (
        textwrap.shorten(" ".join(kept), 2 * _LONGEST, placeholder="", break_on_hyphens=False)
        + " ..."
    )


def differing(base: str | None, candidate: str | None) -> tuple[str | None, str | None]:
    """Of two long commands, only the flags that each has for itself."""
    if not (base and candidate) or max(len(base), len(candidate)) <= _LONGEST:
        return base, candidate
    first, second = _FLAG.split(base), _FLAG.split(candidate)
    return _own(first, second), _own(second, first)


def _own(parts: list[str], others: list[str]) -> str:
    own = [part for part in parts if part not in others]
    return " ".join(["...", *own]) if own else "... and no flag of its own"
