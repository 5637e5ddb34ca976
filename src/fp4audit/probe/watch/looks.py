"""The windows of a watched process: a look now and then, and nothing in between."""

import atexit
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, cast

import torch

from .. import events
from ..boundaries import BACKWARD, is_capturing
from ..core import Probe
from ..events import INSPECTED, RESUME, START, UNTRACED, Event, Look
from ..instrument import Instrument, Step, Window
from ..instruments.backward_paths import BackwardPaths
from ..instruments.gradients import Gradients
from ..instruments.process import rank_and_world_size
from ..instruments.stored_weights import StoredWeights
from ..instruments.updates import Updates
from ..plan import TRAINER_VARIABLE
from . import own_steps
from .changes import Changes
from .courier import Courier
from .follow_ups import FollowUps
from .models import Models
from .optimizers import Optimizers
from .pacing import Pacing
from .pauses import Pauses
from .record import LookRecord

_IDLE = Window(UNTRACED, 1, [])
# Loading a checkpoint may step an optimizer, to give it a state.
_MOST_FALSE_STARTS = 3
# A process that never ends a step must not keep its hooks, and their notes, for ever.
_MOST_GEMMS_IN_A_STEP = 1_000_000
_MOST_RETAKES = 2
# A loss scaler skips some steps on purpose, but not this many in a row.
_STALLED_STEPS = 50
_SIDE_STEPS = 10  # from a look that found only another model in training to the next try
_LEAVING_S = 3


def start(probe: Probe, _torch: Any) -> None:
    probe.looks = looks = Looks(probe, cast(LookRecord, probe.record))
    probe.schedule.run(looks.windows(), is_endless=True)


