"""Tells which GEMM of one run is which of another, by their results.

A compiler reorders, repeats, merges and drops GEMMs, so their order would not tell.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import torch

from ..operands.compiled import Product, product_of

_SAME, _UNRELATED = 0.2, 0.9
_NOT_FINITE = 1e6  # a figure has to be finite to be kept
_FITS = 3


def distances(
    own: Sequence[Product], others: Sequence[Product], rescaled: Container[int | None]
) -> dict[int, float]:
    """How far each of `own` is from its furthest counterpart, by its place.

    Those that are `rescaled` have their scales applied later, and two runs may choose others.
    """
    kinds: dict[Any, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    for place, product in enumerate(own):
        kinds[product.kind][0].append(place)
    for product in others:
        kinds[product.kind][1].append(product.values.flatten())
    found: dict[int, float] = {}
    for places, values in kinds.values():
        if places and values:
            a, b = torch.stack([own[at].values.flatten() for at in places]), torch.stack(values)
            a, b = (each.double().nan_to_num(1e30, 1e30, 1e30) for each in (a, b))
            sizes = a.norm(dim=1)[:, None].maximum(b.norm(dim=1)).clamp(min=1e-30)
            for row, column in _pairs((torch.cdist(a, b) / sizes).clamp(max=_UNRELATED).cpu()):
                place, shape = places[row], own[places[row]].values.shape
                error = _distance(b[column].view(shape), a[row].view(shape), place in rescaled)
                found[place] = max(error, found.get(place, 0.0))
    return found


def source_of(
    result: Any, products: Sequence[Product], places: Sequence[int]
) -> tuple[int | None, bool]:
    """The place of the GEMM that made this tensor, and whether its result was rescaled."""
    pairs = [
        (place, products[place].values, form.values)
        for form in map(product_of, (result, result.mT))
        for place in places
        if products[place].kind[:2] == form.kind
    ]
    if not pairs:
        return None, False
    place, a, b = max(pairs, key=lambda x: float((x[1].sign() * x[2].sign()).nansum()))
    return place, _distance(a.double(), b.double(), False) > _SAME


def _distance(values: Any, base: Any, is_rescaled: bool) -> float:
    """If it `is_rescaled`, but for a factor on each row and on each column."""
    for axis in (0, 1) * _FITS if is_rescaled else ():
        factors = (values * base).sum(axis, True) / values.square().sum(axis, True)
        values = values * factors.nan_to_num(1.0).clamp(0.25, 4.0)
    return min(float((values - base).norm() / base.norm().clamp(min=1e-30)), _NOT_FINITE)


def _pairs(costs: Any) -> list[tuple[int, int]]:
    """The closest first, one to one, and unrelated ones in order. The rest repeat one of those."""
    rows, columns = (set(range(size)) for size in costs.shape)
    pairs, order = [], costs.flatten().argsort(stable=True).tolist()
    for row, column in (divmod(place, costs.shape[1]) for place in order):
        if row in rows and column in columns:
            rows.remove(row)
            columns.remove(column)
            pairs.append((row, column))
    pairs += [(int(costs[:, column].argmin()), column) for column in columns]
    # One without a counterpart was merged with an equal GEMM, or else dropped.
    equal = ((row, int(costs[row].argmin())) for row in rows)
    return pairs + [pair for pair in equal if costs[pair] < _SAME]
