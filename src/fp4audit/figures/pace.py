"""What a step takes once its kernels and its launches take other times.

`check` goes from low precision to BF16 with this, and `bench` the other way.
"""

from dataclasses import dataclass, replace

from fp4audit.audit.model import ON_HOST, Audit
from fp4audit.figures.communication import exposed_us
from fp4audit.figures.ranks import step_times

# What a pause is taken to gain at most, on a card at its power cap.
_MOST_AFTER_A_PAUSE = 1.05


@dataclass(frozen=True)
class Range:
    low: float
    expected: float
    high: float

    @classmethod
    def around(cls, expected: float, *others: float) -> "Range":
        return cls(min((expected, *others)), expected, max((expected, *others)))

    def __add__(self, other: "Range") -> "Range":
        return Range(self.low + other.low, self.expected + other.expected, self.high + other.high)

    def __mul__(self, factor: float) -> "Range":
        return Range.around(self.expected * factor, self.low * factor, self.high * factor)


NOTHING = Range(0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Pace:
    step_us: float
    busy_us: float
    host_bound_at: float  # the share of idle time from which the host is taken to set the pace
    traced_share: float | None = None  # of the GEMMs' launches, those that found the GPU waiting

    @property
    def idle_us(self) -> float:
        return max(self.step_us - self.busy_us, 0.0)

    @property
    def idle_share(self) -> float:
        return self.idle_us / self.step_us

    @property
    def is_host_bound(self) -> bool:
        return self.idle_us >= self.host_bound_at * self.step_us

    @property
    def host_share(self) -> Range:
        """How much of the work runs at the host's pace. The rest is queued ahead of the GPU.

        Idle time may also be a fixed wait, as for data, and tracing slows the host.
        """
        idle_share = self.idle_share
        most = min(idle_share / self.host_bound_at, 1.0)
        if self.traced_share is None:
            return Range.around(1.0 if self.is_host_bound else idle_share, 0.0, most)
        share = min(self.traced_share, most)
        return Range.around(share, min(share, idle_share))

    def changed(self, kernels_us: Range, launches_us: Range) -> Range:
        """The step after a change. At the host's pace only launches count, elsewhere kernels."""

        def step_us(kernels: float, launches: float, share: float) -> float:
            paced = self.step_us + (1 - share) * kernels + share * launches
            return max(paced, min(self.busy_us, self.step_us) + kernels)

        shares = self.host_share
        ends = ((kernels_us.low, launches_us.low), (kernels_us.high, launches_us.high))
        return Range.around(
            step_us(kernels_us.expected, launches_us.expected, shares.expected),
            *(step_us(*end, share) for end in ends for share in (shares.low, shares.high)),
        )


def paces(audit: Audit, host_bound_at: float) -> dict[int, Pace]:
    """The step that each rank would sustain, of those with untraced steps.

    They follow the profiler's pause, after which a power-capped card runs faster for a while.
    The traced steps have its lasting clock, and at least half of their idle time is real.
    """
    untraced, traced = step_times(audit, "untraced"), step_times(audit, "measured")
    # Waiting for other ranks in a collective of the CPU says nothing of the host's pace.
    blocked_us = exposed_us(row for row in audit.collectives if row.transport == ON_HOST)
    capped, found = power_capped_ranks(audit), {}
    for rank in (rank for rank in audit.ranks if rank.rank in untraced):
        step_us, busy_us = untraced[rank.rank], rank.step_busy_us + blocked_us[rank.rank]
        pace = Pace(step_us, busy_us, host_bound_at, rank.late_launch_share)
        least_us = min((busy_us + traced.get(rank.rank, 0.0)) / 2, _MOST_AFTER_A_PAUSE * step_us)
        lasting = replace(pace, step_us=max(step_us, least_us))
        found[rank.rank] = lasting if rank.rank in capped and not lasting.is_host_bound else pace
    return found


def power_capped_ranks(audit: Audit) -> set[int]:
    return {s.rank for s in audit.samples if s.phase == "measured" and "power cap" in s.throttled}
