"""Samples memory, clocks and throttling while a job runs."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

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

    def __init__(self) -> None:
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
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            self._devices = {pynvml.nvmlDeviceGetUUID(h).removeprefix("GPU-"): h for h in handles}
        except pynvml.NVMLError as error:
            self.problem = f"NVML: {error}"
        if not self._devices:
            self.problem = self.problem or "NVML lists no device"
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(timeout=5)
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

    def _run(self) -> None:
        while not self._stop.wait(_INTERVAL_S):
            self.readings += [_read(uuid, handle) for uuid, handle in self._devices.items()]


def _read(uuid: str, handle: object) -> Reading:
    def ask(query: Callable[..., Any], *args: int) -> Any:
        # Virtual and partitioned GPUs answer only some queries.
        with suppress(pynvml.NVMLError):
            return query(handle, *args)

    processes = ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
    memory, milliwatts = ask(pynvml.nvmlDeviceGetMemoryInfo), ask(pynvml.nvmlDeviceGetPowerUsage)
    reasons = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
    return Reading(
        time.time(),
        uuid,
        {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory},
        memory.used if memory else None,
        ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
        milliwatts / 1000 if milliwatts else None,
        ",".join(sorted({name for bit, name in _THROTTLE_BITS.items() if reasons & bit})),
    )
