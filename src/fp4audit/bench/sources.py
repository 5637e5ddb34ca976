"""From what the user gives to a workload, or to results that were saved earlier."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fp4audit import limits
from fp4audit.bench import store
from fp4audit.bench.architecture import Architecture, workload_of
from fp4audit.bench.hugging_face import read_config
from fp4audit.bench.recipes import PASSES
from fp4audit.bench.record import Record, Shape, Workload
from fp4audit.errors import InputError
from fp4audit.policy.settings import Settings
from fp4audit.readers.formats import Format, detect
from fp4audit.readers.unpack import open_contents

_SIZE = r"([1-9][0-9]{0,19})"
_SHAPE = re.compile(rf"{_SIZE}x{_SIZE}x{_SIZE}(?:/{_SIZE})?")


def read_source(
    path: Path | None, shapes: Sequence[str], flags: Mapping[str, object], settings: Settings
) -> Workload | Record:
    """Reads what is to be timed. `flags` holds an architecture's fields that were options."""
    if shapes:
        if path:
            raise InputError(f"give either --shapes or {path}, not both")
        _refuse(flags, "--shapes")
        return _listed(shapes)
    if path is None:
        if not flags:
            raise InputError(
                "give a config.json, an audit, saved results, --shapes, or --hidden-size and "
                "--intermediate-size"
            )
        return _derived(flags, None, [])
    if path.is_dir() and (path / "config.json").exists():
        path /= "config.json"
    if path.is_dir() or (content := _read_json(path)) is None:
        return _audited(path, flags, settings)
    try:
        document = _parse(content)
        if store.is_saved(document):
            _refuse(flags, "saved results")
            return store.from_document(document)
        fields, notes = read_config(document)
        return _derived(fields | dict(flags), path, notes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _listed(arguments: Sequence[str]) -> Workload:
    shapes = {}
    words = ",".join(arguments).lower().replace(" ", "").strip(",").split(",")
    limits.require_at_most(len(words), limits.BENCH_SHAPES, "--shapes")
    for word in words:
        match = _SHAPE.fullmatch(word)
        if not match:
            raise InputError(
                f"--shapes {word}: write MxKxN (tokens, inputs, outputs), such as "
                "8192x4096x16384, or MxKxN/EXPERTS"
            )
        tokens, inputs, outputs, experts = map(int, match.groups(1))
        limits.require_at_most(max(tokens, inputs, outputs), limits.BENCH_SIZE, f"--shapes {word}")
        if tokens % experts:
            raise InputError(f"--shapes {word}: {experts} experts cannot share {tokens} tokens")
        shapes[word] = Shape(word, tokens, inputs, outputs, dict.fromkeys(PASSES, 1), experts)
    return Workload("listed shapes", list(shapes.values()))


def _derived(fields: Mapping[str, Any], config: Path | None, notes: list[str]) -> Workload:
    for name in ("hidden_size", "intermediate_size"):
        if not fields.get(name):
            raise InputError(f"the {name.replace('_', ' ')} is missing; give {_option(name)}")
    model = Architecture(**fields)
    if "sequence_length" not in fields:
        notes = [*notes, f"The gain depends on the tokens: give {_option('sequence_length')}."]
    gating = "gated " if model.gated_mlp else ""
    sizes = f"hidden {model.hidden_size}, {gating}intermediate {model.intermediate_size}"
    return workload_of(model, f"{config}: {sizes}" if config else sizes, notes)


def _audited(path: Path, flags: Mapping[str, object], settings: Settings) -> Workload:
    # Imported here because they bring numpy, which --shapes-only has no use for.
    from fp4audit.bench.job_shapes import workload_of_audit
    from fp4audit.kernels.classifier import Classifier
    from fp4audit.loading.inputs import load_job

    _refuse(flags, "an audit")
    audit = load_job([path], Classifier(settings.kernels))
    try:
        return workload_of_audit(audit, settings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _read_json(path: Path) -> bytes | None:
    """The contents, plain or packed. None for the formats of audits and runs."""
    with open_contents(path) as contents:
        if detect(contents) in (Format.SQLITE, Format.TAR, Format.ZIP):
            return None
        content = contents.read(limits.BENCH_FILE_BYTES + 1)
    if len(content) > limits.BENCH_FILE_BYTES:
        raise limits.too_large(path, limits.BENCH_FILE_BYTES, "a config.json or saved results")
    return content


def _parse(content: bytes) -> dict[str, object]:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"neither an audit nor valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise InputError("neither saved results nor a Hugging Face config: it holds no JSON object")
    return document


def _refuse(flags: Mapping[str, object], source: str) -> None:
    if flags:
        raise InputError(f"{_option(next(iter(flags)))} does not go with {source}")


def _option(field: str) -> str:
    return "--" + field.replace("_", "-")
