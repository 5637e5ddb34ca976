"""`report` and `classify` on real recordings that were made without the probe."""

import bz2
import csv
import gzip
import io
import lzma
import subprocess
import sys
import zipfile

import pytest
from support import fp4audit, needs_nsys
from traces import calls, contents, recorded, report, write

from fp4audit.capture.nsys import find_nsys
from fp4audit.readers.unpack import zstd

HEALTHY, FAULTY = "te_fp8_healthy.sqlite", "te_fp8_one_layer_bf16.sqlite"
SUMMARY, LOG = "te_fp8_one_layer_bf16.kern_sum.csv", "te_fp8_one_layer_bf16.cublaslt.log"
TWO_PROCESSES = "public_hopper_bf16_two_processes.sqlite"
IN_FAULTY = {"fp8": 432, "bf16": 180}


@pytest.mark.parametrize(
    ("name", "expect", "code", "counts"),
    [
        (HEALTHY, "fp8", 0, {"fp8": 576, "bf16": 36}),
        (HEALTHY, "nvfp4", 1, {}),
        (FAULTY, None, 1, IN_FAULTY),
        (FAULTY, "fp8", 1, {}),
        (SUMMARY, None, 1, IN_FAULTY),
        (SUMMARY, "fp8", 1, {}),
        (LOG, "fp8", 1, {"fp8": 324, "bf16": 135}),
        ("te_fp8_cuda_graphs.sqlite", "fp8", 1, {"fp8": 540, "bf16": 216}),
        ("te_fp8_long.sqlite", "fp8", 0, {"fp8": 19_200, "bf16": 300}),
        ("te_attention_debug.log", None, 3, {}),
        ("public_gb10_nvfp4.json.gz", "nvfp4", 0, {"nvfp4": 3040}),
        ("public_h100_fp8_training.json.gz", "fp8", 1, {"fp8": 12}),
        (TWO_PROCESSES, None, 3, {}),
        (TWO_PROCESSES, "fp8", 1, {}),
        ("public_gb200_graph_only.sqlite", None, 3, {}),
        ("public_v100_schema_2023.sqlite", None, 3, {}),
    ],
)
def test_verdicts_and_counts(name, expect, code, counts):
    result = report(*(["--expect", expect] if expect else []), recorded(name))
    assert result.code == code
    assert counts.items() <= calls(result).items()
    assert code or not result.json["findings"]


def test_te_ranges_name_layers_and_passes_and_nothing_else_does():
    result = report(recorded(HEALTHY))
    by_class = {
        (layer, pass_): 48
        for layer in ("LayerNormLinear.qkv", "Linear.proj")
        for pass_ in ("fprop", "dgrad", "wgrad")
    }
    # LayerNormMLP has no range for each GEMM, and the head is not TE's.
    rest = {("LayerNormMLP", "fprop"): 96, ("LayerNormMLP", "unknown"): 192, (None, "unknown"): 36}
    assert calls(result, "module", "pass") == by_class | rest
    assert "dead-gradients" in result.json["unjudged"]


def test_layout_letters_give_no_pass():
    assert calls(report(recorded(FAULTY)), "module", "pass") == {(None, "unknown"): 612}


def test_each_process_is_a_rank():
    result = report(recorded(TWO_PROCESSES))
    assert set(calls(result, "rank")) == {0, 1}
    assert "144, 145" in " ".join(result.json["notes"])


def test_whole_graph_tracing_is_explained():
    assert "--cuda-graph-trace=node" in report(recorded("public_gb200_graph_only.sqlite")).gaps


def test_kineto_gives_shapes_and_types():
    gemms = report(recorded("public_h100_fp8_training.json.gz")).json["gemms"]
    head = [gemm for gemm in gemms if gemm["executed"] == "fp8" and gemm["m"]]
    assert {tuple(sorted(gemm[axis] for axis in "mkn")) for gemm in head} == {(768, 16384, 50304)}
    assert {gemm["dispatched"] for gemm in head} == {"fp8"}


def test_a_te_log_names_the_attention_backend():
    text = fp4audit("report", recorded("te_attention_debug.log")).text
    assert "FusedAttention backend (sub-backend 2), which is the FP8 one" in text


def test_a_summary_and_logs_beside_their_trace_are_not_counted_again():
    files = map(recorded, (SUMMARY, LOG, FAULTY, FAULTY, "te_attention_debug.log"))
    result = report(*files)
    assert (result.code, calls(result), result.json["gaps"]) == (1, IN_FAULTY, [])
    kinds = {line["kind"].split()[0] for line in result.json["log_lines"]}
    assert {"cublaslt", "attention-backend"} <= kinds


def test_a_log_that_contradicts_the_trace_rules_out_a_pass():
    result = report(recorded(HEALTHY), recorded(LOG))
    assert result.code == 3
    assert LOG in result.gaps


