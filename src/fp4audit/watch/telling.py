"""Tells of a campaign's news: on standard error, to the user's command, and to TensorBoard."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from fp4audit.render.escaping import printable, to_json
from fp4audit.render.summary import notices
from fp4audit.watch.board import Board
from fp4audit.watch.campaign import Campaign
from fp4audit.watch.command import Command
from fp4audit.watch.judging import News
from fp4audit.watch.series import Episode
from fp4audit.watch.views.json_view import episode_as_json
from fp4audit.watch.views.words import dated, unwatched
from fp4audit.wording import say


class Teller:
    def __init__(self, folder: Path, command: Command | None, launched: float) -> None:
        self._command, self._launched = command, launched
        self._board = Board(folder / "tensorboard")

    def tell(self, news: News, campaign: Campaign) -> None:
        for episode in news.episodes:
            say(_paragraph(episode, has_ranks=len(campaign.ranks) > 1))
        for gap in news.gaps:
            say(printable(f"missing evidence in step {campaign.now.step}: {gap.message}"))
        if news.stretch:
            say(printable(unwatched(news.stretch).message))
        standing = [each for each in campaign.episodes if each.cleared_step is None]
        # What only an earlier launch showed must not get this one cancelled.
        if campaign.now.time > self._launched:
            for episode in standing:
                if episode.last_step == campaign.now.step and not episode.is_told:
                    episode.is_told = True
                    if self._command:
                        self._command.run(to_json(episode_as_json(episode)) + "\n")
        if news.point:
            severities = Counter(each.finding.severity for each in standing)
            with suppress(OSError):
                self._board.write(news.point, severities["error"], severities["warning"])

    def close(self) -> None:
        with suppress(OSError):
            self._board.close()


def _paragraph(episode: Episode, has_ranks: bool) -> str:
    finding = episode.finding
    if episode.cleared_step is not None:
        return printable(f"cleared[{finding.rule}]: {dated(episode).message}")
    (notice,) = notices([dated(episode)], [], has_ranks)
    facts = (
        f"  {'' if fact.is_one_line else fact.label + ': '}{fact.text}" for fact in notice.facts
    )
    lines = [f"{notice.severity}[{notice.rule}]: {notice.message}", *facts]
    return "\n".join(map(printable, lines))
