"""Builds the audit of a run folder."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fp4audit.attribution import numerics
from fp4audit.attribution.calls import Attribution, Attributor
from fp4audit.attribution.collectives import of_process
from fp4audit.attribution.diagnosis import diagnose
from fp4audit.attribution.gemm_rows import gemm_rows
from fp4audit.attribution.idle import idle_times
from fp4audit.attribution.previews import previews
from fp4audit.attribution.rehearsal import add_rehearsal
from fp4audit.attribution.samples import add_samples
from fp4audit.attribution.sketches import sketches
from fp4audit.attribution.step_timeline import TimelineBuilder
from fp4audit.attribution.timeline import NS_PER_US, busy_us, kernel_totals
from fp4audit.attribution.traffic import Traffic
from fp4audit.attribution.unrecognised import tag_those_without_products, unrecognised_kernels
from fp4audit.attribution.waiting import add_waiting
from fp4audit.audit import model
from fp4audit.audit.model import Audit, Gap, Rank, Run
from fp4audit.capture.redaction import known_secrets, without_paths, without_secrets
from fp4audit.errors import InputError
from fp4audit.kernels.classifier import Classifier
from fp4audit.precision import UNKNOWN, executed_precision
from fp4audit.probe import events
from fp4audit.probe.plan import Plan
from fp4audit.readers import cublaslt_log, te_log
from fp4audit.readers.run_folder import ProcessRecord, RunFolder, read_trace
from fp4audit.readers.trace import Trace

_MOST_CALLS_WITHOUT_KERNELS = 0.05


def audit_run(path: Path, classifier: Classifier) -> Audit:
    folder = RunFolder(path)
    manifest, trainers = folder.manifest, training_processes(folder.records)
    profiler = manifest.plan.profiler if manifest.ending.has_started else None
    audit = Audit(Run("probe", manifest.command, profiler, manifest.created))
    audit.run.versions |= manifest.versions
    audit.run.constructed = manifest.constructed
    audit.options.append(model.NUMBERS_ASKED[manifest.plan.numerics])
    if expect := manifest.plan.expect:
        audit.options.append(model.Option(model.EXPECT_OPTION, expect))
    if recipe := manifest.plan.preview:
        audit.options.append(model.Option(model.PREVIEW, recipe))
    attributors, untraced = (
        _attributors(audit, folder, classifier),
        Attributor(Trace.empty(), classifier),
    )
    for record in trainers or folder.records:
        model.add_new(audit, _declarations(audit.run, record))
    for record in trainers:
        attributor = next((a for a in attributors if record.pid in a.trace.ranges.process), None)
        if attributor is None and not recipe:
            message = f"The profiler recorded nothing of rank {record.rank}."
            audit.gaps.append(Gap(message, "Run `fp4audit doctor`."))
        _add_rank(audit, record, attributor or untraced, manifest.plan)
    stepped = [record.rank for record in folder.records if record.steps]
    if len(stepped) > len(set(stepped)):
        audit.gaps.append(
            Gap(
                "Several processes trained as the same rank; only the last was judged.",
                "Audit one training run at a time, with the launcher's restarts turned off.",
            )
        )
    audit.add_remarks(unrecognised_kernels(audit))
    add_samples(audit, trainers, manifest, attributors)
    quotes = te_log.pick_lines(folder.job_output()) + cublaslt_log.pick_lines(
        folder.cublaslt_logs()
    )
    secrets = known_secrets()
    audit.log_lines = [model.LogLine(k, without_secrets(text, secrets), n) for k, text, n in quotes]
    add_rehearsal(audit, folder, trainers)
    diagnose(audit, folder, trainers)
    return audit


def audit_look(look: events.Look, record: ProcessRecord, step: int) -> Audit:
    """The audit of one process's look under `watch`, whose last step is to be called `step`."""
    record.add(events.Restart(after=look.number - step))
    audit = Audit(Run("probe"))
    plan = Plan("", "none", numerics=events.STALL not in look.reasons)
    audit.options.append(model.NUMBERS_ASKED[plan.numerics])
    model.add_new(audit, _declarations(audit.run, record))
    before = model.Step(record.rank, step - look.steps, events.UNTRACED)
    before.backward_passes = look.usual_passes
    audit.steps.append(before)
    _add_rank(audit, record, Attributor(Trace.empty(), Classifier()), plan)
    audit.ranks[0].steps = look.steps
    # With no trace, only the operands tell what ran, and a GEMM that no hook saw leaves no mark.
    for gemm in audit.gemms:
        gemm.executed, gemm.inferred = executed_precision(UNKNOWN, gemm.dispatched)
    _leave_out_idle_experts(audit)
    return audit


