"""A pass says what it covers. Real audits, and copies of them that a test has changed."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from output_support import in_every_format
from support import ROOT, RUNS, fp4audit, real, report_on, saved
from traces import recorded

from fp4audit import report
from fp4audit.audit import store
from fp4audit.audit.model import NUMBERS_ASKED, Gemm

DATA = ROOT / "tests" / "data" / "numerics"
HEALTHY, GRAPHS = DATA / "healthy_delayed.fp4audit.xz", DATA / "graphs.fp4audit.xz"


def audit(name="healthy_delayed"):
    """Unless named, four layers whose twelve passes are equal work."""
    return report(DATA / f"{name}.fp4audit.xz").audit


def without_numbers(changed, is_asked=None):
    changed.numerics, changed.updates = [], []
    changed.options += [] if is_asked is None else [NUMBERS_ASKED[is_asked]]
    return changed


def as_ranks(changed, ranks, world_size):
    changed.run.world_size = world_size
    for table in store.TABLES:
        rows = getattr(changed, table)
        if rows and hasattr(rows[0], "rank"):
            setattr(changed, table, [replace(row, rank=rank) for rank in ranks for row in rows])
    return changed


def outcome(result):
    return result.code, result.json["numbers_judged"], result.json["precision_only"]


def verdict_line(*arguments):
    return fp4audit("report", *arguments).stdout.splitlines()[-1]


def test_a_healthy_eager_run_passes_with_all_of_its_numbers():
    line = verdict_line(HEALTHY)

    assert line.startswith("PASS: FP8 ran as requested")
    assert line.endswith("numbers judged for 100% of the quantized work")


@pytest.mark.parametrize(
    ("name", "cause", "fix"),
    [
        ("titan_compiled", "compiled region", "`TORCHDYNAMO_DISABLE=1`"),
        ("graphs", "CUDA graph", "drop `--cuda-graph-impl`"),
    ],
)
def test_no_pass_where_no_number_was_looked_at(name, cause, fix):
    result = fp4audit("report", "--format", "json", DATA / f"{name}.fp4audit.xz")

    (gap,) = result.json["gaps"]
    assert outcome(result) == (3, 0, False)
    assert cause in gap["message"] and fix in gap["fix"] and "--no-numerics" in gap["fix"]
    assert fix in result.json["unjudged"]["wrong-result"]


@pytest.mark.parametrize(
    "settings",
    [
        'preset = "strict"',
        '[[allow]]\nmodules = ["*"]\nreason = "all"',
        '[rules.wrong-result]\nseverity = "note"',
        "allow_high_precision = 100",
    ],
)
def test_no_setting_makes_unjudged_numbers_judged(settings, tmp_path):
    (tmp_path / "fp4audit.toml").write_text(settings)

    assert outcome(fp4audit("report", "--format", "json", GRAPHS, cwd=tmp_path)) == (3, 0, False)


@pytest.mark.parametrize(
    ("rows", "code", "share", "shown"), [(500, 0, 0.95, "95%"), (504, 3, 0.9496, "94%")]
)
def test_the_share_is_of_work_and_never_rounded_up(rows, code, share, shown, tmp_path):
    changed = audit()
    unjudged = changed.numerics[0] = replace(changed.numerics[0], error=None, unjudged="gathered")
    quantized = [gemm for gemm in changed.gemms if gemm.executed == "fp8"]
    for gemm in quantized:
        is_unjudged = (gemm.module, gemm.pass_) == (unjudged.module, unjudged.pass_)
        gemm.m, gemm.k, gemm.n = 11 * rows if is_unjudged else 10_000 - rows, 1024, 1024

    assert outcome(report_on(changed, tmp_path)) == (code, share, False)
    text = fp4audit("report", saved(changed, tmp_path)).text
    assert f"numbers judged for {shown} of the quantized work" in text
    assert text.count("could not judge those") == 1


@pytest.mark.parametrize(("seen", "code"), [(0.96, 0), (0.25, 3), (0.0, 3)])
def test_a_pass_weighs_by_the_calls_that_were_looked_at(seen, code, tmp_path):
    """Constructed from a healthy run."""
    changed = audit()
    changed.numerics = [replace(x, seen_share=seen, unjudged="memory") for x in changed.numerics]

    result = report_on(changed, tmp_path)

    assert (result.code, result.json["numbers_judged"]) == (code, seen)
    assert (f"({1 - seen:.0%}): too little GPU memory" in result.gaps) == bool(code)


def test_a_recomputation_counts_with_its_fprop(tmp_path):
    changed = audit()
    changed.gemms += [replace(g, pass_="recompute") for g in changed.gemms if g.pass_ == "fprop"]
    assert outcome(report_on(changed, tmp_path)) == (0, 1, False)

    changed.numerics = [row for row in changed.numerics if row.pass_ != "fprop"]
    assert outcome(report_on(changed, tmp_path)) == (3, 0.5, False)


def test_quantized_gemms_of_no_layer_are_unjudged_work(tmp_path):
    changed = audit()
    quantized = [gemm for gemm in changed.gemms if gemm.executed == "fp8"]
    time = sum(gemm.total_gemm_us for gemm in quantized)
    changed.gemms.append(
        Gemm(0, None, "unknown", "fp8", 1, kernel=quantized[0].kernel, gemm_us=time)
    )

    result = report_on(changed, tmp_path)

    assert outcome(result) == (3, 0.5, False)
    assert "no pass of a known linear layer" in result.gaps


def test_one_rank_without_numbers_is_not_lost_among_many(tmp_path):
    changed = as_ranks(audit(), range(64), 64)
    changed.numerics = [row for row in changed.numerics if row.rank != 37]

    result = report_on(changed, tmp_path)

    assert outcome(result) == (3, 63 / 64, False)
    assert "No numbers of rank 37" in result.gaps


def test_ranks_weigh_by_their_work(tmp_path):
    changed = as_ranks(audit(), range(2), 2)
    for gemm in changed.gemms:
        gemm.calls *= 9 if gemm.rank == 0 else 1
    changed.numerics = [row for row in changed.numerics if (row.rank, row.pass_) != (1, "wgrad")]

    assert outcome(report_on(changed, tmp_path)) == (0, pytest.approx(29 / 30), False)


@pytest.mark.parametrize("other", ["no-numerics", "older"])
@pytest.mark.parametrize(("name", "code"), [("healthy_delayed", 3), ("wrong_scales", 1)])
def test_a_node_without_numbers_hides_nothing_of_the_others(other, name, code, tmp_path):
    second = without_numbers(audit(name), False if other == "no-numerics" else None)
    second.format = 3 if other == "no-numerics" else 2
    (nodes := tmp_path / "nodes").mkdir()
    for rank, node in enumerate((audit(name), second)):
        saved(as_ranks(node, [rank], 2), tmp_path).rename(nodes / f"{rank}.fp4audit")

    result = fp4audit("report", "--format", "json", "--save", tmp_path / "all.fp4audit", nodes)

    assert outcome(result) == (code, 0.5, False)
    assert "on rank 1 (50%): no numbers were recorded" in result.gaps
    again = fp4audit("report", "--format", "json", tmp_path / "all.fp4audit")
    assert outcome(again) == outcome(result)


@pytest.mark.parametrize(
    ("is_asked", "expected"),
    [(True, (3, 0, False)), (False, (0, None, True)), (None, (0, None, True))],
)
def test_numbers_that_were_asked_for_and_never_recorded_are_missing(is_asked, expected, tmp_path):
    assert outcome(report_on(without_numbers(audit(), is_asked), tmp_path)) == expected


def test_an_audit_that_cannot_tell_is_taken_to_have_asked(tmp_path):
    changed = without_numbers(audit())
    for gemm in changed.gemms:
        gemm.pass_ = "unknown"

    assert outcome(report_on(changed, tmp_path)) == (3, 0, False)


@pytest.mark.parametrize(
    ("steps", "fix"),
    [(9, "`--warmup 3 --steps 2`"), (6, "`--warmup 1 --steps 1`"), (5, "Let it run 12 steps")],
)
def test_a_short_script_is_told_the_options_that_fit_it(steps, fix, tmp_path):
    changed = audit()
    changed.steps = changed.steps[:steps]
    changed.numerics = [replace(row, error=None, unjudged="short") for row in changed.numerics]

    result = report_on(changed, tmp_path)

    assert result.code == 3 and fix in result.gaps


@pytest.mark.parametrize(
    "path",
    [real("clean_current"), real("torchao_eager"), RUNS / "moe.tar.xz", "te_fp8_healthy.sqlite"],
    ids=["format 1", "format 2", "run", "trace"],
)
def test_where_numbers_were_not_asked_for_the_verdict_line_says_so(path):
    path = recorded(path) if isinstance(path, str) else path

    line = verdict_line(path)

    assert line.startswith("PASS") and line.endswith("covers precision only")
    assert (report(path).numbers_judged, report(path).precision_only) == (None, True)


def test_a_baseline_has_no_numbers_to_judge(tmp_path):
    changed = audit("no_format")

    assert outcome(report_on(changed, tmp_path, "--expect", "bf16")) == (0, None, False)


def test_a_rehearsal_has_its_numbers_judged():
    result = report(ROOT / "tests" / "data" / "rehearsal" / "fake_backend.tar.xz")

    assert (result.verdict, result.numbers_judged) == ("pass", 1)


@pytest.mark.parametrize(
    ("path", "share", "words"),
    [
        (HEALTHY, 1.0, "numbers judged for 100%"),
        (GRAPHS, 0.0, "numbers judged for 0%"),
        (real("clean_current"), None, "covers precision only"),
    ],
    ids=["all", "none", "not asked"],
)
def test_every_format_says_what_the_verdict_covers(path, share, words, tmp_path):
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}

    _, files = in_every_format(path, tmp_path, env=github)

    for suffix in ("txt", "md", "html", "sarif", "xml"):
        assert words in files[suffix], suffix
    assert words in (tmp_path / "summary").read_text()
    assert json.loads(files["json"])["numbers_judged"] == share
    assert json.loads(files["sarif"])["runs"][0]["properties"]["numbers_judged"] == share
    properties = ElementTree.fromstring(files["xml"].encode()).iter("property")
    values = {each.get("name"): each.get("value") for each in properties}
    assert json.loads(values.get("numbers_judged", "null")) == share


def test_init_needs_no_numbers(tmp_path):
    assert fp4audit("init", GRAPHS, cwd=tmp_path).code == 0
    assert (tmp_path / "fp4audit.toml").exists()
