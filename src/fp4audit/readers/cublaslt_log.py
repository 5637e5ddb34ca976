"""Reads cuBLASLt's trace log: one line for each matmul, with its operands' types and sizes."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from fp4audit.data import load_rules
from fp4audit.precision import UNKNOWN, of_operands
from fp4audit.readers.lines import Quote

# Lines of other levels describe the same operands and launch nothing.
_CALL = re.compile(r"(?=\[Trace\]\[cublasLt\w*Matmul\])")
_MATMUL = re.compile(
    r"\[Trace\]\[(?P<function>cublasLt\w*Matmul)\].*?"
    r"(?P<a>Adesc=\[[^\]]*\]).*?(?P<b>Bdesc=\[[^\]]*\]).*?computeDesc=\[(?P<compute>[^\]]*)\]"
)
_OPERAND = re.compile(r"type=(\w+) rows=(\d{1,10}) cols=(\d{1,10})\b")
_BATCH = re.compile(r"\bbatchCount=([1-9]\d{0,6})\b")
_POINTER = re.compile(r"0[xX]\w+")
_TYPES: dict[str, dict[str, str]] = load_rules("types")["cublaslt"]
_MOST_QUOTES = 200


@dataclass(frozen=True)
class Matmul:
    precision: str
    m: int  # in PyTorch's terms: cuBLAS is column-major, so its B is the left operand
    k: int
    n: int
    quote: str
    batch: int = 1
    scaling: str | None = None


def split_calls(line: str) -> list[str]:
    """The matmuls in a line. Processes that share a terminal can write into each other's lines."""
    return _CALL.split(line)[1:]


def parse_line(line: str) -> Matmul | None:
    match = _MATMUL.search(line)
    if match is None:
        return None
    return _matmul(match["function"], match["a"], match["b"], _POINTER.sub("", match["compute"]))


def quote_kind(precision: str, m: int | None, k: int | None, n: int | None) -> str:
    """The kind of the log line that witnesses a GEMM, whichever way round it was multiplied."""
    return f"cublaslt {precision} {min(m or 0, n or 0)}x{k}x{max(m or 0, n or 0)}"


def pick_lines(lines: Iterable[str]) -> list[Quote]:
    return quotes(Counter(filter(None, map(parse_line, lines))))


def quotes(matmuls: Counter[Matmul]) -> list[Quote]:
    return [
        Quote(quote_kind(matmul.precision, matmul.m, matmul.k, matmul.n), matmul.quote, count)
        for matmul, count in matmuls.most_common(_MOST_QUOTES)
    ]


@lru_cache(maxsize=4096)
def _matmul(function: str, a_layout: str, b_layout: str, compute: str) -> Matmul | None:
    a, b = _OPERAND.search(a_layout), _OPERAND.search(b_layout)
    if not (a and b):
        return None
    n, k = (a[3], a[2]) if "transa=OP_T" in compute else (a[2], a[3])
    m = b[2] if "transb=OP_T" in compute else b[3]
    modes = dict(re.findall(r"\b([ab])ScaleMode=(\w+)", compute))
    precision = of_operands(
        _precision(a[1], modes.get("a", "")), _precision(b[1], modes.get("b", ""))
    )
    if precision == "fp32" and "FAST_TF32" in compute:
        precision = "tf32"
    batch = _BATCH.search(a_layout)
    return Matmul(
        precision,
        int(m),
        int(k),
        int(n),
        quote=f"[{function}] {a_layout} {b_layout}",
        batch=int(batch[1]) if batch else 1,
        scaling=_TYPES["scalings"].get(modes.get("a", "")),
    )


def _precision(type_name: str, scale_mode: str) -> str:
    element = _TYPES["elements"].get(type_name, UNKNOWN)
    return _TYPES["scaled"].get(f"{element} {scale_mode}", element.replace("fp4", UNKNOWN))