def _leave_out_idle_experts(audit: Audit) -> None:
    """Sooner or later an expert is run on padding alone. Then its exact gradient is zero too."""
    silent = {x.module for x in audit.numerics if (x.pass_, x.unjudged) == ("wgrad", "no-signal")}
    broken = {layer.module for layer in audit.layers if layer.gradient == "non-finite"}
    idle = {module for module in silent - broken if "expert" in module}
    for table in ("gemms", "numerics", "layers", "weights", "accumulations") if idle else ():
        setattr(audit, table, [row for row in getattr(audit, table) if row.module not in idle])


def training_processes(records: list[ProcessRecord]) -> list[ProcessRecord]:
    """One process for each rank. A launcher or a preprocessing script may multiply matrices too."""
    candidates = [record for record in records if len(record.of(events.Site)) or record.steps]
    candidates.sort(key=lambda record: record.steps[0].time if record.steps else 0)
    by_rank = {record.rank: record for record in candidates}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _attributors(audit: Audit, folder: RunFolder, classifier: Classifier) -> list[Attributor]:
    attributors = []
    for path in folder.trace_files():
        try:
            trace = read_trace(path)
        except InputError as error:
            audit.gaps.append(Gap(f"The trace cannot be read: {without_paths(str(error))}"))
            continue
        audit.run.versions |= {"profiler": trace.producer} if trace.producer else {}
        audit.gaps += (Gap(*each) for each in trace.gaps)
        attributors.append(Attributor(trace, classifier))
    return attributors


def _declarations(run: Run, record: ProcessRecord) -> Audit:
    audit, process = Audit(run), record.process
    audit.requests += [model.Request(**vars(event)) for event in record.of(events.Request)]
    audit.recipes += [model.Recipe(**vars(event)) for event in record.of(events.Recipe)]
    audit.options += [model.Option(**vars(event)) for event in record.of(events.Option)]
    audit.selectors += [model.Selector(**vars(event)) for event in record.of(events.Selector)]
    audit.notes += [model.Note(without_paths(note.message)) for note in record.of(events.Note)]
    audit.gaps += [
        Gap(f"Not everything was observed: {without_paths(problem.message)}.")
        for problem in record.of(events.Problem)
    ]
    run.gpu = run.gpu or process.gpu
    run.gpu_bytes = run.gpu_bytes or process.gpu_bytes
    run.compute_capability = run.compute_capability or process.compute_capability
    run.world_size = max(run.world_size or 0, process.world_size) or None
    run.versions |= process.versions
    run.settings |= process.settings
    return audit


def _add_rank(audit: Audit, record: ProcessRecord, attributor: Attributor, plan: Plan) -> None:
    rank = Rank(record.rank, allocator_peak_bytes=record.process.allocator_peak_bytes)
    audit.ranks.append(rank)
    audit.steps += _steps(record)
    audit.attention += [model.Attention(rank.rank, **vars(e)) for e in record.of(events.Attention)]
    for unused in record.of(events.UnusedWeights)[-1:]:
        audit.unused_weights += [model.UnusedWeight(rank.rank, name) for name in unused.modules]
    step_ends, measured, span = attributor.step_ends(record.pid), record.measured_steps, None
    if traced := [step for step in measured if {step - 1, step} <= step_ends.keys()]:
        measured, span = traced, (step_ends[traced[0] - 1], step_ends[traced[-1]])
    elif measured and len(attributor.trace.ranges):
        audit.gaps.append(Gap(f"The trace holds none of rank {rank.rank}'s measured steps."))
        measured = []
    found = attributor.attribute(record.pid, span, is_alone=bool(record.of(events.Rehearsing)))
    rank.steps = len(measured)
    layers = _layers(record)
    gemms = gemm_rows(record, layers, measured, attributor, found)
    audit.gemms += gemms
    in_window = {gemm.module for gemm in gemms}
    owners = (layer for layer in layers.values() if layer.kind != events.COMMUNICATOR)
    audit.layers += [layer for layer in owners if layer.module in in_window]
    traffic = Traffic(attributor.trace, found.kernels, found.roles)
    audit.collectives += of_process(record, attributor, traffic, measured, span)
    steps = {record.as_counted(step): (step_ends[step - 1], step_ends[step]) for step in traced}
    builder = TimelineBuilder(attributor.trace, found.kernels, found.roles, gemms, traffic.purposes)
    audit.timelines += builder.of_middle_step(rank.rank, steps)
    if plan.rank is None:
        audit.idle_times += idle_times(record, attributor, traced)
    if plan.numerics:
        audit.numerics += numerics.numbers(record, layers, gemms)
        audit.updates += numerics.updates(record, layers)
        audit.accumulations += numerics.accumulations(record, layers)
        audit.weights += numerics.weights(record, layers)
        audit.sketches += sketches(record, layers)
    if plan.preview:
        audit.previews += previews(record, layers)
    if len(found.kernels):
        kernels = _time_kernels(rank, attributor, found)
        tag_those_without_products(kernels, record.of(events.Instructions))
        audit.kernels += kernels
        audit.gaps += _lost_calls(record, found)


