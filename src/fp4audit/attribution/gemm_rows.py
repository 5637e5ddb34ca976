"""Sums up a process's GEMM calls: one row for each layer, pass and precision."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fp4audit.attribution.calls import Attribution, Attributor, GemmCall
from fp4audit.attribution.sites import Sites
from fp4audit.attribution.timeline import busy_us
from fp4audit.audit.model import ROLES, Gemm, Layer
from fp4audit.precision import UNKNOWN, executed_precision
from fp4audit.probe.events import Instructions, Reference, Site
from fp4audit.readers.run_folder import ProcessRecord

_SLOW_PATH_TAGS = {"generic-cast", "unfused-hadamard"}


@dataclass
class _Row:
    sites: list[Site] = field(default_factory=list)  # one for each call
    calls: list[GemmCall] = field(default_factory=list)


def gemm_rows(
    record: ProcessRecord,
    layers: dict[int, Layer],
    measured: list[int],
    attributor: Attributor,
    found: Attribution,
) -> list[Gemm]:
    """Makes rows from the probe's record. The trace adds kernels and times, and any stray GEMM."""
    sites = Sites(record, layers)
    rows: dict[tuple[object, ...], _Row] = defaultdict(_Row)
    for call in found.calls:
        if site := sites.by_id.get(call.site):
            _, executed = _main_kernel(attributor, call)
            row = rows[sites.key(site), executed]
            row.sites.append(site)
            row.calls.append(call)
    executed_keys = {key for key, _ in rows}
    # The first format of run folders left the counting to the trace.
    for number, launches in (record.calls_in(measured) or found.launches).items():
        if (site := sites.by_id.get(number)) and (key := sites.key(site)) not in executed_keys:
            rows[key, None].sites += [site] * launches
    for site in sites.new_after_the_trace([row.sites[0] for row in rows.values()]):
        rows[sites.key(site), None].sites.append(site)
    communication = _Communication(attributor, found)
    gemms = []
    for row in sorted(rows.values(), key=lambda row: (row.sites[0].layer, row.sites[0].id)):
        site = row.sites[-1]
        gemm = _summarize(record, layers.get(site.layer), attributor, row)
        gemm.window = record.window_of(site)
        gemm.forward_only = sites.is_forward_only(site)
        gemm.may_train = gemm.forward_only and any(map(sites.may_train, row.sites))
        gemm.overlapped = site.overlapped or communication.overlaps(row.calls)
        if step := sites.changed_in(site):
            gemm.since_step = record.as_counted(step)
        gemms.append(gemm)
    stray = list(_stray_rows(record, attributor, found.stray_gemms))
    # torch.profiler does not tie a graph's kernels to their capture, so they look like strays.
    has_graphs = any(site.captured for site in sites.by_id.values())
    if has_graphs and not any(gemm.captured and gemm.kernel for gemm in gemms):
        stray = [replace(gemm, captured=True) for gemm in stray]
    return gemms + stray


class _Communication:
    def __init__(self, attributor: Attributor, found: Attribution) -> None:
        self._kernels = kernels = attributor.trace.kernels
        own = found.kernels[found.roles == ROLES.index("communication")]
        own = own[np.argsort(kernels.start[own])]
        self._start, self._reach = kernels.start[own], np.maximum.accumulate(kernels.end[own])

    def overlaps(self, calls: list[GemmCall]) -> bool:
        """Whether it ran in the middle of at least half of these, and so sets their median."""
        if not (calls and len(self._start)):
            return False
        first = [call.kernels[0] for call in calls]
        middle = (self._kernels.start[first] + self._kernels.end[first]) // 2
        latest = np.searchsorted(self._start, middle) - 1
        return bool(np.mean((latest >= 0) & (self._reach[latest] > middle)) >= 0.5)


def _main_kernel(attributor: Attributor, call: GemmCall) -> tuple[int, str]:
    """The kernel that did a call's multiplication, and the precision in its name."""
    kernels = attributor.trace.kernels

    def weight(kernel: int) -> tuple[bool, int]:
        return attributor.class_of(kernel).is_gemm, int(kernels.end[kernel] - kernels.start[kernel])

    main = max(call.kernels, key=weight)
    return main, attributor.class_of(main).precision or UNKNOWN


