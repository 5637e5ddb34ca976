"""Gives each rank the NVML readings of its GPU."""

from itertools import groupby

from fp4audit.audit.model import Audit, Sample
from fp4audit.capture.run_folder import Manifest, Reading
from fp4audit.probe.events import WARMUP, Finished
from fp4audit.readers.run_folder import ProcessRecord

_MOST_SAMPLES_OF_A_PHASE = 40


def add_samples(audit: Audit, trainers: list[ProcessRecord], manifest: Manifest) -> None:
    for rank, record in zip(audit.ranks, trainers, strict=True):
        steps = record.steps
        has_finished = bool(record.of(Finished))
        # After the last step, the probe's own reference timings use the GPU.
        until = steps[-1].time if steps and has_finished else float("inf")
        samples = [
            Sample(
                rank.rank,
                round(reading.time - manifest.started, 2),
                next((step.phase for step in steps if reading.time <= step.time), WARMUP),
                _process_bytes(reading, record.pid),
                reading.device_bytes,
                reading.sm_mhz,
                reading.watts,
                reading.throttled,
            )
            for reading in manifest.readings
            if reading.gpu_uuid == record.process.gpu_uuid and reading.time <= until
        ]
        peak = max((sample.process_bytes or 0 for sample in samples), default=0)
        rank.nvml_peak_bytes = peak or None
        for _, group in groupby(samples, key=lambda sample: sample.phase):
            own = list(group)
            # Thinned from the end, where the steps are.
            audit.samples += own[:: -(len(own) // _MOST_SAMPLES_OF_A_PHASE + 1)][::-1]


def _process_bytes(reading: Reading, pid: int) -> int | None:
    # In a container NVML reports the host's pids; a GPU's only process is the job all the same.
    if len(reading.bytes_by_pid) == 1 and pid not in reading.bytes_by_pid:
        return next(iter(reading.bytes_by_pid.values()))
    return reading.bytes_by_pid.get(pid)
