"""The words for when something happened in a campaign."""

import re
from dataclasses import replace

from fp4audit.audit.model import Gap
from fp4audit.verdict.finding import Finding
from fp4audit.watch.series import Episode, Stretch
from fp4audit.wording import count

_MOST_STRETCHES = 3
_UNITS = (("days", 86400), ("h", 3600), ("min", 60))


def dated(episode: Episode) -> Finding:
    """An episode's finding, with its steps. One whose steps the job took again is only a note."""
    finding = episode.finding
    when = [f"first seen in step {finding.step}"]
    when += [f"not in step {episode.absent_step}"] if episode.absent_step else []
    if episode.is_undone:
        when.append("undone by going back to an earlier step")
    elif episode.cleared_step is not None:
        when.append(f"gone in step {episode.cleared_step}")
    severity = "note" if episode.is_undone else finding.severity
    # A rule may have dated it already.
    message = re.sub(r", first seen in step \d+| from step \d+ at the latest", "", finding.message)
    return replace(finding, message=f"{message}; {', '.join(when)}", severity=severity)


def unwatched(stretch: Stretch) -> Gap:
    steps = f"Steps {stretch.after_step + 1} to {stretch.before_step - 1}"
    cause = stretch.cause or "No look at them reached the folder."
    advice = None if stretch.cause else "See that the folder had room, and that `watch` ran."
    return Gap(f"{steps} went unwatched, for {lapse(stretch.seconds)}. {cause}", advice)


def all_unwatched(stretches: list[Stretch]) -> list[Gap]:
    """The latest stretches, and one line for the others."""
    gaps = list(map(unwatched, reversed(stretches[-_MOST_STRETCHES:])))
    if rest := stretches[:-_MOST_STRETCHES]:
        steps = count(sum(each.before_step - each.after_step - 1 for each in rest), "earlier step")
        seconds = sum(each.seconds for each in rest)
        gaps.append(Gap(f"{steps} went unwatched too, for {lapse(seconds)}.", "JSON lists them."))
    return gaps


def lapse(seconds: float) -> str:
    name, length = next((unit for unit in _UNITS if seconds >= 2 * unit[1]), ("s", 1))
    return f"{max(seconds, 0) / length:.0f} {name}"
