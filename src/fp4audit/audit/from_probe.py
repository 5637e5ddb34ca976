"""Builds the audit of a probed run from its records and traces."""

from dataclasses import fields, replace
from typing import Any

from fp4audit.audit.attribution import Attribution, Attributor
from fp4audit.audit.gemm_rows import gemm_rows
from fp4audit.audit.kernels import Classifier
from fp4audit.audit.merge import distinct
from fp4audit.audit.model import (
    Attention,
    Audit,
    Gap,
    Layer,
    Note,
    Rank,
    Recipe,
    Request,
    Run,
    Step,
)
from fp4audit.audit.timeline import NS_PER_US, busy_us, kernel_totals
from fp4audit.audit.unrecognised import unrecognised_kernels
from fp4audit.readers.probe_record import ProcessRecord
from fp4audit.readers.trace import Trace

_MOST_CALLS_WITHOUT_KERNELS = 0.05


def build_audit(
    run: Run, records: list[ProcessRecord], traces: list[Trace], classifier: Classifier
) -> Audit:
    audit = Audit(run)
    attributors = [Attributor(trace, classifier) for trace in traces]
    trainers = training_processes(records)
    for record in trainers or records:
        _add_declarations(audit, record)
    for record in trainers:
        attributor = next((a for a in attributors if record.pid in a.trace.ranges.process), None)
        _add_rank(audit, record, attributor)
    stepped = [record.rank for record in records if record.steps]
    if len(stepped) > len(set(stepped)):
        audit.gaps.append(
            Gap(
                "Several processes trained as the same rank; only the last was judged.",
                "Audit one training run at a time, with the launcher's restarts turned off.",
            )
        )
    audit.gaps += [Gap(gap) for trace in traces for gap in trace.gaps]
    unseen = [module for record in trainers for module in record.unseen_modules]
    audit.add_remarks(unrecognised_kernels(audit, unseen))
    for table in ("requests", "recipes", "gaps", "notes"):
        setattr(audit, table, distinct(getattr(audit, table)))
    return audit


def training_processes(records: list[ProcessRecord]) -> list[ProcessRecord]:
    """One process for each rank. A launcher or a preprocessing script may multiply matrices too."""
    candidates = [record for record in records if record.steps or record.events["site"]]
    candidates.sort(key=lambda record: record.steps[0]["time"] if record.steps else 0)
    by_rank = {record.rank: record for record in candidates}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _add_declarations(audit: Audit, record: ProcessRecord) -> None:
    events, facts, run = record.events, record.facts, audit.run
    audit.requests += [Request(**event) for event in events["request"]]
    audit.recipes += [Recipe(**event) for event in events["recipe"]]
    audit.notes += [Note(**event) for event in events["note"]]
    audit.gaps += [Gap(f"Not everything was observed: {e['message']}.") for e in events["problem"]]
    run.gpu = run.gpu or facts.get("gpu")
    run.compute_capability = run.compute_capability or facts.get("compute_capability")
    run.world_size = max(run.world_size or 0, facts.get("world_size", 0)) or None
    run.versions |= facts.get("versions", {})
    run.settings |= facts.get("settings", {})


def _add_rank(audit: Audit, record: ProcessRecord, attributor: Attributor | None) -> None:
    events = record.events
    rank = Rank(record.rank, allocator_peak_bytes=record.facts.get("allocator_peak_bytes"))
    audit.ranks.append(rank)
    timings = {event["step"]: event for event in events["timing"]}
    for step in record.steps:
        timing = timings.get(step["step"], {})
        duration, loss = timing.get("duration_us"), timing.get("loss")
        audit.steps.append(Step(rank.rank, step["step"], step["phase"], duration, loss))
    audit.attention += [
        Attention(rank.rank, e["pass"], e["fp8"], e["requested"]) for e in events["attention"]
    ]
    if attributor is None:
        audit.gaps.append(
            Gap(f"The profiler recorded nothing of rank {rank.rank}.", "Run `fp4audit doctor`.")
        )
        return
    step_ends = attributor.step_ends(record.pid)
    measured = [step for step in record.measured_steps if {step - 1, step} <= step_ends.keys()]
    window = (step_ends[measured[0] - 1], step_ends[measured[-1]]) if measured else None
    if record.measured_steps and not measured:
        audit.gaps.append(Gap(f"The trace holds none of rank {rank.rank}'s measured steps."))
    found = attributor.attribute(record.pid, window)
    rank.steps = len(measured)
    _add_kernels(audit, rank, attributor, found)
    layers = _layers(record)
    names = {number: layer.module for number, layer in layers.items()}
    gemms = gemm_rows(record, names, attributor, found)
    audit.gemms += gemms
    in_window = {gemm.module for gemm in gemms}
    audit.layers += [layer for layer in layers.values() if layer.module in in_window]
    if len(found.kernels):
        audit.gaps += _lost_calls(record, found)


def _add_kernels(audit: Audit, rank: Rank, attributor: Attributor, found: Attribution) -> None:
    if not len(found.kernels):
        return
    trace = attributor.trace
    start, end = trace.kernels.start[found.kernels], trace.kernels.end[found.kernels]
    rank.window_us = float(end.max() - start.min()) / NS_PER_US
    rank.busy_us = busy_us(start, end)
    audit.kernels += kernel_totals(trace, attributor.classes, found.kernels, found.roles, rank.rank)


def _layers(record: ProcessRecord) -> dict[int, Layer]:
    gradients = dict(pair for event in record.events["gradients"] for pair in event["states"])
    known = {column.name for column in fields(Layer)}
    layers = {}
    for event in record.events["layer"]:
        facts: dict[str, Any] = {key: value for key, value in event.items() if key in known}
        layers[event["id"]] = replace(
            Layer(record.rank, **facts), gradient=gradients.get(event["id"])
        )
    return layers


def _lost_calls(record: ProcessRecord, found: Attribution) -> list[Gap]:
    # A call that is being captured launches nothing, and one on the CPU never will.
    launching = {s["id"] for s in record.events["site"] if s["on_gpu"] and not s["captured"]}
    made = sum(count for site, count in found.launches.items() if site in launching)
    lost = made - sum(call.site in launching for call in found.calls)
    if lost <= made * _MOST_CALLS_WITHOUT_KERNELS:
        return []
    message = f"The trace has no kernel for {lost} of rank {record.rank}'s {made} GEMM calls."
    return [Gap(message, "Run `fp4audit doctor`, or measure fewer --steps.")]
