"""A benchmark as JSON. It holds the record too, so `bench` reads it like saved results."""

from dataclasses import asdict
from typing import TextIO

from fp4audit.bench import store
from fp4audit.bench.recipes import PASSES
from fp4audit.bench.results import BenchResult, Figure, KernelMatch, ShapeResult
from fp4audit.render.escaping import to_json


def write(result: BenchResult, out: TextIO) -> None:
    record = result.record
    saved = store.to_document(record)
    raw = saved.pop("record")
    document = saved | {
        "gpu": record.gpu,
        "constructed": record.constructed,
        "recommended": result.recommended,
        "advice": result.advice,
        "winners": result.winners,
        "left_out": record.left_out,
        "notes": result.notes,
        "gemms": [gemm for shape in result.shapes for gemm in _gemms(shape)],
        "shapes": [_shape(shape) for shape in result.shapes],
        "layer": [_figure(figure) for figure in result.layer],
        "model": [_figure(figure) for figure in result.model],
        "kernels": [_kernel(match) for match in result.kernels],
        "campaign": asdict(result.campaign) if result.campaign else None,
        "projections": [asdict(projection) for projection in result.projections],
    }
    # The samples go on one line: they are for programs, and would fill thousands.
    head = to_json(document, indent=2).removesuffix("\n}")
    out.write(f'{head},\n  "record": {to_json(raw)}\n}}\n')


def _gemms(result: ShapeResult) -> list[dict[str, object]]:
    shape = result.shape
    return [
        {"name": shape.name, "pass": pass_}
        | dict(zip("mkn", shape.mkn(pass_), strict=True))
        | {"groups": shape.experts, "calls": shape.calls[pass_]}
        for pass_ in PASSES
        if shape.calls[pass_]
    ]


def _shape(result: ShapeResult) -> dict[str, object]:
    fields = asdict(result)
    return {**fields.pop("shape"), **fields, "figures": list(map(_figure, result.figures))}


def _kernel(match: KernelMatch) -> dict[str, object]:
    fields = {name.rstrip("_"): value for name, value in asdict(match).items()}
    return fields | {"share_of_cublas": match.share_of_cublas}


def _figure(figure: Figure) -> dict[str, object]:
    return asdict(figure) | {"total_us": figure.total_us}
