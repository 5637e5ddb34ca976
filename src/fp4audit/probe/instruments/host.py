"""What the host does in the traced steps, so that the GPU's idle time can be given a cause.

A thread looks at the training thread's stack now and then. Hooks would have to know every loader
and every call that synchronizes, and torch.compile would see them.
"""

import _thread
import functools
import gc
import sys
import time
from collections import defaultdict, deque
from types import FrameType

from ..events import COLLECTING, LOADING, OTHER_WORK, HostWork
from ..hooks import hide_from_dynamo
from ..instrument import Instrument, Step
from ..layers.callers import user_file
from ..record import Record

_LOADERS = ("torch.utils.data.", "torchdata.", "accelerate.data_loader")
# Each look takes the interpreter's lock from the job, so a long step gets no more than it needs.
_LEAST_INTERVAL_S, _LOOKS_A_STEP = 0.005, 200
_LEAST_COLLECTION_S = 0.0002
_MOST_KEPT = 50_000
_user_file = functools.cache(user_file)


class Host(Instrument):
    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self._seen: deque[tuple[str, str | None, float, float]] = deque(maxlen=_MOST_KEPT)
        self._trainer = 0  # the thread that ends steps
        self._step_end = self._collecting_since = 0.0
        self._interval_s = _LEAST_INTERVAL_S
        self._is_collection_asked = False
        self._running = _thread.allocate_lock()

    def end_step(self, step: Step) -> None:
        now, self._trainer = time.time(), _thread.get_ident()
        # A step of warm-up may be far longer than those that follow.
        if self._running.locked():
            self._interval_s = max((now - self._step_end) / _LOOKS_A_STEP, _LEAST_INTERVAL_S)
        elif step.ends_warmup:
            self.hooks.hold(self._start)
        self._step_end = now

    def flush(self) -> None:
        spans = defaultdict(list)
        while self._seen:
            kind, source, start, end = self._seen.popleft()
            spans[kind, source].append((start, end))
        for (kind, source), own in spans.items():
            self.record.write(HostWork(kind, source, own))

    def remove(self) -> None:
        gc.callbacks[:] = [each for each in gc.callbacks if each != self._on_collection]
        self._running.release()

    def _start(self) -> "Host":
        self._running.acquire()
        gc.callbacks.append(self._on_collection)
        # Unknown to `threading`, since a job may count or join its threads.
        _thread.start_new_thread(self.hooks.guarded, (self._keep_looking,))
        return self

    def _keep_looking(self) -> None:
        while not self._running.acquire(timeout=self._interval_s):
            now = time.time()
            self._seen.append((*_activity(_frame_of(self._trainer)), now, now))

    def _on_collection(self, phase: str, _details: object) -> None:
        now = time.time()
        if phase == "start":
            self._collecting_since = now
            is_due = gc.isenabled() and 0 < gc.get_threshold()[0] < gc.get_count()[0]
            self._is_collection_asked = not is_due
        elif now - self._collecting_since >= _LEAST_COLLECTION_S:
            self.hooks.guarded(self._keep_collection, now)

    def _keep_collection(self, end: float) -> None:
        # The line that happens to set off an automatic one is not to blame.
        source = _activity(sys._getframe())[1] if self._is_collection_asked else None
        self._seen.append((COLLECTING, source, self._collecting_since, end))


hide_from_dynamo(Host._on_collection)


def _frame_of(thread: int) -> FrameType | None:
    # Before Python 3.12, a collection that begins inside this call can deadlock.
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames().get(thread)
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        gc.enable()


def _activity(innermost: FrameType | None) -> tuple[str, str | None]:
    """Whether a stack is inside a data loader, and its innermost line of the job's own."""
    kind, source = OTHER_WORK, None
    frame = innermost
    while frame is not None:
        module = str(frame.f_globals.get("__name__", ""))
        if module.startswith(_LOADERS):
            kind = LOADING
        elif source is None and (file := _user_file(frame.f_code.co_filename, module)):
            source = f"{file}:{frame.f_lineno or frame.f_code.co_firstlineno}"
        frame = frame.f_back
    return kind, source