class Looks(Instrument):
    """Is the first instrument of its own first window, to tell a false start from a step."""

    def __init__(self, probe: Probe, record: LookRecord) -> None:
        super().__init__(record)
        self._probe, self._record, self._schedule = probe, record, probe.schedule
        self._pacing = Pacing(probe.plan.every)
        self._pauses = Pauses(probe.step_hooks, self._pause, self._go_on)
        self._courier: Courier | None = None
        gemms, layers, optimizers = probe.gemms, probe.layers, probe.optimizers
        self._optimizers, self._models = Optimizers(), Models(record, gemms)
        self.note_optimizer = self._optimizers.note_step
        probe.descriptions.on_placed = self._models.learn
        self._placing = [BackwardPaths(record, gemms), gemms, probe.descriptions, self._models]
        # The limits on how little weights may move hold for as many steps as `check` gives them.
        span = probe.plan.total_steps - probe.plan.warmup
        self._updates = updates = Updates(record, layers, optimizers, span)
        usual = [*self._placing, probe.facts, Gradients(record, layers), probe.clock]
        self._first = Window(INSPECTED, 1, [self, *probe.setup(), updates, *usual])
        self._stall = Window(INSPECTED, 1, usual)
        numbers = [probe.numerics, probe.tap, StoredWeights(record, gemms, optimizers)]
        self._instruments = [*numbers, updates, *usual]
        self._window = self._first
        self._reasons = {START}  # for the look that is open or due
        self._started, self._pid = time.time(), 0
        self._opened_at = time.monotonic()
        self._opened_after = self._false_starts = self._retakes = self._last_step = 0
        self._offset: int | None = None  # from the count to the job's own steps
        self._not_before = 0
        self._nothing_before = 0  # the count of the first step that a look may be due in
        self._passes_before = 0  # backward ones, before this step
        self._passes: deque[int] = deque(maxlen=probe.plan.steps + 1)  # of each of the last steps
        self._is_paused = self._has_loaded = self._has_stalled = False
        self._wanted: Window | None = None  # in the middle of a step
        self._step_began: tuple[int, int] | None = None
        self._in_first_step: set[int] = set()  # optimizers, be they inside another
        self._takes_two_steps = False
        self._known_kinds = 0
        self._changes = Changes()
        self._follow_ups = FollowUps(span, probe.plan.every)

    def windows(self) -> Iterator[Window]:
        probe = self._probe
        self._pauses.observe(probe.frameworks)
        probe.tap.grafts.observe_captures(probe.step_hooks)
        self._schedule.lets_step_pass = self._lets_step_pass
        yield self._first
        while True:
            self._window = probe.step_hooks.guarded(self._following) or _IDLE
            self._record.is_setting_up = self._window.instruments is self._placing
            self._opened_at, self._opened_after = time.monotonic(), self._schedule.count
            yield self._window

    def before_optimizer(self, optimizer: Any) -> None:
        self._in_first_step.add(id(optimizer))

    def end_step(self, step: Step) -> None:
        probe = self._probe
        has_trained = probe.backward_passes and probe.layers.all
        if not has_trained and self._false_starts < _MOST_FALSE_STARTS:
            self._false_starts += 1
            self._schedule.restart()
            # This optimizer may from now on step only inside another, so nothing waits for it.
            self._optimizers.forget_steps()
            self._in_first_step.clear()
            probe.boundaries.forget_actors()

    def before_capture(self, graph: Any) -> None:
        """A graph's GEMMs are seen only now. Whatever else this step runs may be a trial."""
        if not self._record.is_setting_up:
            self._wanted = Window(INSPECTED, 1, self._placing)
            self._schedule.cut()
            self._probe.gemms.calls.capture(graph)
        self._pauses.seen.add("capture")

    def after_backward(self) -> None:
        """Look at the gradients of a job that trains on but has stopped taking steps."""
        passes = self._probe.backward_passes - self._passes_before
        is_stalled = bool(self._passes) and 0 < _STALLED_STEPS * self._passes[-1] < passes
        if self._window is self._stall and self._may_cut:
            self._record.problem(f"the job ran {passes} backward passes, and took no step")
            self._schedule.before_update()
            self._schedule.end_step()
        elif is_stalled and not self._has_stalled and self._may_cut:
            self._wanted = self._stall
            self._schedule.cut()

    def has_room(self) -> bool:
        """Whether one more GEMM is to be recorded. A wrapper may outlast its window."""
        if len(self._probe.gemms.calls.running) > _MOST_GEMMS_IN_A_STEP:
            self._is_paused = True
            self._schedule.cut()
        return self._window is not _IDLE

    def _lets_step_pass(self) -> bool:
        """Most steps end here. A job that waits for its host pays for every call."""
        count = self._schedule.count + 1
        if count + 1 >= self._nothing_before or self._pauses.seen:
            return False
        self._note_steps(1)
        self._pacing.note_step((now := time.monotonic()) - self._opened_at)
        self._opened_at, self._opened_after = now, count
        if (probe := self._probe).boundaries.sign != BACKWARD:
            probe.expected_passes = probe.backward_passes + self._passes[-1]
        return True

    def _note_steps(self, steps: int) -> None:
        # A look that has lost one step to a pause gets the next, whatever comes.
        self._step_began = None if self._is_paused else self._progress()
        self._is_paused = False
        self._pauses.end_step()
        self._has_stalled = self._window is self._stall
        passes, self._passes_before = self._passes_before, self._probe.backward_passes
        if not self._has_stalled:
            self._passes.append((self._passes_before - passes) // steps)

    def _following(self) -> Window:
        """Finish with the window that has closed, and choose the next."""
        steps = self._schedule.count - self._opened_after
        self._nothing_before = self._probe.expected_passes = 0
        if steps > 0:
            self._note_steps(steps)
            if self._updates.finds_newly_still(self._schedule.step):
                self._follow_ups.of_still_weights(self._schedule.count - 1)
        if self._window is _IDLE and steps and not self._pauses.seen:
            self._pacing.note_step(time.monotonic() - self._opened_at)
        if self._courier is None and steps > 0:
            self._begin()
        elif self._is_in_look and steps == self._window.steps:
            self._end_look(steps)
        elif self._window is self._stall and steps:
            self._reasons.add(events.STALL)
            self._hand_in(1)
            # Its gradients are in doubt, so the look comes after a step that does end.
            self._reasons.add("again")
            self._not_before = self._schedule.count + 2
        else:
            self._record.pass_over()
        if wanted := self._wanted:
            self._wanted = self._step_began = None
            return wanted
        if self._is_paused:
            return _IDLE
        if not self._is_due():
            self._nothing_before = self._next_chance()
            return _IDLE
        self._known_kinds = self._quantized_kinds()
        self._optimizers.begin_look()
        return Window(INSPECTED, 1 + self._takes_two_steps, self._instruments)

    @property
    def _is_in_look(self) -> bool:
        return self._window.instruments is self._instruments

    def _end_look(self, steps: int) -> None:
        waits, eludes = self._optimizers.end_look()
        if eludes:
            self._record.problem("an optimizer steps too rarely for any look to have met it")
        if self._models.is_side_training():
            self._record.pass_over()
            self._not_before = self._schedule.count + _SIDE_STEPS
        else:
            self._hand_in(steps)
            self._reasons |= {"again"} if waits else set()
        self._pacing.note_look(time.monotonic() - self._opened_at, steps)

    def _is_due(self) -> bool:
        count, pacing = self._schedule.count + 1, self._pacing
        step = count + (self._offset or 0)
        is_early = count <= events.DELAYED_SCALING_STEPS and not self._is_resumed
        has_time = pacing.has_time_for(step) and not (self._courier and self._courier.is_behind)
        if pacing.requires(step) or has_time or count == self._probe.plan.total_steps:
            self._reasons.add("schedule")
        if self._follow_ups.take(count):
            self._reasons.add("again")
        if self._pauses.seen and not pacing.has_time_after_pause:
            self._pauses.seen.clear()
        return (
            bool(self._reasons or self._pauses.seen) and not is_early and count >= self._not_before
        )

    def _next_chance(self) -> int:
        """The first count after the running step's at which `_is_due` may hold, but for a pause."""
        count = self._schedule.count + 1
        if self._reasons or self._updates.may_have_stopped:
            return count + 1
        on_grid = count + self._pacing.steps_to_grid(count + (self._offset or 0))
        others = (self._probe.plan.total_steps, *self._follow_ups.steps)
        return min([on_grid, *(each for each in others if each > count)])

    @property
    def _is_resumed(self) -> bool:
        """A job that has only loaded its weights may still have delayed scaling's first scales."""
        kinds = self._probe.gemms.kinds.values()
        may_be = self._has_loaded and all(each.call.scaling != "delayed" for each in kinds)
        return (self._offset or 0) > 0 or may_be

    def _begin(self) -> None:
        """After the first step, which has shown what there is to look at."""
        self._courier, self._pid = Courier(self._record.folder), os.getpid()
        atexit.register(self._probe.step_hooks.guarded, self._leave)
        self._takes_two_steps = not self._in_first_step.issuperset(map(id, self._probe.optimizers))
        os.environ[TRAINER_VARIABLE] = str(self._pid)
        self._has_loaded = RESUME in self._pauses.seen
        self._pauses.seen.clear()
        self._hand_in(1)

    def _hand_in(self, steps: int) -> None:
        reasons = self._reasons | self._pauses.seen
        self._reasons, self._pauses.seen = set(), set()
        count, step = self._schedule.count, own_steps.of_frameworks(self._probe.step_counters)
        if step is None and reasons & {START, RESUME}:
            step = own_steps.of_optimizers(self._probe.optimizers, count)
        # Only loading a state takes a job back. A counter that stands still is not the job's.
        if step is not None and (step > self._last_step or RESUME in reasons):
            self._offset = step - count
        self._last_step = count + (self._offset or 0)
        if steps == 2:
            self._takes_two_steps = self._probe.gemms.spans_steps
        last = self._schedule.step.number - 1
        found = self._record.take(range(last - steps + 1, last + 1))
        found += self._changes.replaced(found)
        has_new_zeros = self._changes.add_earlier_zeros(found)
        has_new_layers = self._quantized_kinds() > self._known_kinds
        if has_new_layers and not reasons & {START, "again"}:
            self._follow_ups.of_new_layers(count)
        self._follow_ups.wait_for_masters(count, found)
        is_fresh = START in reasons and not self._is_resumed
        if self._changes.may_have_first_scales(found, RESUME in reasons) and not is_fresh:
            self._follow_ups.of_first_scales(count)
        # It takes one look to learn of a layer, and two to call a gradient dead.
        is_short = has_new_layers or has_new_zeros or START in reasons
        is_whole = not is_short or self._retakes == _MOST_RETAKES
        self._send(sorted(reasons), found, steps, is_whole)
        if is_whole or is_fresh:
            self._retakes = 0
        else:
            self._retakes += 1
            self._reasons.add("again")

    def _send(self, reasons: list[str], found: list[Event], steps: int, is_whole: bool) -> None:
        count, number = self._schedule.count, self._schedule.step.number - 1
        look = Look(
            *rank_and_world_size(),
            step=count + (self._offset or 0),
            is_own_step=self._offset is not None,
            count=count,
            number=number,
            steps=steps,
            reasons=reasons,
            is_whole=is_whole,
            every=self._probe.plan.every,
            started=self._started,
            time=time.time(),
            usual_passes=min([*self._passes][:-1], default=None),
        )
        if self._courier:
            self._courier.send(look, found)

    def _leave(self) -> None:
        if self._courier and os.getpid() == self._pid:
            self._send([events.END], [], 0, is_whole=False)
            self._courier.finish(_LEAVING_S)

    def _quantized_kinds(self) -> int:
        return sum(placed.call.is_low for placed in self._probe.gemms.kinds.values())

    def _progress(self) -> tuple[int, int]:
        """Changes with the first operation of a step that autograd records."""
        return torch.autograd._get_sequence_nr(), self._probe.backward_passes

    def _pause(self) -> None:
        """Put a look off if its step has not begun, so that an evaluation runs without hooks."""
        if self._step_began == self._progress() and self._may_cut:
            self._is_paused = True
            if self._is_in_look:
                self._schedule.cut()

    def _go_on(self) -> None:
        """Look at the very next step, since what a pause has spoilt may heal in that one."""
        began, was_paused, self._is_paused = self._step_began, self._is_paused, False
        if was_paused and began and began[1] == self._probe.backward_passes and self._may_cut:
            self._step_began = self._progress()
            self._schedule.cut()

    @property
    def _may_cut(self) -> bool:
        probe = self._probe
        is_inside = probe.backward_depth or probe.optimizer_depth or is_capturing()
        return self._window is not self._first and not is_inside
