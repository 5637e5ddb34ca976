"""The shape and operand types of a PyTorch matmul, from what a profiler recorded of its inputs."""

import json
import re
from typing import Any, NamedTuple

from fp4audit.data import load_rules
from fp4audit.precision import MIXED

_RECORDED = re.compile(r", (sizes|types) = (?=\[)")
_BIAS_COMES_FIRST = re.compile(r"addmm|baddbmm")
_TYPES: dict[str, dict[str, str]] = load_rules("types")["torch"]
_LARGEST = 1 << 40


class Product(NamedTuple):
    """A matmul's shape and types. `m` counts the rows of all groups."""

    m: int | None = None
    k: int | None = None
    n: int | None = None
    groups: int = 1
    precision: str | None = None
    operands: str | None = None


def product(range_name: str) -> Product:
    """Reads `aten::mm, sizes = [...], types = [...]`, of which either list may be missing."""
    first = 1 if _BIAS_COMES_FIRST.search(range_name.partition(",")[0]) else 0
    recorded = {
        match[1]: _list(range_name, match.end()) for match in _RECORDED.finditer(range_name)
    }
    sizes = recorded.get("sizes", [])[first : first + 2]
    types = [str(name) for name in recorded.get("types", [])[first:]]
    found = Product()
    if len(sizes) == 2 and all(map(_is_matrix, sizes)):
        (*a_groups, m, k), (*b_groups, _, n) = (map(int, size) for size in sizes)
        # Where only one operand has groups, the other holds all of them side by side.
        rows = m * a_groups[0] if a_groups and b_groups else m
        is_packed = bool(types) and types[0].endswith("_x2")
        found = Product(rows, k * 2 if is_packed else k, n, (a_groups or b_groups or [1])[0])
    if len(types) < 2:
        return found
    operands = " x ".join(name.removeprefix("c10::") for name in types[:2])
    return found._replace(precision=_precision(types), operands=operands)


def _list(text: str, at: int) -> list[Any]:
    try:
        return list(json.JSONDecoder().raw_decode(text, at)[0])
    except (ValueError, RecursionError):  # nsys may cut a long name
        return []


def _is_matrix(size: object) -> bool:
    return (
        isinstance(size, list)
        and len(size) in (2, 3)
        and all(isinstance(length, int | float) and 1 <= length < _LARGEST for length in size)
    )


def _precision(types: list[str]) -> str | None:
    a, b = (_TYPES["elements"].get(name) for name in types[:2])
    if a is None or b is None:
        return None
    if {a, b} == {"fp4", "fp8"}:  # runs at the wider operand's speed
        a = "fp8"
    elif a != b:
        return MIXED
    # Only the scales' type tells FP8 from MXFP8, and a list of scales is recorded without it.
    return _TYPES["scaled"].get(" ".join([a, *types[2:3]])) if a in ("fp8", "fp4") else a
