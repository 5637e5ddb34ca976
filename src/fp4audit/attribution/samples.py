"""Gives each rank the NVML readings of its GPU."""

from bisect import bisect
from itertools import groupby

from fp4audit.attribution.calls import Attributor
from fp4audit.audit.model import Audit, Sample
from fp4audit.capture.run_folder import Manifest, Reading
from fp4audit.probe.events import MEASURED, UNTRACED, WARMUP, Finished, Reference, Step
from fp4audit.readers.run_folder import ProcessRecord

_MOST_SAMPLES_OF_A_PHASE = 40


def add_samples(
    audit: Audit, trainers: list[ProcessRecord], manifest: Manifest, attributors: list[Attributor]
) -> None:
    # Only nsys sees the kernels of a process that does not train.
    whole_job = attributors[0] if attributors and manifest.plan.profiler == "nsys" else None
    for rank, record in zip(audit.ranks, trainers, strict=True):
        steps = record.steps
        has_finished = bool(record.of(Finished) or record.of(Reference))
        readings = [r for r in manifest.readings if r.gpu_uuid == record.process.gpu_uuid]
        pid = _pid_for_nvml(record, readings)
        rank.shares_gpu = _shares_gpu(record, trainers, readings, whole_job)
        # After the inspected step, the probe's own reference timings use the GPU.
        audited = [step for step in steps if step.count <= manifest.plan.total_steps]
        until = audited[-1].time if audited and has_finished else float("inf")
        samples = [
            Sample(
                rank.rank,
                round(reading.time - manifest.started, 2),
                next((step.phase for step in steps if reading.time <= step.time), WARMUP),
                reading.bytes_by_pid.get(pid),
                reading.device_bytes,
                reading.sm_mhz,
                reading.watts,
                reading.throttled,
            )
            for reading in readings
            if reading.time <= until
        ]
        peak = max((sample.process_bytes or 0 for sample in samples), default=0)
        rank.nvml_peak_bytes = peak or None
        for _, group in groupby(samples, key=lambda sample: sample.phase):
            own = list(group)
            # Thinned from the end, where the steps are.
            audit.samples += own[:: -(len(own) // _MOST_SAMPLES_OF_A_PHASE + 1)][::-1]


def _during(readings: list[Reading], steps: list[Step]) -> list[Reading]:
    """The readings around these steps, from the last before them to the first after them."""
    if not steps:
        return []
    times = [reading.time for reading in readings]
    first, last = (bisect(times, step.time) for step in (steps[0], steps[-1]))
    return readings[max(first - 1, 0) : last + 1]


def _pid_for_nvml(record: ProcessRecord, readings: list[Reading]) -> int:
    """The job's pid as NVML has it. In a container, that is the one pid that lasts all steps."""
    seen = [set(reading.bytes_by_pid) for reading in _during(readings, record.steps)[1:-1]]
    lasting = set.intersection(*seen) if seen else set()
    is_known = any(record.pid in reading.bytes_by_pid for reading in readings)
    return lasting.pop() if len(lasting) == 1 and not is_known else record.pid


def _shares_gpu(
    record: ProcessRecord,
    peers: list[ProcessRecord],
    readings: list[Reading],
    whole_job: Attributor | None,
) -> bool:
    uuid = record.process.gpu_uuid
    if uuid and any(peer is not record and peer.process.gpu_uuid == uuid for peer in peers):
        return True
    timed = [step for step in record.steps if step.phase in (MEASURED, UNTRACED)]
    crowded = [each for each in _during(readings, timed) if len(each.bytes_by_pid) > 1]
    # A checkpoint's worker, or a rank of another GPU, may hold a context here and never use it.
    own = {pid for reading in crowded for pid in reading.own_pids} - {record.pid}
    elsewhere = {peer.pid for peer in peers if peer.process.gpu_uuid}
    idle = own & elsewhere | _without_kernels(own, record, whole_job)
    return any(len(reading.bytes_by_pid.keys() - idle) > 1 for reading in crowded)


def _without_kernels(pids: set[int], record: ProcessRecord, job: Attributor | None) -> set[int]:
    """Those that the trace shows to have run no kernel after this rank's warm-up."""
    if not (pids and job and record.measured_steps):
        return set()
    began, kernels = (
        job.step_ends(record.pid).get(record.measured_steps[0] - 1, 0),
        job.trace.kernels,
    )
    launching = set(kernels.process[kernels.end >= began].tolist())
    return pids - launching if record.pid in launching else set()
