"""Builds audits from the inputs that have no timeline: kernel summaries and logs."""

from collections import Counter

from fp4audit.audit.model import Audit, Gap, Gemm, Kernel, LogLine, Note, Rank, Run
from fp4audit.kernels.classifier import Classifier
from fp4audit.kernels.names import is_cut
from fp4audit.precision import BITS, UNKNOWN
from fp4audit.readers import cublaslt_log
from fp4audit.readers.kernel_summary import Summary
from fp4audit.readers.logs import Log
from fp4audit.wording import count

SUMMARY, PROFILER_TABLE = "nsys-stats", "torch-table"
CUBLASLT_LOG, TE_LOG = "cublaslt-log", "te-log"
_WHOLE_TABLE = "`table(row_limit=-1, max_name_column_width=1000)`"
_FP8_ATTENTION = "sub-backend 2"


def audit_summary(summary: Summary, classifier: Classifier, source: str = SUMMARY) -> Audit:
    is_nsys = source == SUMMARY
    audit = Audit(Run(source, profiler="nsys" if is_nsys else "torch"))
    whole = "the whole summary as CSV" if is_nsys else _WHOLE_TABLE
    advice = f"Give {whole}, or the trace itself."
    # A summary by grid and block size lists a kernel more than once.
    calls: Counter[str] = Counter()
    times: dict[str, float] = {}
    for row in summary.rows:
        calls[row.name] += row.calls
        times[row.name] = times.get(row.name, 0.0) + row.total_us
    for name, time in times.items():
        named = classifier.classify(name)
        tags = " ".join(sorted(named.tags))
        audit.kernels.append(Kernel(0, name, named.role, calls[name], time, tags))
        if named.is_gemm:
            gemm = Gemm(0, None, "unknown", named.precision or UNKNOWN, calls[name], kernel=name)
            gemm.scaling, gemm.gemm_us = named.scaling, round(time / calls[name], 3)
            audit.gemms.append(gemm)
    if not audit.kernels:
        again = "Capture again with `nsys profile -t cuda,nvtx --cuda-graph-trace=node COMMAND`."
        audit.gaps.append(Gap("The summary lists no kernels.", again if is_nsys else advice))
        return audit
    audit.ranks.append(Rank(0))
    if summary.missing_share > 0:
        message = f"Rows that hold {summary.missing_share:.0%} of the summary's time are missing."
        audit.gaps.append(Gap(message, advice))
    elif summary.missing_share:
        message = "The rows add up to more than the table's total, so some are no kernels."
        audit.gaps.append(Gap(message, advice))
    if cut := [g for g in audit.gemms if g.executed == UNKNOWN and is_cut(g.kernel or "")]:
        message = f"The table cuts {count(len(cut), 'name')} too short to show a precision."
        audit.notes.append(Note(f"{message} {advice}"))
    if is_nsys:
        audit.notes.append(
            Note(
                "A summary adds up all processes, and omits the kernels of CUDA graphs that were "
                "traced as a whole. The trace itself shows more."
            )
        )
    return audit


def audit_log(log: Log) -> Audit:
    """Builds a log's audit, as of one process: the number in cuBLASLt's lines is a thread's."""
    audit = Audit(Run(CUBLASLT_LOG if log.matmuls else TE_LOG))
    audit.log_lines = [LogLine(*quote) for quote in log.te_lines + cublaslt_log.quotes(log.matmuls)]
    for line in log.te_lines:
        if line.kind == "attention-backend":
            in_fp8 = ", which is the FP8 one" if _FP8_ATTENTION in line.text else ""
            backend = line.text.partition("Running with ")[2]
            audit.notes.append(Note(f"TE ran attention with the {backend}{in_fp8}."))
    for matmul, calls in log.matmuls.items():
        gemm = Gemm(0, None, "unknown", matmul.precision, calls, scaling=matmul.scaling)
        gemm.m, gemm.k, gemm.n = matmul.m * matmul.batch, matmul.k, matmul.n
        gemm.groups, gemm.dispatched = matmul.batch, matmul.precision
        gemm.inferred = matmul.precision in BITS
        # An expert that was sent no tokens multiplies nothing.
        if gemm.flops:
            audit.gemms.append(gemm)
    if audit.gemms:
        audit.ranks.append(Rank(0))
    if log.garbled_matmuls:
        audit.gaps.append(
            Gap(
                f"{count(log.garbled_matmuls, 'matmul line')} of cuBLASLt's log cannot be read.",
                "Give each process its own log: CUBLASLT_LOG_FILE=cublaslt_%i.log.",
            )
        )
    return audit
