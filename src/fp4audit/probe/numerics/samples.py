"""A few rows and columns of a matrix: enough to work out a part of each product that it is in."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..graphs import scratch

SIZE = 128
# Seeds. The operands of a GEMM need different ones, or a square product's diagonal weighs too much.
INPUT, WEIGHT, GRADIENT = range(3)
# A result is worked out in pieces to save memory, but in few, since each takes its launches.
_MOST_PIECES, _PIECE_BYTES = 8, 32 << 20
# The most tokens that the first expert may have, as a multiple of its even share.
_MOST_LOAD = 4


class UnseenError(Exception):
    """A GEMM cannot be judged. The argument is a key of `unjudged` in rules/numerics.toml."""


class Slab(NamedTuple):
    index: Any
    values: Any  # a row for each index


class Sample(NamedTuple):
    shape: tuple[int, int]
    rows: Slab
    columns: Slab
    amax: Any  # of the whole matrix
    # Which of the equal parts of a gathered matrix this is.
    part: int | None = None


def sample_of(tensor: Any, seed: int, run: int = 1) -> Sample:
    """`run` neighbours stay together, where they share a scale."""
    matrix = as_matrix(tensor)
    rows, columns = (spread(size, seed, run, matrix.device) for size in matrix.shape)
    slabs = Slab(rows, matrix[rows]), Slab(columns, matrix.T[columns])
    return Sample(tuple(matrix.shape), *slabs, _amax(matrix))


def sample_of_first_expert(tensor: Any, sizes: Any, seed: int) -> Sample:
    """`sizes` are the tokens of each expert."""
    matrix = as_matrix(tensor)
    rows, mask = first_tokens(sizes, len(matrix), matrix.device)
    own, columns = matrix[: len(mask)], spread(matrix.shape[1], seed, 1, matrix.device)
    slabs = Slab(rows, masked(own[rows], mask[0])), Slab(columns, masked(own.T[columns], mask))
    peaks = torch.linalg.vector_norm(own, float("inf"), dim=1)
    return Sample(tuple(matrix.shape), *slabs, _amax(masked(peaks, mask)))


def first_tokens(sizes: Any, total: int, device: Any) -> tuple[Any, Any]:
    """Rows sampled among the first expert's, and a mask of all that can be its own.

    Their number is known only on the device. The mask is NaN if they are more than it covers.
    """
    most, count = min(total, _MOST_LOAD * -(-total // len(sizes))), sizes[0].to(device)
    rows = torch.arange(SIZE, device=device) * count.clamp(max=most) // SIZE
    mask = (torch.arange(most, device=device) < count).float()
    return rows, torch.where(count > most, torch.nan, mask)


def masked(values: Any, mask: Any) -> Any:
    """Padding and spare rows may never have been written, and so may hold anything."""
    return torch.where(mask == 0, 0, values * mask.to(values.dtype))


def sample_of_result(function: Callable[..., Any], inputs: Sequence[Any], seed: int) -> Sample:
    """Of a function that treats each row by itself, without ever holding a large result whole."""
    matrices = [as_matrix(each) for each in inputs]
    count, device = len(matrices[0]), matrices[0].device
    rows = spread(count, seed, 1, device)
    sampled = function(*(matrix[rows] for matrix in matrices))
    columns = spread(sampled.shape[1], seed, 1, device)
    pieces = min(-(-count * sampled[0].nbytes // _PIECE_BYTES), _MOST_PIECES)
    parts, peaks, length = [], [], SIZE * -(-count // (SIZE * pieces))
    for piece in zip(*(matrix.split(length) for matrix in matrices), strict=True):
        result = function(*piece)
        parts.append(result.T[columns])
        peaks.append(_amax(result))
    slabs = Slab(rows, sampled), Slab(columns, torch.cat(parts, 1))
    return Sample((count, sampled.shape[1]), *slabs, torch.stack(peaks).max())


@functools.cache
def spread(size: int, seed: int, run: int, device: Any) -> Any:
    """One run at random from each equal stretch. The job's own random state is left alone."""
    runs, wanted = size // run, max(SIZE // run, 2)
    index: Sequence[int] = range(size)
    if runs > wanted:
        draw = random.Random(seed).randrange
        starts = (draw(n * runs // wanted, (n + 1) * runs // wanted) for n in range(wanted))
        index = [start * run + offset for start in starts for offset in range(run)]
    return scratch.lasting(lambda: torch.tensor(index, device=device))


def cut(result: Any, left: Slab, right: Slab) -> Any:
    """The part of a product that these two determine."""
    return as_matrix(result)[left.index[:, None], right.index].float()


def as_matrix(tensor: Any) -> Any:
    if not is_readable(tensor):
        raise UnseenError("hidden")
    return tensor.detach().reshape(-1, tensor.shape[-1])


def is_readable(tensor: Any) -> bool:
    """A sharded model frees the storage beneath its parameters while they are not in use."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def _amax(matrix: Any) -> Any:
    return torch.linalg.vector_norm(matrix, float("inf")).float()
