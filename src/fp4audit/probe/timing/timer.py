"""Times GPU work by itself: the host's launch time is measured apart and kept out of the figure."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
# Each pass queues its work as often as it is told. A backward pass may need the one before it.
Passes = Mapping[str, Callable[[int], Any]]

# A sample is long enough to dwarf its two events, and short enough to hold few activations.
_SAMPLE_S = 0.002
_MOST_REPEATS = 10
_SPIN_CYCLES_PER_S = 2e9
_HOST_MARGIN = 2
# Work queued ahead rides out a stall of the host. Much more would make launches block.
_SPARE_LEAD_S = 0.005


@dataclass
class Samples:
    """Microseconds for one call of a pass."""

    rounds: list[list[float]] = field(default_factory=list)  # on the GPU
    host: list[float] = field(default_factory=list)

    @property
    def gpu_us(self) -> float:
        return statistics.median(map(statistics.fmean, self.rounds))

    @property
    def host_us(self) -> float:
        return statistics.median(self.host)


def time_interleaved(
    work: Mapping[Key, Passes], rounds: int = 3, burst_s: float = 0, warmup_s: float = 0
) -> dict[Key, dict[str, Samples]]:
    """Give each piece of work a burst of samples in every round, so that drift hits all alike.

    The GPU never waits between bursts: a power-capped card would spend the pause's credit on a
    higher clock than training ever sees.
    """
    paces = {key: _Pace.of(passes) for key, passes in work.items()}
    queue = _Queue()

    def queue_round(number: int) -> dict[Key, list[_Sample]]:
        # Forth and back, so that nothing always inherits the clock of the same neighbour.
        order = list(work)[:: -1 if number % 2 else 1]
        return {
            key: [queue.add(work[key], paces[key]) for _ in range(paces[key].samples_in(burst_s))]
            for key in order
        }

    warm_at = time.perf_counter() + warmup_s
    while work and time.perf_counter() < warm_at:
        queue_round(1)
    queued = [queue_round(number) for number in range(rounds)]
    torch.cuda.synchronize()
    results = {key: {name: Samples() for name in passes} for key, passes in work.items()}
    for bursts in queued:
        for key, burst in bursts.items():
            for name, samples in results[key].items():
                samples.rounds.append([sample.gpu_s(name) * 1e6 for sample in burst])
                samples.host += [sample.host_s[name] * 1e6 for sample in burst]
    return results


def run_once(passes: Passes) -> None:
    for run in passes.values():
        run(1)
    torch.cuda.synchronize()


class _Sample:
    """Queues every pass, each between two events. Times are for one call."""

    def __init__(self, passes: Passes, repeats: int, head_start_s: float) -> None:
        self._repeats = repeats
        self._events: dict[str, tuple[Any, Any]] = {}
        self.host_s: dict[str, float] = {}
        if head_start_s > 0:
            # The GPU spins while the host queues the calls, and then runs them back to back.
            torch.cuda._sleep(int(head_start_s * _SPIN_CYCLES_PER_S))
        self.end = _recorded_event()
        for name, run in passes.items():
            started = time.perf_counter()
            run(repeats)
            self.host_s[name] = (time.perf_counter() - started) / repeats
            start, self.end = self.end, _recorded_event()
            self._events[name] = (start, self.end)

    def gpu_s(self, name: str) -> float:
        start, end = self._events[name]
        return float(start.elapsed_time(end)) / 1e3 / self._repeats


@dataclass(frozen=True)
class _Pace:
    """How often a sample repeats each pass, and about how long that takes."""

    repeats: int
    gpu_s: float
    host_s: float

    @classmethod
    def of(cls, passes: Passes) -> "_Pace":
        run_once(passes)  # the first call loads and compiles kernels
        host_s = sum(_Sample(passes, 1, 0).host_s.values())
        trial = _Sample(passes, 1, _HOST_MARGIN * host_s)
        trial.end.synchronize()
        gpu_s = max(sum(map(trial.gpu_s, passes)), 1e-6)
        host_s = min(host_s, sum(trial.host_s.values()))
        repeats = max(1, min(_MOST_REPEATS, round(_SAMPLE_S / gpu_s)))
        return cls(repeats, repeats * gpu_s, repeats * host_s)

    def samples_in(self, seconds: float) -> int:
        return max(1, round(seconds / max(self.gpu_s, _HOST_MARGIN * self.host_s)))


class _Queue:
    """Keeps the host ahead of the GPU, but not far."""

    def __init__(self) -> None:
        self._unfinished: deque[tuple[Any, float]] = deque()

    def add(self, passes: Passes, pace: _Pace) -> _Sample:
        needed_s = _HOST_MARGIN * pace.host_s
        while self._work_s(skipping=2) > needed_s + _SPARE_LEAD_S:
            self._unfinished.popleft()[0].synchronize()
        head_start_s = max(needed_s - self._work_s(skipping=1), 0)
        sample = _Sample(passes, pace.repeats, head_start_s)
        self._unfinished.append((sample.end, head_start_s + pace.gpu_s))
        return sample

    def _work_s(self, skipping: int) -> float:
        """The time of the unfinished samples after the first few. The first may be all but done."""
        while self._unfinished and self._unfinished[0][0].query():
            self._unfinished.popleft()
        return sum(seconds for _, seconds in list(self._unfinished)[skipping:])


def _recorded_event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
