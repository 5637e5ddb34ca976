"""Decides in which steps to look, without asking the other ranks.

A look slows every rank, whichever takes it. So each rank's steps lie on one of a few grids, of
which the finer contain the coarser, and all ranks together cost no more than the keenest.
"""

import statistics
from collections import deque
from collections.abc import Iterator

# Of the job's time. The rest of 1% is for the steps between looks.
_SHARE = 0.006
# About what it takes to start the watcher and the probe, which nothing here can time.
_START_S = 1.0
# A job that evaluates or saves every few steps cannot afford a look each time.
_SHARE_FOR_PAUSES, _FREE_S = 0.05, 60


class Pacing:
    def __init__(self, every: int) -> None:
        self._every = self._interval = every
        self._steps_s: deque[float] = deque(maxlen=31)
        self._costs_s: deque[float] = deque(maxlen=5)
        self._cost_s, self._spent_s, self._elapsed_s = 0.0, _START_S, 0.0

    def note_step(self, seconds: float) -> None:
        self._steps_s.append(seconds)
        self._elapsed_s += seconds

    def note_look(self, seconds: float, steps: int) -> None:
        if not self._steps_s:
            return
        usual_s = statistics.median(self._steps_s)
        # The host may have run ahead of the GPU, and one step's time is a noisy measure.
        self._costs_s.append(max(seconds - steps * usual_s, 0.1 * usual_s))
        self._cost_s = statistics.median(self._costs_s)
        self._spent_s += self._costs_s[-1]
        self._elapsed_s += seconds
        affordable = (n for n in _grids(self._every) if self._cost_s <= _SHARE * n * usual_s)
        self._interval = min(affordable, default=self._every)

    def requires(self, step: int) -> bool:
        """The grids begin at step 1, and so meet the steps that follow evaluations and saves."""
        return (step - 1) % self._every == 0

    def steps_to_grid(self, step: int) -> int:
        """From this step to the next that it may require or have time for."""
        return self._interval - (step - 1) % self._interval

    def has_time_for(self, step: int) -> bool:
        is_on_grid = (step - 1) % self._interval == 0
        return is_on_grid and self._spent_s + self._cost_s <= _SHARE * self._elapsed_s

    @property
    def has_time_after_pause(self) -> bool:
        return self._spent_s <= _FREE_S + _SHARE_FOR_PAUSES * self._elapsed_s


def _grids(interval: int) -> Iterator[int]:
    """200 gives 100, 50, 25, 5 and 1."""
    factor = 2
    while interval > 1:
        while interval % factor:
            factor += 1
        yield (interval := interval // factor)
