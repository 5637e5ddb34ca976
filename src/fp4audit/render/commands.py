"""A launch command has a hundred flags. These are the few that a reader needs."""

import re
import textwrap

_LONGEST = 100
# A flag with its values, or an override such as Hydra's.
_FLAG = re.compile(r" (?=--?[A-Za-z]|'?[+~]*[A-Za-z][\w.]*=)")
_ON_PRECISION = re.compile(
    r"fp(?:4|8|16|32)|bf16|float8|quant|precision|compile|transformer-impl|--config_file"
)
_SCRIPT = re.compile(r"\S+\.(?:py|sh)(?!\S)|(?<!\S)-m \S+")
_PACKAGES = re.compile(r"(?<==)(?:\w+\.){2,}(?=[A-Z])")  # of a class that an override names


def short_command(command: str | None) -> str | None:
    """The program, its scripts and the flags on precision."""
    if not command or len(command) <= _LONGEST:
        return command
    start, *flags = _FLAG.split(command)
    kept = [start]
    for flag in flags:
        if _ON_PRECISION.search(re.split("[ =]", flag)[0]) or "quantize." in flag:
            kept.append(_PACKAGES.sub("...", flag))
        else:
            kept += _SCRIPT.findall(flag)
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
