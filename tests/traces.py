"""Finds the recorded traces, and constructs small ones."""

import json
import lzma
from collections import Counter

import pytest
from support import ROOT, fp4audit

FOLDERS = (ROOT / "tests" / "data" / "traces", ROOT.parent / "shared" / "traces")
FP8 = "nvjet_sm90_qqtst_128x128_128x6_2x1_v_bz_TNT"
BF16 = "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT"
MAIN, AUTOGRAD = 1, 2


def recorded(name):
    """A real recording, as it is stored. Those of other projects are not in the repository."""
    for folder in FOLDERS:
        for path in (folder / name, folder / f"{name}.xz"):
            if path.exists():
                return path
    pytest.skip(f"{name} is not part of the repository")


def contents(name):
    path = recorded(name)
    return lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()


def export_of(name, folder):
    return write(folder / f"{name}.sqlite", contents(f"{name}.sqlite"))


def write(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def report(*arguments, **options):
    return fp4audit("report", "--format", "json", *arguments, **options)


def calls(result, *keys):
    """GEMM calls by these keys of a report's rows; by precision if none is given."""
    counts = Counter()
    for gemm in result.json["gemms"]:
        values = tuple(gemm[key] for key in keys or ["executed"])
        counts[values if len(values) > 1 else values[0]] += gemm["calls"]
    return dict(counts)


class ConstructedKineto:
    """A constructed trace of PyTorch's profiler. Times are microseconds."""

    def __init__(self, pid=100, **header):
        self.pid, self.header, self.events, self.now, self.ids = pid, header, [], 0, 0

    def kernel(self, name, duration=10, inside=(), thread=MAIN):
        """Launch a kernel inside ranges of its own, the outermost first."""
        if inside:
            with self.range(inside[0], thread):
                return self.kernel(name, duration, inside[1:], thread)
        self.ids += 1
        ids = {"correlation": self.ids}
        self._add("cuda_runtime", "cudaLaunchKernel", self.pid, thread, self.now, 1, ids)
        self._add("kernel", name, 0, 7, self.now + 1, duration, ids)
        self.now += duration + 1
        return self

    def range(self, name, thread=MAIN, category="user_annotation", **arguments):
        return _Range(self, (category, name, self.pid, thread), arguments)

    def operator(self, name, sizes=None, types=None, thread=MAIN):
        arguments = {"Input Dims": sizes, "Input type": types} if sizes else {}
        return self.range(name, thread, "cpu_op", **arguments)

    def text(self):
        return json.dumps({"schemaVersion": 1, "traceEvents": self.events, **self.header})

    def save(self, folder, name="constructed.json"):
        return write(folder / name, self.text())

    def _add(self, *values):
        keys = ("cat", "name", "pid", "tid", "ts", "dur", "args")
        self.events.append({"ph": "X", **dict(zip(keys, values, strict=True))})


class _Range:
    def __init__(self, trace, identity, arguments):
        self.trace, self.identity, self.arguments = trace, identity, arguments

    def __enter__(self):
        self.start = self.trace.now
        self.trace.now += 1

    def __exit__(self, *exception):
        self.trace.now += 1
        self.trace._add(*self.identity, self.start, self.trace.now - self.start, self.arguments)
