"""The format and shape of Transformer Engine's tensors and storages.

Read from their buffers: `size()` warns on a column-only NVFP4 storage, and `dtype` is nominal.
"""

import functools
import math
from typing import Any, NamedTuple

from .formats import UNKNOWN, Format, Parts, format_of_dtype
from .te_quantizers import parts_of


class Operand(NamedTuple):
    format: Format
    rows: int  # all leading dimensions together
    columns: int


class _Storage(NamedTuple):
    format: Format
    row_buffer: str
    column_buffer: str
    column_is_transposed: bool


_ROW, _COLUMN = "_rowwise_data", "_columnwise_data"
# By the start of a class name, which a storage shares with its tensor and its quantizer.
_STORAGES = {
    "NVFP4": _Storage(Format("nvfp4", "e2m1", None, 2), _ROW, _COLUMN, True),
    "MXFP8": _Storage(Format("mxfp8", "e4m3"), _ROW, _COLUMN, False),
    "Float8Block": _Storage(Format("fp8", "e4m3", "block"), _ROW, _COLUMN, True),
    "Float8": _Storage(Format("fp8", "e4m3"), "_data", "_transpose", True),
}
_PER_TENSOR_SCALINGS = {"Float8Quantizer": "delayed", "Float8CurrentScalingQuantizer": "current"}


def read_operand(operand: Any) -> Operand:
    storage = storage_of_class(operand.__class__)
    if storage is None:
        if is_grouped_tensor(operand):
            return _read_grouped(operand)
        return Operand(format_of_dtype(operand.dtype), *_flatten(operand.shape))
    rows = getattr(operand, storage.row_buffer)
    shape = (getattr(operand, storage.column_buffer) if rows is None else rows).shape
    element = getattr(operand, "_fp8_dtype", None)
    quantizer = getattr(operand, "_quantizer", None)
    parts = parts_of(quantizer) if storage.format.precision == "nvfp4" else None
    return _decode(storage, rows is not None, shape, element, type(quantizer).__name__, parts)


def read_custom(operand: Any) -> Operand:
    """A reference quantizer's tensor, in the format that it imitates."""
    storage = storage_of(operand)
    return Operand(storage.format if storage else UNKNOWN, *_flatten(operand.original_shape))


def is_grouped_tensor(value: Any) -> bool:
    """Whether it holds all experts' tokens or weights, one beneath the other."""
    return hasattr(value, "logical_shape")


def is_quantized(value: Any) -> bool:
    return bool(storage_of(value.quantizer if is_grouped_tensor(value) else value))


def storage_of(value: Any) -> _Storage | None:
    return storage_of_class(value.__class__)


@functools.cache
def storage_of_class(class_: type) -> _Storage | None:
    for cls in class_.__mro__:
        if cls.__module__.startswith("transformer_engine"):
            for prefix, storage in _STORAGES.items():
                if cls.__name__.startswith(prefix):
                    return storage
    return None


@functools.lru_cache(maxsize=4096, typed=True)
def _decode(
    storage: _Storage,
    has_rows: bool,
    shape: tuple[int, ...],
    element: Any,
    quantizer: str,
    parts: Parts,
) -> Operand:
    rows, columns = _flatten(shape)
    if has_rows:
        columns *= storage.format.values_per_element
    elif storage.column_is_transposed:
        rows, columns = math.prod(shape[1:]) * storage.format.values_per_element, shape[0]
    return Operand(_format(storage, element, quantizer, parts), rows, columns)


def _format(storage: _Storage, element: Any, quantizer: str, parts: Parts) -> Format:
    format_ = storage.format._replace(parts=parts)
    # TE's own enum prints as a number in some releases.
    if "E5M2" in getattr(element, "name", ""):
        format_ = format_._replace(element="e5m2")
    if format_.precision == "fp8" and format_.scaling is None:
        format_ = format_._replace(scaling=_PER_TENSOR_SCALINGS.get(quantizer))
    return format_


def _read_grouped(operand: Any) -> Operand:
    quantizer = operand.quantizer
    if storage := storage_of(quantizer):
        format_ = _format(storage, quantizer.dtype, type(quantizer).__name__, parts_of(quantizer))
    else:
        format_ = format_of_dtype(operand.fake_dtype) if quantizer is None else UNKNOWN
    return Operand(format_, *operand.logical_shape)


def _flatten(shape: Any) -> tuple[int, int]:
    *leading, columns = shape
    return math.prod(leading), columns
