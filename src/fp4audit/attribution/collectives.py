"""The collectives of a probed process: counted by the probe, and timed by the trace."""

from dataclasses import replace

import numpy as np

from fp4audit.attribution.calls import Attributor
from fp4audit.attribution.traffic import Flow, Traffic
from fp4audit.audit.model import Collective
from fp4audit.probe import events
from fp4audit.readers.run_folder import ProcessRecord


def of_process(
    record: ProcessRecord,
    attributor: Attributor,
    traffic: Traffic,
    measured: list[int],
    span: tuple[int, int] | None,
) -> list[Collective]:
    """Sums up a process's collectives over the measured steps; without any, over all."""
    trace, flows = attributor.trace, _flows(record, measured)
    on_gpu, on_host = {}, {}
    for index, sites in attributor.collective_ranges(record.pid).items():
        served = [flows[site] for site in sites if site in flows]
        if any(flow.call.on_gpu for flow in served):
            on_gpu[index] = served
        elif span is None or span[0] <= trace.ranges.start[index] < span[1]:
            on_host[index] = served
    if on_host:
        traffic.add_host_time(list(on_host.values()), np.array(list(on_host)))
    rows = traffic.rows(record.rank, len(measured), flows.values(), on_gpu)
    number = next(map(record.window_of, record.of(events.Traffic)), None)
    return [replace(row, window=number) for row in rows]


def _flows(record: ProcessRecord, measured: list[int]) -> dict[int, Flow]:
    named = (layer for layer in record.of(events.Layer) if layer.module)
    modules: dict[int | None, str] = {layer.id: layer.module for layer in named}
    flows = {call.id: Flow(call, modules.get(call.layer)) for call in record.of(events.Collective)}
    for step in record.of(events.Traffic):
        if step.step in measured or not measured:
            for site in step.totals.keys() & flows.keys():
                calls, size = step.totals[site]
                flows[site].calls += calls
                flows[site].bytes += size
    return flows
