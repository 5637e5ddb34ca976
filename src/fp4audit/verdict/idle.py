"""The causes of idle time in words, for `host-bound` and for the step's budget."""

from fp4audit.audit.model import IdleTime
from fp4audit.figures.idle import CAUSES, idle_causes
from fp4audit.verdict.case import Case
from fp4audit.wording import duration

_LEAST_SHOWN_SHARE = 0.05
_UNSPLIT = "the host launches kernels, or loads data, more slowly than the GPU runs them"


class Idle:
    def __init__(self, case: Case, rank: int) -> None:
        self._stack, pace = case.stack, case.paces.get(rank)
        is_timed = pace and rank in case.timed_steps
        self.causes = idle_causes(case.audit, rank, pace.idle_us) if pace and is_timed else []

    @property
    def is_of_launches(self) -> bool:
        """Whether the advice on launches fits, as it is taken to where the cause is not known."""
        return not self.causes or self.causes[0].cause == "launches"

    @property
    def words(self) -> dict[str, str]:
        """The `text`, `fix` and `brief_fix` of the largest cause."""
        if not self.causes:
            return self._stack.words(self._stack.idle_topic) | {"text": _UNSPLIT}
        largest = self.causes[0]
        topic = f"idle-by-{largest.cause}"
        words = self._stack.words(self._stack.idle_topic if self.is_of_launches else topic)
        return words | {"text": self._stack.table("causes", topic)["text"] + _at(largest)}

    @property
    def largest(self) -> str:
        row = self.causes[0]
        return f"{duration(row.step_us)} of it {CAUSES[row.cause].title}{_at(row)}"

    @property
    def split(self) -> str:
        least_us = _LEAST_SHOWN_SHARE * sum(row.step_us for row in self.causes)
        return ", ".join(
            f"{CAUSES[row.cause].title} {duration(row.step_us)}"
            + (f" ({row.source})" if row.source else "")
            for row in self.causes
            if row.step_us >= least_us
        )


def _at(row: IdleTime) -> str:
    return f", at {row.source}" if row.source else ""
