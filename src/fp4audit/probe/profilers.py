"""The two ways to trace a job, behind one interface: start, stop and named ranges."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch

from .protocol import CAPTURE_RANGE, KINETO_SUFFIX, Plan


class Profiler(Protocol):
    def on_first_gemm(self) -> None: ...

    def on_first_step(self) -> None: ...

    def stop(self) -> None: ...

    def open_range(self, label: str) -> Callable[[], Any]:
        """Open a range on this thread and return the function that closes it."""


class Nsys:
    """Opens the range that nsys waits for. The script's own cudaProfilerStart has no effect."""

    def __init__(self) -> None:
        self._capture: Any = None

    def on_first_gemm(self) -> None:
        builtin = torch.cuda.nvtx
        self._push, self._pop = builtin.range_push, builtin.range_pop
        start, self._end = builtin.range_start, builtin.range_end
        with suppress(ImportError):
            import nvtx

            start, self._end = nvtx.start_range, nvtx.end_range
            # It registers each new label, which triples a range's cost. A CPU torch has no NVTX.
            if not torch.version.cuda:
                self._push, self._pop = nvtx.push_range, nvtx.pop_range
        # As early as this, because a CUDA graph's kernels are attributed where it was captured.
        self._capture = start(CAPTURE_RANGE)

    def on_first_step(self) -> None:
        pass

    def stop(self) -> None:
        if self._capture is not None:
            self._end(self._capture)
            self._capture = None

    def open_range(self, label: str) -> Callable[[], Any]:
        self._push(label)
        return self._pop  # type: ignore[no-any-return]


class Kineto:
    """Records with torch.profiler."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.session: Any = None
        self.stopped = False

    def on_first_gemm(self) -> None:
        pass

    def on_first_step(self) -> None:
        # Its state is thread-local, and would be lost if it were set inside an operator.
        if not self.stopped:
            self.session = torch.autograd.profiler.profile(
                use_kineto=True, use_device="cuda" if torch.cuda.is_initialized() else None
            )
            self.session.__enter__()

    def stop(self) -> None:
        session, self.session, self.stopped = self.session, None, True
        if session is not None:
            session.__exit__(None, None, None)
            session.export_chrome_trace(str(self._folder / f"{os.getpid()}{KINETO_SUFFIX}"))

    def open_range(self, label: str) -> Callable[[], Any]:
        handle = torch.autograd._record_function_with_args_enter(label)
        return functools.partial(torch.autograd._record_function_with_args_exit, handle)


def make_profiler(plan: Plan) -> Profiler:
    return Nsys() if plan.profiler == "nsys" else Kineto(Path(plan.folder))
