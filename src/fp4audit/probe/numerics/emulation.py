"""The low-precision recipes in plain PyTorch, on any device.

A matrix is given with the dimension that its GEMM sums over last, and blocks run along it. Each
matrix of a stack is quantized by itself.
"""

import functools
from typing import Any, NamedTuple

import torch

from ..graphs import scratch

LARGEST = {"e2m1": 6.0, "e4m3": 448.0, "e5m2": 57344.0}
DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
MATRIX = (-2, -1)  # its dimensions, in a stack
_FP32_MAX = torch.finfo(torch.float32).max
# Transformer Engine's fixed signs, which stand in for random ones.
_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


class Scheme(NamedTuple):
    """How one operand is quantized."""

    element: str  # a key of LARGEST
    block: tuple[int, int] = (0, 0)  # the rows and columns that share a scale; 0 is all of them
    scale: str = "fp32"  # or pow2, or e4m3 beneath one FP32 scale for the tensor
    hadamard: bool = False
    stochastic: bool = False


class Quantized(NamedTuple):
    values: Any  # FP32, on the grid of the element type; transformed, if the scheme says so
    scales: Any  # FP32, one for each block
    tensor_scale: Any
    block: tuple[int, int]

    def dequantize(self) -> Any:
        blocks = _tiled(self.values, self.block)
        return _scaled(blocks, self.scales * self.tensor_scale, self.values.shape)


def _passes(
    inputs: Scheme, weight: Scheme, gradient: Scheme, hadamard: bool = False
) -> dict[str, tuple[Scheme, Scheme]]:
    """Fprop is input x weight, Dgrad is gradient x weight, and Wgrad is gradient x input."""
    wgrad = gradient._replace(hadamard=hadamard), inputs._replace(hadamard=hadamard)
    return {"fprop": (inputs, weight), "dgrad": (gradient, weight), "wgrad": wgrad}


_FP4, _MX = Scheme("e2m1", (1, 16), "e4m3"), Scheme("e4m3", (1, 32), "pow2")
# Transformer Engine's defaults.
RECIPES = {
    "nvfp4": _passes(_FP4, _FP4._replace(block=(16, 16)), _FP4._replace(stochastic=True), True),
    "mxfp8": _passes(_MX, _MX, _MX),
    "fp8": _passes(Scheme("e4m3"), Scheme("e4m3"), Scheme("e5m2")),
}


def quantize(x: Any, scheme: Scheme, generator: Any = None, amax: Any = None) -> Quantized:
    """With scales that fit the data. `amax` is the whole tensor's, where `x` is a part of it.

    Stochastic rounding draws on `generator` alone, by default a new one with a fixed seed.
    """
    x = (hadamard(x) if scheme.hadamard else x).float()
    largest, blocks = LARGEST[scheme.element], _tiled(x, scheme.block)
    peaks = blocks.abs().amax((-3, -1))
    peak = peaks.amax(MATRIX, keepdim=True)
    amax = peak if amax is None else torch.maximum(peak, amax.float())
    peaks = amax if scheme.block == (0, 0) else peaks
    tensor_scale = torch.ones_like(amax)
    if scheme.scale == "e4m3":
        to_range = _ratio(largest * LARGEST["e4m3"], amax)
        tensor_scale = 1 / to_range
        scales = nearest(peaks * (to_range * (1 / largest)), "e4m3")
        factors = (1 / (scales * tensor_scale)).clamp(max=_FP32_MAX)
    elif scheme.scale == "pow2":
        fraction, exponent = torch.frexp(peaks / largest)
        exponent = torch.where(peaks > 0, exponent - (fraction == 0.5).int(), -126)
        scales = _power_of_two(exponent.clamp(-126, 127))
        factors = 1 / scales
    else:
        factors = _ratio(largest, peaks)
        scales = 1 / factors
    scaled = _scaled(blocks, factors, x.shape)
    if scheme.stochastic:
        generator = generator or torch.Generator(x.device).manual_seed(0)
        values = _at_random(scaled, scheme.element, generator)
    else:
        values = nearest(scaled, scheme.element)
    return Quantized(values, scales, tensor_scale, scheme.block)


def nearest(x: Any, element: str) -> Any:
    """Ties go to even, and what is too large saturates."""
    x = x.clamp(-LARGEST[element], LARGEST[element])
    if element in DTYPES:
        return x.to(DTYPES[element]).float()
    spacing = _spacing(x, element)
    return (x / spacing).round() * spacing


def hadamard(x: Any, *, inverse: bool = False) -> Any:
    """Mix each run of 16 values. Done to both operands, it leaves their product as it is."""
    matrix = _hadamard_matrix(x.device, x.dtype)
    runs = torch.nn.functional.pad(x, (0, -x.shape[-1] % 16)).reshape(-1, 16)
    return (runs @ (matrix.T if inverse else matrix)).reshape(*x.shape[:-1], -1)


@functools.cache
def _hadamard_matrix(device: Any, dtype: Any) -> Any:
    rows = [[_SIGNS[i] * (-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)]
    # A graft may be the first to ask, and a capture allows no copy from the host.
    return scratch.lasting(lambda: torch.tensor(rows, device=device, dtype=dtype))


def _at_random(x: Any, element: str, generator: Any) -> Any:
    x = x.clamp(-LARGEST[element], LARGEST[element])
    spacing = _spacing(x, element)
    noise = torch.rand(x.shape[-2:], device=x.device, dtype=x.dtype, generator=generator)
    below = (x / spacing).floor()
    return (below + (noise < x / spacing - below)) * spacing


def _spacing(x: Any, element: str) -> Any:
    """The distance between the grid's values around each of these."""
    mantissa_bits, least_exponent = {"e2m1": (1, 0), "e4m3": (3, -6), "e5m2": (2, -14)}[element]
    exponent = torch.frexp(x.abs().clamp(min=2.0**least_exponent)).exponent
    return _power_of_two(exponent - 1 - mantissa_bits)


def _power_of_two(exponent: Any) -> Any:
    # On a GPU, exp2 is not exact, and its kernel is compiled at its first use.
    return ((exponent.int() + 127) << 23).view(torch.float32)


def _ratio(largest: float, peaks: Any) -> Any:
    # A number divided by a tensor is worked out as a product, which rounds twice.
    ratio = torch.full_like(peaks, largest) / peaks
    return torch.where(peaks > 0, ratio.clamp(max=_FP32_MAX), 1.0)


def _tiled(x: Any, block: tuple[int, int]) -> Any:
    """As (blocks down, rows, blocks across, columns), padded with zeros."""
    rows, columns = block[0] or x.shape[-2], block[1] or x.shape[-1]
    if any(padding := (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows)):
        x = torch.nn.functional.pad(x, padding)
    return x.reshape(*x.shape[:-2], x.shape[-2] // rows, rows, x.shape[-1] // columns, columns)


def _scaled(blocks: Any, factors: Any, shape: tuple[int, ...]) -> Any:
    """Each block times its factor, joined again and without the padding."""
    joined = (blocks * factors[..., None, :, None]).flatten(-2).flatten(-3, -2)
    return joined[..., : shape[-2], : shape[-1]]
