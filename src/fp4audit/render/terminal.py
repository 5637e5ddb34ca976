"""What every terminal view shares: a console, and text that stays text."""

import shutil
import sys
from collections.abc import Container, Iterable, Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text

from fp4audit.audit.model import Gap
from fp4audit.render.escaping import SafeLines, printable
from fp4audit.render.summary import details, headline
from fp4audit.verdict.finding import Finding

SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_WIDEST = 120
_LABEL_WIDTH = 10
# A log line or a list of ranks must not push the fix off the screen.
_CLIPPED_LABELS, _MOST_CLIPPED_LINES = ("layers", "evidence"), 3


def make_console(out: TextIO) -> Console:
    return Console(
        file=SafeLines(out),
        width=min(shutil.get_terminal_size((100, 24)).columns, _WIDEST),
        # FORCE_COLOR is not meant for files.
        force_terminal=None if out in (sys.stdout, sys.stderr) else False,
        markup=False,
        emoji=False,
        highlight=False,
    )


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def print_finding(
    console: Console,
    finding: Finding,
    has_ranks: bool = False,
    labels: Container[str] | None = None,
) -> None:
    """With `labels`, only those of its details."""
    title = plain(f"{finding.severity}[{finding.rule}]", SEVERITY_STYLES[finding.severity])
    weight = "" if finding.severity == "note" else "bold"
    _print_headline(console, title, plain(f": {headline(finding)}", weight))
    rows = details(finding, has_ranks)
    print_rows(console, [row for row in rows if labels is None or row[0] in labels])


def print_gaps(console: Console, gaps: Iterable[Gap]) -> None:
    for gap in gaps:
        title = plain("missing evidence", VERDICT_STYLES["inconclusive"])
        _print_headline(console, title, plain(f": {gap.message}"))
        print_rows(console, [("next", gap.fix)])
        console.print()


def print_verdict(console: Console, verdict: str, reason: str) -> None:
    word = plain(verdict.upper(), VERDICT_STYLES[verdict])
    # One line, so that `tail -1` and `grep` get all of it.
    console.print(Text.assemble(word, plain(f": {reason}")), soft_wrap=True)


def print_rows(console: Console, rows: Sequence[tuple[str, str | None]], indent: int = 2) -> None:
    """Labelled lines that wrap under their own first word. A repeated label is shown once."""
    width = max(console.width - indent - _LABEL_WIDTH, 20)
    previous = None
    for label, value in rows:
        lines = list(plain(value).wrap(console, width)) if value else []
        if label in _CLIPPED_LABELS and len(lines) > _MOST_CLIPPED_LINES:
            del lines[_MOST_CLIPPED_LINES:]
            lines[-1] = Text(lines[-1].plain[: width - 4].rstrip() + " ...")
        for line in lines:
            margin = f"{'':{indent}}{'' if label == previous else label:{_LABEL_WIDTH}}"
            console.print(Text.assemble(plain(margin, "dim"), line), soft_wrap=True)
            previous = label


def _print_headline(console: Console, title: Text, message: Text) -> None:
    """Further lines are indented, so that only titles stand at the margin."""
    whole = Text.assemble(title, message)
    first = whole.wrap(console, console.width)[0]
    console.print(first, soft_wrap=True)
    rest = whole[len(whole) - len(whole.plain[len(first) :].lstrip()) :]
    for line in rest.wrap(console, max(console.width - 2, 20)) if rest else []:
        console.print(Text.assemble("  ", line), soft_wrap=True)
