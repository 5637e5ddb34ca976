"""Reads a few rows or columns of a quantized tensor of Transformer Engine from its buffers.

TE's own `dequantize` takes the whole tensor's memory, and cannot read NVFP4's column-wise copy.
"""

from typing import Any

import torch

from ..backends.te_storage import is_grouped_tensor, read_operand
from .emulation import DTYPES, LARGEST
from .samples import UnseenError, as_matrix, is_readable

_BLOCKS = {"nvfp4": 16, "mxfp8": 32, "fp8": 128}


def decoded(quantized: Any, index: Any, by_column: bool) -> Any:
    """An FP32 row for each index. A Hadamard transform is not undone."""
    values, scales = values_and_scales(quantized, index, by_column)
    return values * scales


def first_rows(tokens: Any, count: int) -> Any:
    """Of the experts' input or its gradient, which NCCL EP may deliver in MXFP8."""
    if is_readable(tokens):
        return as_matrix(tokens)[:count]
    format_, _, columns = read_operand(tokens)
    is_mxfp8 = is_grouped_tensor(tokens) and format_.precision == "mxfp8"
    if not is_mxfp8 or tokens._with_gemm_swizzled_scales:
        raise UnseenError("experts")
    blocks = tokens.rowwise_data.view(DTYPES[format_.element]).view(-1, _BLOCKS["mxfp8"])
    blocks = blocks[: count * columns // _BLOCKS["mxfp8"]].to(torch.bfloat16)
    scales = _powers_of_two(tokens.scale_inv.view(torch.uint8).view(-1, 1)[: len(blocks)])
    return blocks.mul_(scales).view(count, columns)


def is_decodable(quantized: Any) -> bool:
    """Not NVFP4 with other scales than E4M3 beneath one amax."""
    amaxes = [getattr(quantized, f"_amax_{side}", 0) for side in ("rowwise", "columnwise")]
    is_usual = "E4M3" in getattr(getattr(quantized, "_scale_dtype", None), "name", "E4M3")
    is_usual &= not getattr(quantized, "_row_scaled_nvfp4", False)
    return is_usual and any(each is not None for each in amaxes)


def values_and_scales(quantized: Any, index: Any, by_column: bool) -> tuple[Any, Any]:
    """The same rows as the elements' own values, and what each is multiplied by."""
    if not is_decodable(quantized):
        raise UnseenError("scheme")
    format_, rows, columns = read_operand(quantized)
    if hasattr(quantized, "_scale_inv"):
        return _with_one_scale(quantized, index, by_column)
    side, length = ("columnwise", rows) if by_column else ("rowwise", columns)
    data, scales = getattr(quantized, f"_{side}_data"), getattr(quantized, f"_{side}_scale_inv")
    if data is None:
        raise UnseenError("hidden")
    # Only MXFP8's column-wise copy is not stored transposed.
    is_turned = by_column and format_.precision == "mxfp8"
    data = data.reshape(rows, -1).T if is_turned else data.reshape(rows * columns // length, -1)
    block = _BLOCKS[format_.precision]
    count = -(-length // block)
    if format_.precision == "fp8":
        scales = scales[index // block] if quantized._is_2D_scaled else scales.T[index]
    elif getattr(quantized, "_with_gemm_swizzled_scales", False):
        scales = _unswizzled(scales.view(torch.uint8), index, count)
    else:
        scales = (scales.T if is_turned else scales).view(torch.uint8)[index]
    if format_.precision == "nvfp4":
        largest = LARGEST["e2m1"] * (getattr(quantized, "_nvfp4_e4m3_max", 0) or LARGEST["e4m3"])
        values, amax = _e2m1(data[index]), getattr(quantized, f"_amax_{side}")
        scales = scales.view(DTYPES["e4m3"]).float() * amax / largest
    else:
        values = data[index].view(DTYPES[format_.element]).float()
    if format_.precision == "mxfp8":
        scales = _powers_of_two(scales)
    return values, scales[:, :count, None].expand(-1, -1, block).flatten(1)[:, :length]


def copies(quantized: Any) -> tuple[Any, Any] | None:
    """The bytes of the row-wise and the transposed copy, where it has both and they must agree."""
    format_, rows, columns = read_operand(quantized)
    pair: tuple[Any, Any]
    if hasattr(quantized, "_scale_inv"):
        pair = quantized._data, None if quantized._transpose_invalid else quantized._transpose
    elif format_.precision == "fp8" and getattr(quantized, "_is_2D_scaled", False):
        pair = quantized._rowwise_data, quantized._columnwise_data
    else:
        return None
    if any(each is None or each.numel() != rows * columns for each in pair):
        return None
    return pair[0].reshape(rows, columns), pair[1].reshape(columns, rows).T


def _with_one_scale(quantized: Any, index: Any, by_column: bool) -> tuple[Any, Any]:
    format_, rows, columns = read_operand(quantized)
    has_transpose = quantized._transpose is not None and not quantized._transpose_invalid
    if quantized._data is None or (by_column and has_transpose):
        data = quantized._transpose.reshape(columns, rows).T
    else:
        data = quantized._data.reshape(rows, columns)
    values = (data.T if by_column else data)[index].view(DTYPES[format_.element])
    return values.float(), quantized._scale_inv


def _unswizzled(scales: Any, rows: Any, count: int) -> Any:
    """cuBLASLt wants scales in tiles of 128 x 4, each stored as 32 x 4 x 4."""
    tiles = scales.reshape(-1, -(-count // 4), 32, 4, 4)
    return tiles[rows // 128, :, rows % 32, rows % 128 // 32].flatten(1)


def _powers_of_two(exponents: Any) -> Any:
    return (exponents.int() << 23).view(torch.float32)


def _e2m1(packed: Any) -> Any:
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).int()
    exponent, half = codes >> 1 & 3, (codes & 1) / 2
    sizes = torch.where(exponent > 0, (1 + half) * (1 << exponent) / 2, half)
    return torch.where(codes > 7, -sizes, sizes)
