"""Saved results: a record as versioned JSON. The output of `--format json` holds one too."""

import json
import math
import types
import typing
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

from fp4audit import limits
from fp4audit.bench.recipes import MODES, PASSES, RECIPES
from fp4audit.bench.record import Record
from fp4audit.errors import InputError
from fp4audit.files import written_whole

SUFFIX = ".bench.json"
KIND = "fp4audit bench"
SCHEMA = 1
_LARGEST = 1e30  # beyond any real count, and far from overflowing the arithmetic


def to_document(record: Record) -> dict[str, object]:
    return {"schema": SCHEMA, "kind": KIND, "record": asdict(record, dict_factory=json_fields)}


def json_fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A dataclass's fields under their names in JSON, where `pass` is no keyword."""
    return {name.rstrip("_"): value for name, value in pairs}


def save(record: Record, path: Path) -> None:
    try:
        with written_whole(path) as draft:
            draft.write_text(json.dumps(to_document(record)) + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path}: cannot save the results: {error.strerror}") from error


def is_saved(document: Mapping[str, object]) -> bool:
    return document.get("kind") == KIND


def from_document(document: Mapping[str, object]) -> Record:
    try:
        schema = _decode(int, document.get("schema"), "schema")
        if schema > SCHEMA:
            raise InputError(
                f"written by a newer fp4audit (schema {schema}; this one reads up to {SCHEMA}). "
                "Upgrade fp4audit."
            )
        record: Record = _decode(Record, document.get("record"), "record")
        _check(record)
    except ValueError as error:
        raise InputError(f"the saved results are damaged: {error}") from error
    return record


def _decode(kind: Any, value: object, where: str) -> Any:
    """A value of JSON as the type that a field declares."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return kind(
            **{
                field.name: _decode(field.type, value.get(key), f"{where}.{key}")
                for field in fields(kind)
                if (key := field.name.rstrip("_")) in value
                or field.default is field.default_factory is MISSING
            }
        )
    if kind in (int, float) and isinstance(value, int | float) and type(value) is not bool:
        if 0 <= value < _LARGEST and (kind is float or value == math.floor(value)):
            return kind(value)
    elif kind in (str, bool) and type(value) is kind:
        return value
    raise ValueError(f"{where} is missing" if value is None else f"{where} is {value!r:.40}")


def _check(record: Record) -> None:
    shapes, job = record.workload.shapes, record.workload.job
    limits.require_at_most(len(shapes), limits.BENCH_SHAPES, "shapes")
    names = {shape.name for shape in shapes}
    _require(0 < len(shapes) == len(names), "each shape needs a name of its own")
    _require(record.left_out.keys() <= RECIPES.keys(), "an unknown recipe was left out")
    for shape in shapes:
        _require(shape.flops * shape.experts > 0, f"{shape.name} has a size of 0")
        has_calls = shape.calls.keys() == set(PASSES) and any(shape.calls.values())
        _require(has_calls, f"{shape.name} needs calls for each pass")
    for gemm in job.gemms if job else []:
        is_known = gemm.shape in names and gemm.pass_ in PASSES
        _require(is_known and gemm.gemm_us > 0, f"the job's {gemm.pass_} of {gemm.shape} is unfit")
    for each in record.measurements:
        label = f"{each.shape}, {each.recipe}, {each.mode}"
        is_known = each.shape in names and each.recipe in RECIPES and each.mode in MODES
        _require(is_known, f"unknown shape, recipe or mode in {label}")
        _require(bool(each.problem) or each.passes.keys() == set(PASSES), f"{label} lacks a pass")
        for timing in each.passes.values():
            has_times = all(samples and min(samples) > 0 for samples in timing.rounds or [[]])
            _require(has_times, f"{label} lacks times")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
