"""Follows findings from look to look, so that each is told once."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from fp4audit.verdict.finding import Finding
from fp4audit.watch.series import Episode


def follow(
    episodes: list[Episode],
    findings: list[Finding],
    step: int,
    held_step: Callable[[Finding], int | None],
    absent_step: Callable[[Finding], int | None],
    could_see: Callable[[Finding], bool],
) -> Iterator[Episode]:
    """Takes a look's findings. Yields the episodes that begin or end with it."""
    standing = [each for each in episodes if each.cleared_step is None]
    seen: set[int] = set()
    for finding in findings:
        alike = [each for each in standing if _is_alike(each.finding, finding)]
        # The layers of a warning come and go at its limit, which is no news.
        is_error = finding.severity == "error"
        own = [e for e in alike if not is_error or _places(e.finding) & _places(finding)]
        for episode in own:
            episode.last_step, episode.absences = step, ()
            seen.add(id(episode))
        if rest := _beyond(finding, own):
            if own and not is_error:
                own[0].finding = replace(finding, step=own[0].finding.step)
            else:
                rest = replace(rest, step=held_step(rest) or step)
                episodes.append(Episode(rest, absent_step(finding), step))
                yield episodes[-1]
    for episode in standing:
        if id(episode) not in seen and could_see(episode.finding):
            episode.absences += (step,)
            if len(episode.absences) >= _patience(episode, episodes):
                episode.cleared_step, episode.absences = episode.absences[0], ()
                yield episode


def undo_from(episodes: list[Episode], step: int) -> None:
    """The job takes this step again, so what is known to have begun after it has left no trace."""
    for episode in episodes:
        if (episode.absent_step or 0) >= step - 1 and not episode.is_undone:
            episode.is_undone = True
            episode.cleared_step = episode.cleared_step or step


def _is_alike(one: Finding, other: Finding) -> bool:
    return (one.rule, one.kind) == (other.rule, other.kind)


def _places(finding: Finding) -> set[tuple[str, str]]:
    return set(product(finding.where.modules or [""], finding.where.passes or [""]))


def _beyond(finding: Finding, episodes: list[Episode]) -> Finding | None:
    """What these episodes do not already say of a finding."""
    new = _places(finding).difference(*(_places(each.finding) for each in episodes))
    if not new:
        return None
    names = {module for module, _ in new}
    modules = tuple(module for module in finding.where.modules if module in names)
    if known := len(finding.where.modules) - len(modules):
        message = f"{finding.message} ({known} already reported)"
        return replace(finding, message=message, where=replace(finding.where, modules=modules))
    return finding


def _patience(episode: Episode, episodes: list[Episode]) -> int:
    """The looks that it takes to clear it: twice as many each time that it has come back."""
    finding, places = episode.finding, _places(episode.finding)
    ended = (e.finding for e in episodes if e.cleared_step is not None and not e.is_undone)
    return 1 << sum(_is_alike(each, finding) and bool(_places(each) & places) for each in ended)
