"""What the page of an audit shows."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from fp4audit.audit.model import Audit
from fp4audit.checks import dgrad_slowdown, quantization_dominated
from fp4audit.precision import is_low
from fp4audit.render import facts, rehearsal
from fp4audit.render.closing import Closing
from fp4audit.render.html.audit_charts import (
    budget_chart,
    casts_chart,
    dgrad_chart,
    memory_chart,
    traffic_table,
)
from fp4audit.render.html.charts import precision_colour
from fp4audit.render.html.error_map import error_map
from fp4audit.render.html.page import Table, Tile, write_page
from fp4audit.render.html.precision_maps import layer_map, rank_map
from fp4audit.render.html.timeline import timeline_chart
from fp4audit.render.layer_rows import Excerpt, layer_rows
from fp4audit.render.marks import Mark, Marks
from fp4audit.render.summary import reason, run_facts
from fp4audit.verdict.judge import Report
from fp4audit.wording import duration

_MOST_LAYER_ROWS, _MOST_KERNELS, _MOST_LOG_LINES = 100, 20, 50


class GemmKernel(NamedTuple):
    name: str
    precision: str
    colour: str
    mark: Mark | None
    share: float  # of all ranks' GEMM time


def write(report: Report, out: TextIO) -> None:
    write_page(__package__, "templates/audit.html", _values(report), out)


def _values(report: Report) -> dict[str, object]:
    audit, marks = report.audit, Marks(report)
    closing = Closing(report)
    slow_casts = _named_by(report, quantization_dominated.RULE)
    slow_dgrad = _named_by(report, dgrad_slowdown.RULE)
    # A median over many layers would hide the few that a warning is about.
    rows = layer_rows(report, apart=lambda module: (module in slow_casts, module in slow_dgrad))
    return {
        "verdict": report.verdict,
        "reason": reason(report),
        "subject": run_facts(audit),
        "constructed": audit.run.constructed,
        "tiles": list(_tiles(report, closing)),
        "closing": closing.rows(),
        "findings": report.findings,
        "gaps": report.gaps,
        "has_ranks": len(audit.ranks) > 1,
        "is_unsteady": audit.run.is_probed and not report.timed_steps,
        "has_steps": any(rank.steps for rank in audit.ranks),
        "rehearsal": _rehearsal(report),
        "conclusions": [("note", sentence) for sentence in rehearsal.conclusions(report)],
        "layer_map": layer_map(audit, marks),
        "error_map": error_map(report),
        "rank_map": rank_map(audit, marks),
        "budget": budget_chart(audit, report.busiest_rank),
        "timeline": timeline_chart(report),
        "traffic": traffic_table(audit),
        "casts": casts_chart(rows, slow_casts),
        "dgrad": dgrad_chart(rows, slow_dgrad),
        "memory": memory_chart(audit),
        "layers": Excerpt.of(rows, _MOST_LAYER_ROWS),
        "kernels": _gemm_kernels(audit, marks),
        "remarks": list(facts.remarks(report)),
        "run": list(_run(audit)),
    }


def _rehearsal(report: Report) -> Table | None:
    rows = [rehearsal.cells(report, turn) for turn in rehearsal.turns(report)]
    return Table(["Rank", "Memory", "Time", "Traffic"], rows) if rows else None


def _named_by(report: Report, rule: str) -> dict[str, str]:
    findings = (finding for finding in report.findings if finding.rule == rule)
    return {module: rule for finding in findings for module in finding.where.modules}


def _tiles(report: Report, closing: Closing) -> Iterator[Tile]:
    audit, default = report.audit, report.intent.default
    if default.precision:
        yield Tile("Requested", default.precision.upper(), f"by {default.asked_by}")
    if shares := report.precision_shares:
        low = sum(share for precision, share in shares.items() if is_low(precision))
        is_met = default.precision in shares
        name = (default.precision or "").upper() if is_met else "low precision"
        share = shares[default.precision or ""] if is_met else low
        yield Tile(f"GEMM work in {name}", f"{share:.1%}", facts.work(shares))
    if steps := facts.step_durations(audit, report.busiest_rank.rank):
        (name, time), *others = reversed(steps.items())
        beside = [f"{duration(other)} {how}" for how, other in others]
        yield Tile("Step", duration(time), "; ".join([name, *beside]))
    if closing.step:
        yield Tile("Whole step against BF16", closing.gain, closing.basis)
    if peaks := facts.peak_memory(audit):
        (meter, size), *rest = peaks.items()
        beside = [f"{facts.gib(other)} by {by}" for by, other in rest]
        yield Tile("Peak memory", facts.gib(size), "; ".join([f"by {meter}", *beside]))


def _gemm_kernels(audit: Audit, marks: Marks) -> list[GemmKernel]:
    times: dict[tuple[str, str, Mark | None], float] = defaultdict(float)
    for gemm in audit.gemms:
        if gemm.kernel:
            times[gemm.kernel, gemm.executed, marks.of(gemm)] += gemm.total_gemm_us
    total = sum(times.values()) or 1
    longest = sorted(times.items(), key=lambda item: -item[1])[:_MOST_KERNELS]
    return [
        GemmKernel(name, precision.upper(), precision_colour(precision), mark, time / total)
        for (name, precision, mark), time in longest
    ]


def _run(audit: Audit) -> Iterator[tuple[str, str]]:
    run = audit.run
    known = {
        "recorded": run.created,
        "read from": run.profiler or run.source,
        "GPU": run.gpu,
        "capability": run.compute_capability,
        "clock": facts.clock(audit),
        "versions": ", ".join(f"{name} {version}" for name, version in run.versions.items()),
        "settings": " ".join(f"{name}={value}" for name, value in run.settings.items()),
    }
    yield from ((label, value) for label, value in known.items() if value)
    for recipe in audit.recipes:
        options = ", ".join(f"{name}={value}" for name, value in recipe.options.items())
        yield "recipe", f"{recipe.name}({options})"
    yield from (("log", line.text) for line in audit.log_lines[:_MOST_LOG_LINES])
