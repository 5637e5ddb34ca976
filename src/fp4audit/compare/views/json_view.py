"""A comparison as JSON."""

from dataclasses import asdict
from typing import TextIO

from fp4audit.compare.results import Comparison
from fp4audit.render.escaping import to_json
from fp4audit.render.json_report import finding_as_json

SCHEMA = 1


def write(comparison: Comparison, out: TextIO) -> None:
    memory = comparison.memory
    document = {
        "schema": SCHEMA,
        "verdict": comparison.verdict,
        "speedup": comparison.speedup,
        "speedup_spread": comparison.spread if comparison.speedup else None,
        "unequal_work": comparison.unequal_work,
        "max_slowdown": comparison.max_slowdown,
        "findings": [finding_as_json(finding) for finding in comparison.findings],
        "gaps": [{"message": gap.message, "fix": gap.fix} for gap in comparison.gaps],
        "warnings": comparison.warnings,
        "notes": comparison.notes,
        "base": asdict(comparison.base),
        "candidate": asdict(comparison.candidate),
        "waterfall": [
            asdict(part) | {"change_us": part.change_us} for part in comparison.waterfall
        ],
        "kernels": [
            asdict(each) | {"change": each.change, "change_us": each.change_us}
            for each in comparison.kernels
        ],
        "layers": [
            asdict(change) | {"changed_precision": change.changed_precision}
            for change in comparison.layers
        ],
        "gradients": asdict(comparison.gradients),
        "memory": asdict(memory) | {"predicted_bytes": memory.predicted_bytes},
    }
    out.write(to_json(document, indent=2) + "\n")
