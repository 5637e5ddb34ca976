"""Saved results: a record as versioned JSON. The output of `--format json` holds one too."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import msgspec

from fp4audit import limits
from fp4audit.bench.recipes import MODES, PASSES, RECIPES
from fp4audit.bench.record import Record
from fp4audit.errors import InputError
from fp4audit.files import written_whole

SUFFIX = ".bench.json"
KIND = "fp4audit bench"
SCHEMA = 1


def to_document(record: Record) -> dict[str, object]:
    # Without asdict, msgspec leaves out the defaults of fields that an older file lacked.
    return {"schema": SCHEMA, "kind": KIND, "record": msgspec.to_builtins(asdict(record))}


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
        schema = msgspec.convert(document.get("schema"), int)
        if schema > SCHEMA:
            raise InputError(
                f"written by a newer fp4audit (schema {schema}; this one reads up to {SCHEMA}). "
                "Upgrade fp4audit."
            )
        record = msgspec.convert(document.get("record"), Record, strict=False)  # 8.0 is a count
        _check(record)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"the saved results are damaged: {error}") from error
    return record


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
