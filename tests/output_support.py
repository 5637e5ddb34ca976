"""Audits that are hard to show, and one run that writes every format."""

import json
from dataclasses import replace

from support import fp4audit, recording, saved

from fp4audit.audit import store
from fp4audit.audit.model import Audit, Gap, LogLine, Note, Run
from fp4audit.bench import store as bench_store
from fp4audit.bench.record import Measurement, Timing

SUFFIXES = ("txt", "json", "sarif", "xml", "md", "html")
# What each format, a terminal or a CI runner would act on if it were not kept as text.
MARKUP = (
    "x\n::error::line ::warning::wrapped ##[error]inline \x1b[2J\u202e\ufffe 100%0A [bold]"
    "</title><script>alert(1)</script>]]> `a|b` [link](target) @team {0} \u5c42"
)


def in_every_format(path, folder, *options, env=None):
    """The command's result, and each file's text by its suffix."""
    files = {suffix: folder / f"report.{suffix}" for suffix in SUFFIXES}
    outputs = [word for file in files.values() for word in ("-o", file)]
    result = fp4audit("report", *outputs, *options, path, cwd=folder, env=env)
    assert "Traceback" not in result.stderr
    return result, {suffix: file.read_text(encoding="utf-8") for suffix, file in files.items()}


def empty():
    return Audit(Run("probe"))


def with_markup_everywhere():
    audit = recording("outside_autocast")
    audit.run.command = audit.run.gpu = MARKUP
    for row in (*audit.layers, *audit.gemms):
        row.module = row.module and f"::{row.module}.{MARKUP}"
    for gemm in audit.gemms:
        gemm.kernel, gemm.source = MARKUP, f"a,b::{MARKUP}:12"
    audit.log_lines.append(LogLine("recipe-changed", MARKUP))
    audit.notes.append(Note(f"::notice::{MARKUP}"))
    audit.gaps.append(Gap(MARKUP, f"::stop-commands::{MARKUP}"))
    return audit


def replicated(name, world_size, faulty_ranks, faulty_layer):
    """A recording's rank many times over, with one layer in BF16 on some."""
    audit = recording(name)
    audit.run.world_size = world_size
    for table in store.TABLES:
        rows = getattr(audit, table)
        if rows and hasattr(rows[0], "rank"):
            setattr(audit, table, [replace(r, rank=n) for n in range(world_size) for r in rows])
    for gemm in audit.gemms:
        if gemm.rank in faulty_ranks and gemm.module.startswith(faulty_layer):
            gemm.executed = gemm.dispatched = "bf16"
    return audit


def timed_at_fixed_rates(audit, folder):
    """Saved results of `bench` for an audit's shapes, with times that follow from their work."""
    teraflops = {
        ("bf16", "autocast"): 700,
        ("bf16", "pre-quantized"): 700,
        ("current", "autocast"): 1100,
        ("current", "pre-quantized"): 1400,
    }
    path = folder / "constructed.bench.json"
    for gemm in audit.gemms:
        gemm.spread_us = 0.0  # only a steady step is projected
    fp4audit("bench", saved(audit, folder), "--shapes-only", "--save", path)
    record = bench_store.from_document(json.loads(path.read_text()))
    record.gpu, record.constructed = record.workload.job.gpu, "fixed rates"
    for shape in record.workload.shapes:
        for (recipe, mode), rate in teraflops.items():
            passes = dict.fromkeys(shape.calls, Timing([[shape.flops / rate / 1e6]]))
            record.measurements.append(Measurement(shape.name, recipe, mode, passes))
    bench_store.save(record, path)
    return path


def waive(folder, pattern):
    (folder / "fp4audit.toml").write_text(
        f'[[allow]]\nmodules = ["{pattern}"]\nrule = "precision-fallback"\nreason = "a BF16 tail"\n'
    )