def test_a_faulty_node_is_not_averaged_away():
    result = report(recorded(HEALTHY), recorded(FAULTY))
    assert result.code == 1
    assert [finding["ranks"] for finding in result.findings("precision-fallback")] == [[1]]


def test_a_saved_audit_of_a_trace_gives_the_same_report(tmp_path):
    direct = report("--save", tmp_path / "a.fp4audit", recorded(HEALTHY))
    packed = write(tmp_path / "a.gz", gzip.compress((tmp_path / "a.fp4audit").read_bytes()))
    assert report(packed).json == direct.json


def zipped(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("trace", data)
    return buffer.getvalue()


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, zstd.compress, zipped])
def test_content_tells_the_format(tmp_path, pack):
    path = write(tmp_path / "misnamed.csv", pack(contents(FAULTY)))
    before = path.read_bytes(), path.stat().st_mtime_ns
    assert calls(report(path)) == IN_FAULTY
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_pipe_is_read():
    assert calls(report("/dev/stdin", stdin=contents(SUMMARY).decode())) == IN_FAULTY


def as_spreadsheet(text, number=lambda cell: cell.replace(".", ","), delimiter=";"):
    header, *rows = csv.reader(text.splitlines())
    out = io.StringIO()
    rows = ([*map(number, row[:-1]), row[-1]] for row in filter(None, rows))
    csv.writer(out, delimiter=delimiter).writerows([header, *rows])
    return out.getvalue()


def grouped_in_german(cell):
    return f"{float(cell) if '.' in cell else int(cell):,}".translate(str.maketrans(".,", ",."))


OTHER_REPORT = (
    "Processing [a.sqlite] with [cuda_api_sum.py]...\n"
    "Time (%),Total Time (ns),Num Calls,Name\n100.0,5000,7,cublas_sgemm_128x64\n\n"
)
RESAVED = {
    "redirected": lambda text: f"Generating SQLite file a.sqlite\n\n{text}",
    "among other reports": lambda text: OTHER_REPORT + text + OTHER_REPORT,
    "semicolons": as_spreadsheet,
    "thousands": lambda text: as_spreadsheet(text, grouped_in_german),
    "tabs": lambda text: as_spreadsheet(text, str, "\t"),
    "mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "capitals": str.upper,
    "compressed": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("change", RESAVED)
def test_a_summary_as_people_save_it(tmp_path, change):
    result = report(write(tmp_path / "summary", RESAVED[change](contents(SUMMARY).decode())))
    assert (calls(result), result.json["gaps"]) == (IN_FAULTY, [])
    assert result.json["step_budget_us"]["gemm"] == pytest.approx(537_000, rel=1e-3)


def test_a_summary_without_its_last_rows_cannot_pass(tmp_path):
    first_rows = b"".join(contents(SUMMARY).splitlines(keepends=True)[:3])
    result = report(write(tmp_path / "head.csv", first_rows))
    assert (result.code, calls(result)) == (3, {"fp8": 216})
    assert "missing" in result.gaps


def test_a_log_among_a_jobs_own_output(tmp_path):
    lines = contents(LOG).decode().splitlines()
    heuristic = lines[0].replace("[Trace][cublasLtMatmul]", "[Api][cublasLtMatmulAlgoGetHeuristic]")
    text = '{"loss": 1}\n' * 20_000 + "".join(f"[rank0]: {line}\n" for line in [heuristic, *lines])
    assert calls(report(write(tmp_path / "job.out", text))) == {"fp8": 324, "bf16": 135}


@needs_nsys
def test_an_nsys_report_is_exported_elsewhere(tmp_path):
    profile = [find_nsys(), "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none"]
    subprocess.run([*profile, "-o", tmp_path / "idle", sys.executable, "-c", ""], check=True)
    path = (tmp_path / "idle.nsys-rep").rename(tmp_path / "idle")
    result = report(path)
    assert result.code == 3
    assert "no kernels" in result.gaps and "nsys profile -t cuda" in result.gaps
    assert list(tmp_path.iterdir()) == [path]
    cut = report(write(tmp_path / "cut.nsys-rep", path.read_bytes()[:3000]))
    assert cut.code == 2
    assert "cut.nsys-rep" in cut.stderr and "cut or damaged" in cut.stderr


def test_classify_on_public_names():
    with recorded("kernel_names.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    printed = fp4audit("classify", stdin="".join(f"{row['name']}\r\n" for row in rows)).stdout
    pairs = list(zip(rows, printed.split(), strict=True))
    assert [row["name"] for row, said in pairs if said not in (row["precision"], "unknown")] == []
    whole = [said for row, said in pairs if row["truncated"] == "no"]
    assert whole.count("unknown") <= 0.05 * len(whole)
