"""The two ways to trace a job, behind one interface: start, stop and named ranges."""

import os
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .folders import KINETO_SUFFIX
from .labels import CAPTURE_RANGE
from .plan import Plan


class Nsys:
    """Opens the range that nsys waits for. The script's own cudaProfilerStart has no effect."""

    def __init__(self) -> None:
        self._capture: Any = None
        builtin = torch.cuda.nvtx
        self.push, self.pop = builtin.range_push, builtin.range_pop
        self._start, self._end = builtin.range_start, builtin.range_end

    def on_first_gemm(self) -> None:
        with suppress(ImportError):
            import nvtx

            self.push, self.pop = nvtx.push_range, nvtx.pop_range
            self._start, self._end = nvtx.start_range, nvtx.end_range
        if torch.version.cuda:
            # The package registers each new label, which triples a range's cost.
            self.push, self.pop = torch._C._nvtx.rangePushA, torch._C._nvtx.rangePop
        # As early as this, because a CUDA graph's kernels are attributed where it was captured.
        self._capture = self._start(CAPTURE_RANGE)

    def on_first_step(self) -> None:
        pass

    def on_exit(self) -> None:
        pass

    def stop(self) -> None:
        if self._capture is not None:
            self._end(self._capture)
            self._capture = None


class Kineto:
    """Records with torch.profiler."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.session: Any = None
        self.stopped = self.has_seen_graphs = False
        self._open: dict[int, list[Any]] = defaultdict(list)  # each thread's ranges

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
        """End the trace, and have CUPTI leave: it would slow every later launch."""
        if self.session is None or self.has_seen_graphs:  # whose replays could then crash
            self.on_exit()
            return
        os.environ.setdefault("TEARDOWN_CUPTI", "1")
        self.on_exit()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # it leaves during the next call into CUDA

    def on_exit(self) -> None:
        session, self.session, self.stopped = self.session, None, True
        if session is not None:
            session.__exit__(None, None, None)
            session.export_chrome_trace(str(self._folder / f"{os.getpid()}{KINETO_SUFFIX}"))

    def push(self, label: str, /) -> None:
        handle = torch.autograd._record_function_with_args_enter(label)
        self._open[threading.get_ident()].append(handle)

    def pop(self) -> None:
        torch.autograd._record_function_with_args_exit(self._open[threading.get_ident()].pop())


class Untraced:
    def _nothing(self, *_: object) -> None:
        pass

    on_first_gemm = on_first_step = on_exit = stop = push = pop = _nothing


Profiler = Nsys | Kineto | Untraced


def make_profiler(plan: Plan) -> Profiler:
    if plan.preview:
        return Untraced()
    return Nsys() if plan.profiler == "nsys" else Kineto(Path(plan.folder))
