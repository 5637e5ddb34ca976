"""What the probe sees of the host and of GEMMs' outputs, in real jobs on the CPU."""

from dataclasses import replace

import pytest
from scripts import CHECK, gaps_beside_the_gpu, training
from support import JOBS, fp4audit, needs_nsys, needs_torch

from fp4audit.attribution.calls import Attributor
from fp4audit.attribution.idle import idle_times
from fp4audit.audit import store
from fp4audit.capture.run_folder import MANIFEST
from fp4audit.kernels.classifier import Classifier
from fp4audit.probe import events
from fp4audit.readers.run_folder import RunFolder, read_trace
from fp4audit.readers.trace import Kernels

pytestmark = needs_torch
JOB = JOBS / "busy_host.py"
KEEP = ("--keep-trace", "--save", "run.fp4audit")


def line_of(comment):
    lines = enumerate(JOB.read_text().splitlines(), start=1)
    return next(f"{JOB.name}:{number}" for number, line in lines if line.endswith(f"# {comment}"))


def kept_run(folder):
    (manifest,) = folder.rglob(MANIFEST)
    return RunFolder(manifest.parent)


def with_kernels(trace, pid):
    """Constructed: a kernel for as long as each GEMM ran on the CPU."""
    start, end = Attributor(trace, Classifier()).spans_of("gemm", pid)
    zeros = 0 * start
    kernels = Kernels(zeros, zeros + pid, start, end, start, zeros, start)
    return replace(trace, kernel_names=["gemm"], kernels=kernels)


@pytest.mark.parametrize("profiler", ["torch", pytest.param("nsys", marks=needs_nsys)])
def test_the_host_is_seen_at_its_lines_in_the_traced_steps_alone(tmp_path, profiler):
    result = fp4audit(
        *CHECK, "--profiler", profiler, "--no-numerics", "--steps", "3", *KEEP, JOB, cwd=tmp_path
    )

    run = kept_run(tmp_path)
    (record,) = (each for each in run.records if each.steps)
    seen = record.of(events.HostWork)
    assert {(each.kind, each.source) for each in seen} >= {
        (events.LOADING, line_of("in the dataset")),
        (events.OTHER_WORK, line_of("in a generator")),
        (events.COLLECTING, line_of("asked for")),
    }
    assert {each.source for each in seen if each.kind == events.COLLECTING} <= {
        line_of("asked for"),
        None,
    }
    assert {record.window_of(each) for each in seen} == {1}
    attributor = Attributor(with_kernels(read_trace(*run.trace_files()), record.pid), Classifier())
    lines = {row.cause: row.source for row in idle_times(record, attributor, record.measured_steps)}
    assert lines["data-loading"] == line_of("in the dataset")
    assert lines["other-work"] == line_of("in a generator")
    assert lines["garbage-collection"] == line_of("asked for")
    states = [line.split()[1:] for line in result.stderr.splitlines() if line.startswith("state")]
    graphs, more_threads, callbacks = zip(*states, strict=True)
    assert (set(graphs), set(more_threads), callbacks[-1]) == ({"1"}, {"0"}, callbacks[0])
    assert gaps_beside_the_gpu(result) == []


SCALED = """
a, one = torch.ones(32, 32).to(torch.float8_e4m3fn), torch.ones(())
def scaled():
    torch._scaled_mm(a, a.T, one, one, out_dtype=torch.float32)
    torch._scaled_mm(a[:16], a.T, one, one, out_dtype=torch.bfloat16)
"""


def test_a_kept_run_has_its_gemms_output_types_and_remembers_its_expect(tmp_path):
    script = training(tmp_path, before=SCALED, each_step="scaled()")
    fp4audit(*CHECK, "--expect", "mxfp8", "--no-numerics", *KEEP, script, cwd=tmp_path)

    run = kept_run(tmp_path)
    requested = [
        fp4audit("report", "--format", "json", *given, cwd=tmp_path).json["requested"]
        for given in (["run.fp4audit"], [run.path], ["--expect", "bf16", run.path])
    ]

    assert requested == ["mxfp8", "mxfp8", "bf16"]
    sites = [site for record in run.records for site in record.of(events.Site)]
    low = {(site.m, site.output_type) for site in sites if site.precision == "fp8"}
    assert low == {(32, "fp32"), (16, "bf16")}
    gemms = store.load(tmp_path / "run.fp4audit").gemms
    assert {gemm.output_type for gemm in gemms if gemm.dispatched == "fp32"} == {"fp32"}
