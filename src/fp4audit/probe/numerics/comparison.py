"""Sets a GEMM's result beside the exact product and the emulated recipe.

Figures stay on the device, so that the job never has to wait for them. A stack of calls gives a
stack of figures, for as many launches as one call.
"""

import math
from typing import Any, NamedTuple

import torch

from .emulation import LARGEST, MATRIX, Scheme, hadamard, nearest, quantize
from .samples import Slab

Figures = dict[str, Any]
# A row that comes out this far from what it was has lost its signal.
_LOST = 0.5
# A value below this share of its row's root mean square adds next to nothing to that row's sums.
_MATERIAL = 0.01
_DRAWS = 3
_TIE = 2.0**-10
# cuBLASLt's kernels lost at most 7% of sums of 4,096 to 65,536 terms.
_LOSS_OF_A_TERM, _MOST_LOSS = 2.0**-16, 0.1
# A term counts as missing from a sum only if it is this many times the sum's rounding.
_VISIBLE = 16


class Side(NamedTuple):
    """An operand in high precision, and how the job quantizes it."""

    slab: Slab
    amax: Any
    scheme: Scheme
    scale: Any = None  # the job's own, where there is one for the whole tensor

    def emulated(self, draw: int = 0) -> Any:
        values = self.slab.values
        generator = None
        if self.scheme.stochastic:
            generator = torch.Generator(values.device).manual_seed(draw)
        return quantize(values, self.scheme, generator, self.amax).dequantize()

    def as_scaled(self) -> Any:
        return nearest(self.slab.values.float() / self.scale, self.scheme.element) * self.scale


class Result(NamedTuple):
    """What a GEMM wrote is `base + alpha * product`, rounded to its type."""

    values: Any
    dtype: Any
    base: Any = 0.0  # a tensor, if there is one
    alpha: float = 1.0
    scheme: Scheme | None = None  # if it is written quantized

    def product(self) -> Any:
        values = self.values - self.base if torch.is_tensor(self.base) else self.values
        return values if self.alpha == 1 else values / self.alpha


def compare(left: Side, right: Side, result: Result, *, knows_scales: bool = True) -> Figures:
    """With random rounding or unknown scales, the recipe's error is the worst of a few."""
    exact = exact_product(left, right)

    def error_of(product: Any) -> Any:
        written = (result.base + result.alpha * product).to(result.dtype).float()
        if result.scheme:
            written = quantize(written, result.scheme._replace(stochastic=False)).dequantize()
        return distance((written - result.base) / result.alpha, exact)

    real = result.product()
    cast = left.emulated(), right.emulated()
    errors = [error_of(cast[0] @ cast[1].mT)]
    if left.scheme.stochastic or right.scheme.stochastic:
        errors += [error_of(left.emulated(n) @ right.emulated(n).mT) for n in range(1, _DRAWS)]
    elif not knows_scales and left.scheme.scale == "fp32":
        a, b = (side._replace(scheme=side.scheme._replace(scale="pow2")) for side in (left, right))
        errors.append(error_of(a.emulated() @ b.emulated().mT))
    figures = against_exact(real, exact, torch.stack(errors).amax(0))
    if left.scale is not None and right.scale is not None:
        cast = left.as_scaled(), right.as_scaled()
        figures["scaled_error"] = error_of(cast[0] @ cast[1].mT)
    for name, side, values in zip(("left", "right"), (left, right), cast, strict=True):
        figures |= {f"{name}_{key}": value for key, value in _range(side, values).items()}
    return figures | _zeros(result, real, exact) | {"kurtosis": _kurtosis(left.slab.values)}


def against_exact(real: Any, exact: Any, recipe_error: Any) -> Figures:
    size = norm(exact)
    unit = size[..., None, None]
    return {
        "size": size,
        "error": norm(real - exact) / size,
        "gain": ((real / unit) * (exact / unit)).sum(MATRIX),
        "recipe_error": recipe_error,
    }


def finite_values(figures: Figures) -> dict[str, float | None]:
    """Fetches those that are still on the device. None is one that is not finite."""
    on_device = {name: x for name, x in figures.items() if torch.is_tensor(x)}
    values = figures | fetched(on_device)[0] if on_device else figures
    return {name: x if math.isfinite(x) else None for name, x in values.items()}


def fetched(figures: Figures) -> list[Figures]:
    """Those of each call in a stack, as numbers on the host."""
    calls = torch.stack([each.float().reshape(-1) for each in figures.values()], 1).tolist()
    return [dict(zip(figures, values, strict=True)) for values in calls]


