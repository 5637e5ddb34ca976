"""A report as JSON."""

from dataclasses import asdict
from typing import TextIO

from fp4audit.audit.model import Audit, Gemm, Numbers
from fp4audit.figures.budget import step_budget
from fp4audit.figures.ranks import step_spreads, step_times
from fp4audit.policy.intent import Intent
from fp4audit.render import rehearsal, traffic
from fp4audit.render.escaping import to_json
from fp4audit.render.step_gain import StepGain
from fp4audit.verdict.finding import Finding
from fp4audit.verdict.idle import Idle
from fp4audit.verdict.judge import Report

SCHEMA = 1
_GEMM_KEYS = (
    *("m", "k", "n", "groups", "dispatched", "executed", "inferred", "scaling", "kernel", "calls"),
    *("gemm_us", "quantize_us", "bf16_us", "recipe", "source", "since_step", "overlapped"),
    "output_type",
)
_NUMBERS_KEYS = (
    *("error", "recipe_error", "scaled_error", "drift", "gain", "staleness"),
    *("outdated", "compiled_error", "kurtosis", "zeroed", "seen_share", "unjudged"),
)


def write(report: Report, out: TextIO) -> None:
    audit = report.audit
    head = {
        "schema": SCHEMA,
        "verdict": report.verdict,
        "numbers_judged": report.coverage.share,
        "precision_only": report.coverage.precision_only,
        "requested": report.intent.default.precision,
        "requested_by": report.intent.default.asked_by,
        "unrecorded_ranks": rehearsal.unrecorded_ranks(report),
        "rehearsal": rehearsal.as_json(report),
        "recipes": [asdict(recipe) for recipe in audit.recipes],
        "findings": [finding_as_json(f) | {"waived": f in report.waived} for f in report.findings],
        "gaps": [{"message": gap.message, "fix": gap.fix} for gap in report.gaps],
        "unjudged": report.unjudged,
        "notes": [note.message for note in audit.notes],
        "work_shares": report.precision_shares,
        "step_budget_us": step_budget(audit, report.busiest_rank.rank),
        "idle": list(map(asdict, Idle(report, report.busiest_rank.rank).causes)),
        "whole_step": StepGain(report).as_json(),
        "run": asdict(audit.run),
        "ranks": _ranks(audit),
        "log_lines": [asdict(line) for line in audit.log_lines],
    }
    # Row by row: a thousand ranks have a million of them.
    tables = {
        "gemms": (gemm_as_json(gemm, report.intent) for gemm in audit.gemms),
        "numerics": map(_numbers, audit.numerics),
        "gradients": map(asdict, audit.accumulations),
        "collectives": map(traffic.as_json, audit.collectives),
    }
    out.write(to_json(head, indent=2).removesuffix("\n}"))
    for name, rows in tables.items():
        out.write(f',\n  "{name}": [')
        for index, row in enumerate(rows):
            out.write(f"{',' if index else ''}\n    {to_json(row)}")
        out.write("\n  ]")
    out.write("\n}\n")


def write_error(message: str, out: TextIO) -> None:
    """Writes the document for exit code 2, where there is no verdict."""
    document = {"schema": SCHEMA, "verdict": None, "numbers_judged": None, "error": message}
    out.write(to_json({**document, "findings": [], "gemms": []}, indent=2) + "\n")


def finding_as_json(finding: Finding) -> dict[str, object]:
    fields = asdict(finding)
    del fields["brief_fix"], fields["lost_us"], fields["kind"]
    return {"rule": finding.rule, "severity": finding.severity, **fields.pop("where"), **fields}


def gemm_as_json(gemm: Gemm, intent: Intent) -> dict[str, object]:
    wanted = intent.of(gemm)
    identity = {"rank": gemm.rank, "module": gemm.module, "pass": gemm.pass_}
    request = {"requested": wanted.precision, "exempt": wanted.exempt}
    return identity | request | {key: getattr(gemm, key) for key in _GEMM_KEYS}


def _numbers(row: Numbers) -> dict[str, object]:
    identity = {"rank": row.rank, "module": row.module, "pass": row.pass_}
    operands = [] if row.error is None else [operand._asdict() for operand in row.operands]
    return identity | {key: getattr(row, key) for key in _NUMBERS_KEYS} | {"operands": operands}


def _ranks(audit: Audit) -> list[dict[str, object]]:
    figures = {}
    for key, phase in (("step", "measured"), ("untraced_step", "untraced")):
        figures[f"{key}_us"] = step_times(audit, phase)
        figures[f"{key}_spread"] = step_spreads(audit, phase)
    return [
        asdict(rank) | {key: by_rank.get(rank.rank) for key, by_rank in figures.items()}
        for rank in audit.ranks
    ]
