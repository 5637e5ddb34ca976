"""Times a job that goes on after the inspected step, until its median step is steady."""

import math
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from . import ending
from .events import UNTRACED
from .instrument import Window
from .instruments.clock import Clock
from .instruments.process import rank_and_world_size
from .other_ranks import world
from .plan import Plan
from .record import Record

_FIRST_STEPS = 10
# The 95% interval of a steady median reaches no further than this share of it.
_STEADY = 0.005
# A job that ends no step for so long is evaluating, saving or done.
_PATIENCE_S, _PATIENCE_STEPS = 2, 5


def windows(plan: Plan, record: Record, clock: Clock) -> Iterator[Window]:
    """Timed windows, each as long as all before it, within the plan's limits."""
    if record.is_rehearsal or not (plan.further_steps and clock.untraced_s):
        return
    ending.hold(clock.flush)
    patience_s = max(_PATIENCE_S, _PATIENCE_STEPS * statistics.median(clock.untraced_s))
    stop = threading.Event()
    started, taken = time.monotonic(), 0
    watchdog = threading.Thread(target=_watch, args=(record, clock, patience_s, stop), daemon=True)
    watchdog.start()
    while True:
        times = clock.untraced_s
        seconds_left = plan.further_s - (time.monotonic() - started)
        room = min(plan.further_steps - taken, int(seconds_left / statistics.median(times)))
        wanted = 0 if taken and _is_steady(times) else min(max(taken, _FIRST_STEPS), room)
        if (steps := _agreed(f"after-{taken}", wanted)) <= 0:
            break
        taken += steps
        yield Window(UNTRACED, steps, [clock])
    stop.set()


def _is_steady(times: Sequence[float]) -> bool:
    low, median, high = statistics.quantiles(times, n=4)
    return 1.58 * (high - low) / math.sqrt(len(times)) <= _STEADY * median


def _agreed(key: str, wanted: int) -> int:
    """The number of steps that the first rank to ask wanted. All must take the same."""
    if rank_and_world_size()[1] == 1:
        return wanted
    with suppress(Exception):
        if ranks := world():
            return ranks.agreed(key, wanted)
    return 0


def _watch(record: Record, clock: Clock, patience_s: float, stop: threading.Event) -> None:
    seen = None
    while seen != clock.steps:
        seen = clock.steps
        if stop.wait(patience_s):
            return
    ending.end_job(record)