def _summarize(
    record: ProcessRecord, layer: Layer | None, attributor: Attributor, row: _Row
) -> Gemm:
    site = row.sites[-1]
    gemm = Gemm(record.rank, layer.module if layer else None, site.pass_, UNKNOWN, len(row.sites))
    gemm.m, gemm.k, gemm.n = site.m, site.k, site.n
    if row.sites.count(site) < gemm.calls:
        shapes = ((each.m, each.k, each.n) for each in row.sites)
        gemm.m, gemm.k, gemm.n = (round(statistics.fmean(x)) for x in zip(*shapes, strict=True))
    gemm.groups, gemm.operands, gemm.scaling = site.groups, site.operands, site.scaling
    gemm.backend, gemm.source, gemm.lacks = site.backend, site.source, site.lacks
    gemm.recomputed, gemm.captured = site.recomputed, site.captured
    gemm.evaluating, gemm.untraced = site.evaluating, site.untraced
    gemm.dispatched, gemm.output_type = site.precision, site.output_type
    gemm.autocast, gemm.recipe, gemm.autocast_source, gemm.backward_override = site.scope[:4]
    if row.calls:
        _add_kernel(gemm, attributor, row.calls)
        _add_times(gemm, attributor, row, len(record.measured_steps))
        gemm.bf16_us = _reference(record, gemm, quantized=False)
        gemm.quantized_us = _reference(record, gemm, quantized=True)
    elif site.untraced and site.on_gpu:
        gemm.executed, gemm.inferred = executed_precision(UNKNOWN, site.precision)
    return gemm


def _add_kernel(gemm: Gemm, attributor: Attributor, calls: list[GemmCall]) -> None:
    trace = attributor.trace
    kernels = trace.kernels
    mains = [_main_kernel(attributor, call) for call in calls]
    name, _ = Counter(int(kernels.name[kernel]) for kernel, _ in mains).most_common(1)[0]
    gemm.kernel, named = trace.kernel_names[name], mains[0][1]
    gemm.executed, gemm.inferred = executed_precision(named, gemm.dispatched, gemm.scaling)
    if gemm.backend == "triton":  # read from its instructions, whatever its author called it
        gemm.executed, gemm.inferred = gemm.dispatched or UNKNOWN, False
    gemm.scaling = gemm.scaling or attributor.classes[name].scaling
    casts = (kernel for call in calls for kernel in call.casts)
    gemm.weight_casts = sum(call.cast_weight for call in calls)
    slow = (kernel for kernel in casts if attributor.class_of(kernel).tags & _SLOW_PATH_TAGS)
    gemm.slow_cast = next((trace.kernel_names[int(kernels.name[kernel])] for kernel in slow), None)


def _add_times(gemm: Gemm, attributor: Attributor, row: _Row, steps: int) -> None:
    kernels = attributor.trace.kernels

    def time_of(indices: list[int]) -> float:
        return busy_us(kernels.start[indices], kernels.end[indices])

    # Scaled to the mean shape, so that a changing token count does not pass for noise.
    work = np.array([site.m * site.k * site.n for site in row.sites], dtype=float)
    times = np.array([time_of(call.kernels) for call in row.calls]) * work.mean() / work
    low, median, high = np.percentile(times, (25, 50, 75)).tolist()
    gemm.gemm_us, gemm.spread_us = round(median, 2), round(high - low, 2)
    # The mean within a step, because a cached weight is cast in only one of its calls.
    casts = np.array([time_of(call.casts) for call in row.calls])
    by_step = np.array_split(casts, min(steps, len(casts)) or 1)
    gemm.quantize_us = round(statistics.median(float(step.mean()) for step in by_step), 2)


def _reference(record: ProcessRecord, gemm: Gemm, quantized: bool) -> float | None:
    for timed in record.of(Reference) if gemm.groups == 1 else []:
        time = timed.pass_us.get(gemm.base_pass)
        if time and (timed.shape, timed.quantized) == (gemm.forward_shape, quantized):
            return round(time, 2)
    return None


def _stray_rows(record: ProcessRecord, attributor: Attributor, stray: list[int]) -> Iterator[Gemm]:
    kernels = attributor.trace.kernels
    compiled: dict[str, str] = {}
    for each in record.of(Instructions):
        if each.precision:
            is_unanimous = compiled.get(each.kernel, each.precision) == each.precision
            compiled[each.kernel] = each.precision if is_unanimous else UNKNOWN
    by_name: dict[int, list[int]] = defaultdict(list)
    for kernel in stray:
        by_name[int(kernels.name[kernel])].append(kernel)
    for name, members in by_name.items():
        named = attributor.classes[name]
        precision = compiled.get(attributor.trace.kernel_names[name], named.precision)
        gemm = Gemm(record.rank, None, "unknown", precision or UNKNOWN, len(members))
        gemm.dispatched = compiled.get(attributor.trace.kernel_names[name])
        gemm.kernel, gemm.scaling = attributor.trace.kernel_names[name], named.scaling
        gemm.gemm_us = round(busy_us(kernels.start[members], kernels.end[members]) / gemm.calls, 2)
        yield gemm