def _steps(record: ProcessRecord) -> Iterator[model.Step]:
    timings = {each.step: (each.duration_us, each.loss) for each in record.of(events.Timing)}
    windows = {each.number: record.window_of(each) for each in record.of(events.Step)}
    norms = _gradient_norms(record)
    passes = {each.step: each.backward_passes for each in record.of(events.Calls)}
    for step in record.steps:
        number = step.number
        figures = (*timings.get(number, (None, None)), norms.get(number), windows[number])
        yield model.Step(
            record.rank, record.as_counted(number), step.phase, *figures, passes.get(number)
        )


def _time_kernels(rank: Rank, attributor: Attributor, found: Attribution) -> list[model.Kernel]:
    """Sets the rank's times, and gives the totals of its kernels."""
    trace = attributor.trace
    start, end = trace.kernels.start[found.kernels], trace.kernels.end[found.kernels]
    rank.window_us = float(end.max() - start.min()) / NS_PER_US
    rank.busy_us = busy_us(start, end)
    add_waiting(rank, trace, found)
    return kernel_totals(trace, attributor.classes, found.kernels, found.roles, rank.rank)


def _layers(record: ProcessRecord) -> dict[int, model.Layer]:
    states = _gradient_states(record.of(events.Gradients))
    broken = _non_finite_steps(record)
    layers = {}
    for facts in (dict(vars(each)) for each in record.of(events.Layer)):
        number = facts.pop("id")
        layers[number] = model.Layer(record.rank, **facts, gradient=states.get(number))
        layers[number].non_finite_step = broken.get(number)
    return layers


def _gradient_states(looks: list[events.Gradients]) -> dict[int, str]:
    """Each layer's state at the last look. A step may have no signal, so zero takes two looks."""
    by_step: dict[int, dict[int | None, str]] = defaultdict(dict)
    for look in looks:
        for layer, state in look.states.items():
            if by_step[layer].get(look.step, events.ZERO) in events.ZEROS:
                by_step[layer][look.step] = state
    histories = {layer: list(states.values()) for layer, states in by_step.items()}
    return {
        layer: states[-2] if states[-1] in events.ZEROS else states[-1]
        for layer, states in histories.items()
        if len(states) > 1 or states[0] not in events.ZEROS
    }


def _non_finite_steps(record: ProcessRecord) -> dict[int, int | None]:
    """Since when each layer's gradient has not been finite. A zero one may just be cleared."""
    numbers = {step.count: record.as_counted(step.number) for step in record.steps}
    steps: dict[int, int | None] = {}
    for look in record.of(events.Gradients):
        for layer, state in look.states.items():
            if state == "non-finite":
                steps.setdefault(layer, numbers.get(look.step or 0, look.step))
            elif state == "alive":
                steps.pop(layer, None)
    return steps


def _gradient_norms(record: ProcessRecord) -> dict[int, float]:
    """The gradient norm by step number, over all of a job's optimizers."""
    numbers = {step.count: step.number for step in record.steps}
    norms: dict[int, float] = defaultdict(float)
    for look in record.of(events.Gradients):
        if look.norm is not None and look.step in numbers:
            norms[numbers[look.step]] = math.hypot(norms[numbers[look.step]], look.norm)
    return dict(norms)


def _lost_calls(record: ProcessRecord, found: Attribution) -> list[Gap]:
    # A call that is being captured launches nothing, and one on the CPU never will.
    launching = {site.id for site in record.of(events.Site) if site.on_gpu and not site.captured}
    made = sum(count for site, count in found.launches.items() if site in launching)
    lost = made - sum(call.site in launching for call in found.calls)
    gaps = []
    if lost > made * _MOST_CALLS_WITHOUT_KERNELS:
        message = f"The trace has no kernel for {lost} of rank {record.rank}'s {made} GEMM calls."
        gaps.append(Gap(message, "Run `fp4audit doctor`, or measure fewer --steps."))
    if {call.site for call in found.calls} - {site.id for site in record.of(events.Site)}:
        gaps.append(Gap(f"The record of rank {record.rank} lacks GEMMs that the trace holds."))
    return gaps