def exact_product(left: Side, right: Side) -> Any:
    return left.slab.values.float() @ right.slab.values.float().mT


def drift(left: Side, right: Side) -> Any:
    """The most that Hopper's fast FP8 accumulation may lose, as a share of the product.

    It cuts each term to the running sum's precision, which adds up only where terms share a sign.
    """
    a, b = left.slab.values.float(), right.slab.values.float()
    coherence = norm(a @ b.mT) / norm(a.abs() @ b.abs().mT)
    return coherence * min(a.shape[-1] * _LOSS_OF_A_TERM, _MOST_LOSS)


def staleness(weight: Side, values: Any, scales: Any) -> Figures:
    """How much further a cached copy is from the weight than a new one, and in how many values."""
    weight = weight._replace(scheme=weight.scheme._replace(hadamard=False, stochastic=False))
    exact, cached = weight.slab.values.float(), values * scales
    # Weights that lie on the grid already lose nothing to a new cast, but some to an older scale.
    least = 0.08 if weight.scheme.element == "e2m1" else 0.025
    ratio = distance(cached, exact) / distance(weight.emulated(), exact).clamp(min=least)
    # With the copy's own scales, so that it does not matter how the job chooses them.
    new = nearest(exact / scales, weight.scheme.element) * scales
    # A value halfway between two others may go either way.
    is_outdated = (cached - exact).abs() > (new - exact).abs() + _TIE * exact.abs()
    return {"staleness": ratio, "outdated": is_outdated.float().mean()}


def distance(values: Any, exact: Any) -> Any:
    return norm(values - exact) / norm(exact)


def norm(matrix: Any) -> Any:
    return torch.linalg.vector_norm(matrix, dim=MATRIX)


def _range(side: Side, cast: Any) -> Figures:
    """The shares of an operand's nonzero values, or rows, that its scales do not fit."""
    exact = (hadamard(side.slab.values) if side.scheme.hadamard else side.slab.values).float()
    is_set, sizes = exact != 0, exact.norm(dim=-1)
    is_lost, rows = (cast - exact).norm(dim=-1) > _LOST * sizes, (sizes > 0).sum(-1)
    lost, copies = is_lost.sum(-1), _most_copies(sizes, exact.sum(-1), is_lost)
    count, is_flushed = is_set.sum(MATRIX).clamp(min=1), is_set & (cast == 0)
    is_material = exact.abs() > sizes[..., None] * (_MATERIAL / math.sqrt(exact.shape[-1]))
    figures = {
        "flushed": is_flushed.sum(MATRIX) / count,
        "flushed_material": (is_flushed & is_material).sum(MATRIX) / count,
        "lost": lost / rows.clamp(min=1),
        "lost_apart": (lost - copies) / (rows - copies).clamp(min=1),
    }
    if side.scale is not None:
        limit = LARGEST[side.scheme.element] * side.scale
        # Up to half a step beyond the limit, clipping is no worse than rounding.
        figures["clipped"] = (exact.abs() > limit * 1.07).sum(MATRIX) / count
        figures |= {"headroom": limit / side.amax, "scale": 1 / side.scale}
    return figures


def _most_copies(sizes: Any, sums: Any, among: Any) -> Any:
    """How often the commonest of these rows occurs, or 0 if none repeats."""
    same_size, same_sum = (each[..., None] == each[..., None, :] for each in (sizes, sums))
    most = (same_size & same_sum & among[..., None, :]).sum(-1).amax(-1)
    return most * (most > 1)


def _zeros(result: Result, real: Any, exact: Any) -> Figures:
    """The shares of values, and of whole channels, that only the real product has as zero.

    `blank` values are zero in both. What a GEMM adds to may swallow a small term, which is no zero.
    """
    rounding = abs(result.base) * (torch.finfo(result.dtype).eps / abs(result.alpha or 1))
    is_zero, is_due = real.abs() <= rounding / 2, exact.abs() > _VISIBLE * rounding
    return {
        "zeroed": (is_zero & is_due).float().mean(MATRIX),
        "silenced": (is_zero.all(-2) & is_due.any(-2)).float().mean(-1),
        "blank": (is_zero & (exact == 0)).float().mean(MATRIX),
    }


def _kurtosis(rows: Any) -> Any:
    """The mean of the rows' own, about zero, so that it hardly matters which are sampled."""
    rows = rows.float()
    squares = (rows / rows.abs().amax(-1, keepdim=True)).square()
    return (squares.square().mean(-1) / squares.mean(-1).square()).nanmean(-1)
