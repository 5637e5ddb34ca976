"""The tables that people paste into bug reports: `nsys stats` as text, and torch.profiler's."""

import re
import subprocess

import pytest
from support import ROOT, needs_nsys
from traces import BF16, FP8, ConstructedKineto, calls, contents, export_of, report, write

from fp4audit.capture.nsys import find_nsys

NSYS, TORCH = "te_fp8_one_layer_bf16.kern_sum.txt", "te_fp8_one_layer_bf16.torch_table.txt"
IN_FAULTY = {"fp8": 432, "bf16": 180}
HEADER = (
    "Name  Self CPU %  Self CPU  CPU total %  CPU total  CPU time avg  Self CUDA  Self CUDA %  "
    "CUDA total  CUDA time avg  # of Calls\n"
)


def text_of(name):
    return (ROOT / "tests" / "data" / "tables" / name).read_text(encoding="utf-8")


def constructed_table(rows, total):
    """Rows are a name, microseconds on the device, and microseconds on the host."""
    lines = (
        f"{name[:52] + ('...' if len(name) > 51 else '')}  0.00%  {host:.3f}us  0.00%  "
        f"{host:.3f}us  {host:.3f}us  {time:.3f}us  {time / total:.2%}  "
        f"{time:.3f}us  {time:.3f}us  1\n"
        for name, time, host in rows
    )
    return f"{HEADER}{''.join(lines)}Self CUDA time total: {total:.3f}us\n"


PASTED = {
    "as printed": str,
    "in a fence": lambda text: f"It is slow:\n```\n{text}\n```\n2 more runs were the same.",
    "quoted": lambda text: re.sub("(?m)^", "> ", text),
    "by a launcher": lambda text: re.sub("(?m)^", "[default0]:", text),
    "spaces collapsed": lambda text: re.sub(" +", " ", text).strip(),
    "no-break spaces": lambda text: text.replace("  ", "\xa0 "),
    "in colour": lambda text: re.sub("(?m)^(.+)$", "\x1b[32m\\1\x1b[0m", text),
    "after a long log": lambda text: "step 1 loss 2.0\n" * 9000 + text,
    "on Windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
}


@pytest.mark.parametrize("change", PASTED)
@pytest.mark.parametrize("name", [NSYS, TORCH])
def test_a_table_gives_what_its_trace_gives(tmp_path, name, change):
    result = report(write(tmp_path / "pasted", PASTED[change](text_of(name))))

    assert (result.code, calls(result), result.json["gaps"]) == (1, IN_FAULTY, [])
    assert result.json["step_budget_us"]["gemm"] == pytest.approx(537_000, rel=1e-3)


@needs_nsys
@pytest.mark.parametrize(
    "options",
    [
        "-r nvtx_sum,cuda_api_sum,cuda_gpu_kern_sum,cuda_gpu_mem_time_sum,cuda_gpu_mem_size_sum",
        "-r cuda_gpu_kern_sum --format table --timeunit ms",
        "-r cuda_gpu_kern_gb_sum",
        "-r cuda_gpu_sum",
    ],
)
def test_what_the_installed_nsys_prints(tmp_path, options):
    export = export_of("te_fp8_healthy", tmp_path)
    printed = subprocess.check_output([find_nsys(), "stats", *options.split(), export])

    result = report("--expect", "fp8", write(tmp_path / "stats.txt", printed))

    assert (result.code, calls(result)) == (0, {"fp8": 576, "bf16": 36})


@pytest.mark.parametrize(("name", "lines"), [(NSYS, 8), (TORCH, 7)])
def test_the_first_rows_alone_cannot_pass(tmp_path, name, lines):
    first_rows = "\n".join(text_of(name).splitlines()[:lines])

    result = report(write(tmp_path / "head.txt", first_rows))

    assert (result.code, set(calls(result))) == (3, {"fp8"})
    assert "missing" in result.gaps


def test_operators_annotations_and_copies_are_no_kernels(tmp_path):
    rows = [("ProfilerStep*", 100, 0), ("fp8_gemm", 90, 0), ("fp8_gemm", 0, 5), (FP8, 90, 0)]
    rows += [("aten::mm", 90, 7), ("Memcpy HtoD (Pageable -> Device)", 10, 0)]

    result = report(write(tmp_path / "table", constructed_table(rows, 100)))

    assert (result.code, calls(result, "kernel")) == (0, {FP8: 1})


def test_an_annotation_that_reads_as_a_kernel_rules_out_a_pass(tmp_path):
    table = constructed_table([("fp8_gemm", 900, 0), (FP8, 50, 0), (BF16, 50, 0)], 100)

    assert "some are no kernels" in report(write(tmp_path / "table", table)).gaps


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("void cutlass::device_kernel<at::cuda::detail::enable_3x_kernel_for_sm9x<Gemm>>", 3),
        ("void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>>", 0),
    ],
)
def test_a_cut_name_rules_out_a_pass_only_if_it_may_be_a_gemm(tmp_path, name, code):
    table = constructed_table([(FP8, 90, 0), (name, 10, 0)], 100)

    result = report(write(tmp_path / "table", table))

    assert result.code == code
    assert ("max_name_column_width" in " ".join(result.json["notes"])) == bool(code)


def test_each_ranks_table_is_judged(tmp_path):
    tables = [constructed_table([(name, 100, 0)], 100) for name in (FP8, BF16)]

    result = report(write(tmp_path / "job.out", "".join(tables)))

    assert [finding["ranks"] for finding in result.findings("precision-fallback")] == [[1]]


@pytest.mark.parametrize(("listed", "code"), [(FP8, 0), (BF16, 1)])
def test_the_first_rows_beside_their_own_trace_are_no_other_rank(tmp_path, listed, code):
    ConstructedKineto().kernel(FP8, 50).kernel("softmax_kernel", 50).save(tmp_path)
    write(tmp_path / "job.out", constructed_table([(listed, 50, 0)], 100))

    assert report(tmp_path).code == code


def test_a_table_does_not_hide_the_log_around_it(tmp_path):
    log = contents("te_fp8_one_layer_bf16.cublaslt.log").decode()
    table = constructed_table([(FP8, 100, 0)], 100)

    assert "job.out has" in report(write(tmp_path / "job.out", table + log)).gaps


def test_a_wrapped_row_is_refused(tmp_path):
    wrapped = re.sub("(?m)^(.{130})", "\\1\n", text_of(TORCH).split("\n", 3)[3])

    result = report(write(tmp_path / "wrapped", HEADER + wrapped))

    assert (result.code, "cut short or wrapped" in result.stderr) == (2, True)
