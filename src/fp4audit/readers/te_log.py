"""Picks Transformer Engine's lines out of a job's output."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache

from fp4audit.data import load_rules
from fp4audit.readers.lines import Quote

_MOST_LINES = 50
_LONGEST_LINE = 400
# Launchers, loggers and warnings put a rank, a time or a file's path in front of the message.
_PREFIX = re.compile(
    r".*?(?=\b\w*Warning: |\[(?:INFO|DEBUG|WARNING) +\| |\[\w+\]\[[A-Z]+\] - )"
    r"|.*?/(?=[\w.]+:\d+ in function)"
)


def pick_lines(lines: Iterable[str]) -> list[Quote]:
    counts: Counter[tuple[str, str]] = Counter()
    for line in lines:
        if kind := kind_of(line):
            prefix = _PREFIX.match(line)
            quote = kind, line[prefix.end() if prefix else 0 :].strip()[:_LONGEST_LINE]
            if quote in counts or len(counts) < _MOST_LINES:
                counts[quote] += 1
    return [Quote(kind, text, count) for (kind, text), count in counts.items()]


def kind_of(text: str) -> str | None:
    return next((kind for kind, pattern in _kinds() if pattern.search(text)), None)


@cache
def _kinds() -> list[tuple[str, re.Pattern[str]]]:
    return [(row["kind"], re.compile(row["match"])) for row in load_rules("te_log")["line"]]
