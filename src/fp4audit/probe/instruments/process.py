"""Facts about the process: its rank, GPU, library versions and precision settings."""

import functools
import os
import platform
import re
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from ..events import INSPECTED, Process
from ..instrument import Instrument, Step, Window
from ..plan import RANK_VARIABLES
from ..record import Record

P = ParamSpec("P")
T = TypeVar("T")
# With the names of the launch, the only part of the environment that is ever recorded.
PRECISION_SETTINGS = re.compile(
    r"NVTE_(BACKWARD_OVERRIDE|(NVFP4|FP8|DPA)_\w+|(FLASH|FUSED|UNFUSED)_ATTN|DISABLE_NVRTC"
    r"|CUTEDSL_FUSED_GROUPED_MLP|DISABLE_CUTEDSL_WGRAD_FUSED_GROUPED_MLP"
    r"|ALLOW_NONDETERMINISTIC_ALGO|NORM_FWD_USE_CUDNN|USE_CUTLASS_GROUPED_GEMM|UnfusedDPA_\w+)"
    r"|ACCELERATE_(MIXED_PRECISION|FP8_(BACKEND|FORMAT))|NVIDIA_TF32_OVERRIDE"
)


class JobsGpu:
    """Where the job multiplies. A script may move its model to a GPU and never make it current."""

    index: int | None = None  # of the latest GEMM; None for the current device


def on_jobs_gpu(function: Callable[P, T]) -> Callable[P, T]:
    """For the probe's own calls of `torch.cuda`, which go to the current device."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        index = JobsGpu.index
        if index is None or not torch.cuda.is_initialized() or index == torch.cuda.current_device():
            return function(*args, **kwargs)
        with torch.cuda.device(index):
            return function(*args, **kwargs)

    return call


class ProcessFacts(Instrument):
    def __init__(self, record: Record, frameworks: list[str]) -> None:
        super().__init__(record)
        self._libraries = ["torch", "transformer_engine", *frameworks]
        self.earlier_peak = 0
        self._peak_before_inspection: int | None = None

    @on_jobs_gpu
    def peak(self) -> int:
        return max(self.earlier_peak, int(torch.cuda.max_memory_allocated()))

    def before_peak_reset(self, *_: object) -> None:
        self.earlier_peak = self.peak()

    def begin(self) -> None:
        self.flush()

    def flush(self) -> None:
        process = _describe(self._libraries)
        if process.allocator_peak_bytes is not None:
            process.allocator_peak_bytes = self._peak_before_inspection or self.peak()
        self.record.write(process)
        self.record.announce_if_alone(process.world_size)

    def attach(self, window: Window, step: Step) -> None:
        # What the probe's own looks at the numbers take is not the job's.
        if window.phase == INSPECTED and torch.cuda.is_initialized():
            self._peak_before_inspection = self.peak()


class PeakShield(Instrument):
    """Keeps what the probe allocates in a step out of the peak of the job's later ones."""

    def __init__(self, record: Record, facts: ProcessFacts) -> None:
        super().__init__(record)
        self._facts = facts
        self._peak: int | None = None
        # No later step would show the memory of a graph.
        self.hooks.observe(torch.cuda.CUDAGraph, "capture_begin", self._keep_peak)

    def attach(self, window: Window, step: Step) -> None:
        self._peak = self._facts.peak() if torch.cuda.is_initialized() else None

    def detach(self) -> None:
        if self._peak is not None:
            torch.cuda.reset_peak_memory_stats()
            self._facts.earlier_peak = self._peak

    def _keep_peak(self, *_: object, **__: object) -> None:
        self._peak = None


def _describe(libraries: list[str]) -> Process:
    # vars(), because a lazy module would import things to answer getattr.
    versions = {
        name: vars(sys.modules[name]).get("__version__")
        for name in libraries
        if name in sys.modules
    }
    versions |= {"python": platform.python_version(), "cuda": torch.version.cuda}
    process = Process(
        *rank_and_world_size(),
        versions={name: str(version) for name, version in versions.items() if version},
        settings={k: v for k, v in os.environ.items() if PRECISION_SETTINGS.fullmatch(k)},
    )
    process.settings |= _launch()
    if torch.cuda.is_initialized():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        process.gpu, process.gpu_uuid = gpu.name, str(getattr(gpu, "uuid", ""))
        process.compute_capability = f"{gpu.major}.{gpu.minor}"
        process.gpu_bytes = gpu.total_memory
        process.allocator_peak_bytes = torch.cuda.max_memory_allocated()
    return process


def _launch() -> dict[str, str]:
    """What Slurm and torchrun give to all ranks of one launch alike."""
    names = []
    if "SLURM_JOB_ID" in os.environ:
        names += ["SLURM_JOB_ID", "SLURM_RESTART_COUNT"]
        # A job may be started by one srun for each node.
        if os.environ.get("SLURM_STEP_NUM_TASKS") != "1":
            names.append("SLURM_STEP_ID")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        names += ["TORCHELASTIC_RUN_ID", "MASTER_PORT"]
    return {name: os.environ[name] for name in names if name in os.environ}


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    for rank, world_size in RANK_VARIABLES:
        if os.environ.get(rank, "").isdigit() and os.environ.get(world_size, "").isdigit():
            return int(os.environ[rank]), int(os.environ[world_size])
    return 0, 1
