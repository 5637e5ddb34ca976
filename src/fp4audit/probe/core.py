"""The probe of one process: its instruments, and the windows in which a run attaches them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol
from weakref import WeakSet

import torch

from . import further_steps
from .adapter import Adapter
from .boundaries import Boundaries
from .events import INSPECTED, MEASURED, UNTRACED, Request
from .hooks import Hooks
from .instrument import Instrument, Window
from .instruments.backward_paths import BackwardPaths
from .instruments.blind_spots import BlindSpots
from .instruments.casts import Casts
from .instruments.clock import Clock
from .instruments.collectives import Collectives
from .instruments.cublaslt_log import CublasLtLog
from .instruments.gemms import Call, Gemms
from .instruments.gradients import Gradients
from .instruments.host import Host
from .instruments.layers import Descriptions
from .instruments.process import JobsGpu, PeakShield, ProcessFacts
from .instruments.references import time_references
from .instruments.sketches import Sketches
from .instruments.step_on import StepOn
from .instruments.stored_weights import StoredWeights
from .instruments.updates import Updates
from .layers.callers import LIBRARIES, called_from, callers
from .layers.owners import Layers
from .numerics.gradient_sums import GradientSums
from .numerics.instrument import Numerics
from .operands.tap import Tap
from .plan import Plan
from .profilers import Untraced, make_profiler
from .record import Record
from .schedule import Schedule
from .stepless import Stepless


class Watching(Protocol):
    """What chooses the windows under `watch`."""

    def has_room(self) -> bool: ...
    def before_capture(self, graph: Any) -> None: ...
    def note_optimizer(self, optimizer: Any) -> None: ...
    def after_backward(self) -> None: ...


class Probe:
    def __init__(self, plan: Plan, record: Record, frameworks: Sequence[Adapter]) -> None:
        self.plan = plan
        self.record = record
        self.frameworks = frameworks
        packages = [package for framework in frameworks for package in framework.packages]
        installed = (each for each in frameworks if not each.is_edited)
        LIBRARIES.update(name.partition(".")[0] for each in installed for name in each.packages)
        # Those that find a step's end, its loss and new modules. All others are an instrument's.
        self.step_hooks = Hooks(record)
        self.step_hooks.apply()
        self.profiler = Untraced() if plan.every else make_profiler(plan)
        self.schedule = Schedule(record, self.step_hooks, self.profiler)
        self.boundaries = Boundaries(self.schedule.end_step, self.schedule.restart)
        self.layers = Layers()
        self.clock = Clock(record)
        self.stepless = Stepless(record)
        self.facts = ProcessFacts(record, packages)
        self.casts = Casts(record, self.profiler)
        self.gemms = Gemms(record, self.profiler, self.layers, self.casts)
        self.collectives = Collectives(record, self.profiler, self.gemms, packages)
        self.descriptions = Descriptions(record, self.layers)
        self.tap = Tap(record, self.gemms)
        self.optimizers: WeakSet[Any] = WeakSet()
        self.sums = GradientSums(record, self.tap, self.layers, self.optimizers)
        self.numerics = Numerics(record, self.gemms, self.tap, self.sums, self.boundaries)
        self.optimizer_depth = 0
        self.backward_depth = 0
        self.backward_passes = 0
        self.expected_passes = 0  # until there are so many, they need only be counted
        self.is_finding_shapes = False
        # Each gives a framework's own number of the step that is ending.
        self.step_counters: list[Callable[[], int]] = []
        self.looks: Watching | None = None

    def start(self) -> None:
        self.schedule.run(self._preview() if self.plan.preview else self._check())

    def setup(self) -> list[Instrument]:
        """For the first window of a run that is to give a verdict."""
        return [*self._step_on(), BlindSpots(self.record, self.frameworks)]

    def runs_on_samples(self) -> bool:
        """Whether a library is trying the model out, on data that the job does not train on."""
        return self.is_finding_shapes or called_from("make_graphed_callables")

    def wants(self, call: Call, gpu: int | None = None) -> bool:
        """Whether a GEMM is to be recorded. Without `gpu`, it runs on the current device."""
        if self.gemms.thread.in_range or not (call.m and call.k and call.n):
            return False
        if call.on_gpu:
            JobsGpu.index = gpu
        is_recorded = self.schedule.begin()
        if is_recorded and self.looks:
            return self.looks.has_room()
        if is_recorded and not self.schedule.count:
            self.stepless.note_gemm()
        return is_recorded

    def request(self, precision: str, origin: str, detail: str, source: str | None = None) -> None:
        """Record that the job asked for a precision, by default at the line that is running."""
        if self.schedule.is_in_first_window or self.looks:
            self.record.write(Request(precision, origin, detail, source or callers().source))

    def _check(self) -> Iterator[Window]:
        plan, record = self.plan, self.record
        gradients = Gradients(record, self.layers)
        updates: list[Instrument] = []
        early: list[Instrument] = []
        numbers: list[Instrument] = []
        if plan.numerics:
            updates = [Updates(record, self.layers, self.optimizers), Sketches(record, self.layers)]
            early = [self.numerics, self.tap, PeakShield(record, self.facts)]
            numbers = [self.numerics, self.tap, StoredWeights(record, self.gemms, self.optimizers)]
            self.tap.grafts.observe_captures(self.step_hooks)
        # The clock comes last, so that it starts once the others are in place.
        usual = [self.gemms, self.facts, self.descriptions, gradients, *updates, self.clock]
        traced = [self.casts, self.collectives, BackwardPaths(record, self.gemms), *usual]
        setup = [*self.setup(), Host(record)]
        yield Window(MEASURED, plan.steps, [*setup, *traced], plan.warmup, early)

        self.schedule.on_early_end = self._time_references
        # With several optimizers, a step's backward pass may be that of the step before.
        inspected = 2 if self.gemms.spans_steps else 1
        yield Window(UNTRACED, plan.untraced + 1 - inspected, [gradients, self.clock])

        yield Window(INSPECTED, inspected, [CublasLtLog(record), *numbers, *usual])

        self.schedule.on_early_end = lambda: None
        self._time_references()
        record.meet_peers("inspected")
        yield from further_steps.windows(plan, record, self.clock)

    def _preview(self) -> Iterator[Window]:
        from .preview.instrument import Preview

        record, recipe = self.record, str(self.plan.preview)
        preview = Preview(record, self.tap, recipe, self.runs_on_samples, self.schedule.restart)
        self.descriptions.describers.insert(0, preview.describe)
        layers = [
            self.descriptions,
            BackwardPaths(record, self.gemms),
            Gradients(record, self.layers),
        ]
        tapped = [preview, self.tap]
        yield Window(INSPECTED, 1, [*self._step_on(), self.gemms, self.facts, *layers, *tapped])
        record.meet_peers("inspected")

    def _step_on(self) -> list[Instrument]:
        target = self.plan.step_on
        return [StepOn(self.record, target, self.step_hooks, self.boundaries)] if target else []

    def _time_references(self) -> None:
        if self.plan.references and torch.cuda.is_initialized():
            self.step_hooks.guarded(time_references, self.gemms, self.record)
