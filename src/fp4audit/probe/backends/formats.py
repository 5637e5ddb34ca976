"""The number format of a GEMM operand."""

import functools
from typing import Any, NamedTuple

Parts = frozenset[str] | None


class Format(NamedTuple):
    precision: str
    element: str  # "e4m3", "bf16"
    scaling: str | None = None
    values_per_element: int = 1
    parts: Parts = None  # those of the NVFP4 recipe that its quantizer has


UNKNOWN = Format("unknown", "unknown")
_DTYPES = {
    "bfloat16": Format("bf16", "bf16"),
    "float16": Format("fp16", "fp16"),
    "float32": Format("fp32", "fp32"),
    "int8": Format("int8", "int8"),
    "float8_e4m3fn": Format("fp8", "e4m3"),
    "float8_e5m2": Format("fp8", "e5m2"),
    "float4_e2m1fn_x2": Format("nvfp4", "e2m1", None, 2),
}


@functools.cache
def format_of_dtype(dtype: Any) -> Format:
    return _DTYPES.get(str(dtype).removeprefix("torch."), UNKNOWN)


def block_format(dtype: Any, scale: Any) -> Format:
    """Elements whose scales are powers of two are MX formats."""
    element = format_of_dtype(dtype)
    if "e8m0" not in str(scale.dtype):
        return element
    return element._replace(precision="mxfp8" if element.precision == "fp8" else "mxfp4")


def scaled_mm_format(operand: Any, scale: Any) -> Format:
    """An operand of torch's scaled GEMMs: its scales tell which recipe it belongs to."""
    scale = scale[0] if isinstance(scale, list | tuple) else scale
    element = block_format(operand.dtype, scale)
    if element.precision != "fp8":
        return element
    if scale.numel() == 1:
        return element._replace(scaling="current")
    is_vector = scale.dim() == 1 or 1 in scale.shape[-2:]
    return element._replace(scaling="row-wise" if is_vector else "block")


def combine(a: Format, b: Format) -> tuple[str, str, str | None]:
    """The precision, operand types and scaling of a GEMM of these two."""
    precision = a.precision if a.precision == b.precision else "mixed"
    if UNKNOWN.precision in (a.precision, b.precision):
        precision = UNKNOWN.precision
    return precision, f"{a.element} x {b.element}", a.scaling or b.scaling
