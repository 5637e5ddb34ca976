"""Samples memory, clocks and throttling while a job runs."""

import os
import threading
import time
from collections.abc import Container
from contextlib import suppress
from typing import Any

import psutil
import pynvml

from fp4audit.capture.processes import ancestors
from fp4audit.capture.run_folder import Reading

# A reading holds up the job's own calls into the driver.
_INTERVAL_S = 0.2
# NVML's clock event reasons; the others mean an idle GPU or a setting.
_THROTTLE_BITS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "thermal",
    0x40: "thermal",
    0x80: "power brake",
}


class Sampler:
    """Reads NVML in a thread, as a context manager. `problem` says why there are no readings."""

    def __init__(self, wanted: Container[str]) -> None:
        self._wanted = wanted  # the UUIDs of the job's GPUs, as they become known
        self.readings: list[Reading] = []
        self.problem: str | None = None
        self.driver: str | None = None
        self._devices: dict[str, object] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Sampler":
        try:
            pynvml.nvmlInit()
            self.driver = pynvml.nvmlSystemGetDriverVersion()
            for index in range(pynvml.nvmlDeviceGetCount()):
                # The count includes GPUs that this process may not use.
                with suppress(pynvml.NVMLError):
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    self._devices[pynvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-")] = handle
        except pynvml.NVMLError as error:
            self.problem = f"NVML: {error}"
        if not self._devices:
            self.problem = self.problem or "NVML lists no device that may be used"
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(timeout=5)
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

    def _run(self) -> None:
        while not self._stop.wait(_INTERVAL_S):
            self.readings += [_read(u, h) for u, h in self._devices.items() if u in self._wanted]


def _read(uuid: str, handle: object) -> Reading:
    def ask(name: str, *args: int) -> Any:
        # Virtual and partitioned GPUs answer only some queries, and releases drop old names.
        query = getattr(pynvml, f"nvmlDeviceGet{name}", None)
        with suppress(pynvml.NVMLError):
            return query(handle, *args) if query else None

    processes = ask("ComputeRunningProcesses") or []
    memory, milliwatts = ask("MemoryInfo"), ask("PowerUsage")
    if (reasons := ask("CurrentClocksEventReasons")) is None:
        reasons = ask("CurrentClocksThrottleReasons") or 0
    return Reading(
        time.time(),
        uuid,
        {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory},
        memory.used if memory else None,
        ask("ClockInfo", pynvml.NVML_CLOCK_SM),
        milliwatts / 1000 if milliwatts else None,
        ",".join(sorted({name for bit, name in _THROTTLE_BITS.items() if reasons & bit})),
        [process.pid for process in processes if len(processes) > 1 and _is_of_job(process.pid)],
    )


def _is_of_job(pid: int) -> bool:
    with suppress(psutil.Error):
        return any(each.pid == os.getpid() for each in ancestors(psutil.Process(pid)))
    return False
