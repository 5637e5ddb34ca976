"""The HTML pages, laid out by a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from output_support import (
    empty,
    replicated,
    timed_at_fixed_rates,
    with_markup_everywhere,
)
from support import ROOT, fp4audit, real, recording, saved
from traces import export_of
from traffic import audit_of, replicas, run_of

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")

# The report runs no script, so a page around it does the measuring.
_INSPECTOR = """<iframe src="report.html" style="width: WIDTHpx; height: 900px" onload="
  const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const shut = page.body.innerText;
  all('details').forEach(each => each.open = true);
  document.querySelector('pre').textContent = JSON.stringify({
    shut, open: page.body.innerText,
    sections: all('h2').map(each => each.textContent),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    height: page.documentElement.scrollHeight,
    background: getComputedStyle(page.body).backgroundColor,
    active: all('script, img, iframe, a, [src], [href]:not([href^=data])').length,
    hatched: all('.cell:has(.hatched) title').map(each => each.textContent),
    timeline: all('.timeline .label').map(each => each.innerText),
    shapes: all('.lanes path').map(each => [each.textContent, getComputedStyle(each).fill,
      each.getBoundingClientRect().right / each.closest('.lanes').getBoundingClientRect().right]),
    cells: all('.cell').map(each => each.getBBox().width),
  })"></iframe><pre></pre>"""
_FLAGS = (
    *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--allow-file-access-from-files"),
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
)


@pytest.fixture
def browse(tmp_path):
    """Runs a command, and tells what the browser makes of its page."""

    def look(command, *arguments, width=1100, dark=False):
        result = fp4audit(command, "-o", tmp_path / "report.html", *arguments, cwd=tmp_path)
        assert "Traceback" not in result.stderr
        inspector = tmp_path / "inspector.html"
        inspector.write_text(_INSPECTOR.replace("WIDTH", str(width)))
        own_flags = [
            f"--user-data-dir={tmp_path / 'profile'}",
            f"--blink-settings=preferredColorScheme={0 if dark else 1}",
        ]
        browser = [CHROMIUM, *_FLAGS, *own_flags, "--dump-dom", inspector.as_uri()]
        dom = subprocess.run(browser, capture_output=True, text=True, timeout=120).stdout
        page = json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", dom, re.DOTALL)[1]))
        assert page["overflow"] <= 0
        assert page["active"] == 0
        assert not re.search(r"url\((?!#)|@import|\bnan\b", (tmp_path / "report.html").read_text())
        return page

    return look


def test_a_failure_shows_its_layers(browse):
    page = browse("report", real("outside_autocast"))

    assert "FAIL" in page["shut"]
    assert "widen the autocast" in page["shut"]
    assert len(page["hatched"]) == 12
    assert all(title.startswith("layers.3.") for title in page["hatched"])


def test_a_run_with_steady_timings_shows_every_chart(browse):
    page = browse("report", real("clean_current"))

    assert page["sections"][:5] == [
        "What ran",
        "Where the step goes",
        "Quantization against GEMM time",
        "Dgrad against Fprop",
        "Memory over time",
    ]


def test_a_finding_opens_onto_its_evidence(browse):
    page = browse("report", real("two_ranks"))

    assert "ranks ran 8 layers in different precisions" in page["shut"]
    assert "BF16 on rank 1" not in page["shut"]
    assert "BF16 on rank 1" in page["open"]


@pytest.mark.parametrize("dark", [False, True])
def test_light_and_dark_on_a_phone(browse, dark):
    page = browse("report", real("two_ranks"), width=380, dark=dark)

    assert (int(re.search(r"\d+", page["background"])[0]) < 128) == dark


def test_one_fault_stands_out_among_many_layers_and_ranks(browse, tmp_path):
    page = browse("report", saved(replicated("deep", 96, [77], "layers.40."), tmp_path))

    assert len(page["cells"]) == 80 * 4 * 3 + 3 + 96
    assert min(page["cells"]) > 6
    assert len(page["hatched"]) == 12 + 1
    assert all("rank 77" in title and "layers.40." in title for title in page["hatched"])
    assert page["height"] < 6000


def test_a_rank_that_did_not_report_has_a_cell(browse, tmp_path):
    audit = recording("clean_current")
    audit.run.world_size = 4

    page = browse("report", saved(audit, tmp_path))

    assert "INCONCLUSIVE" in page["shut"]
    assert (tmp_path / "report.html").read_text().count("no GEMM was reported") == 3


def test_hundreds_of_experts_share_rows_without_hiding_a_fault(browse, tmp_path):
    audit = replicated("deep", 1, [0], "layers.79.layernorm_mlp.fc2")
    for row in (*audit.layers, *audit.gemms):
        row.module = row.module.replace("layers.", "layers.0.experts.")

    page = browse("report", saved(audit, tmp_path))

    assert len(page["cells"]) == 4 * 3 + 3
    assert [title.partition(",")[0] for title in page["hatched"]] == [
        "layers.0.experts.79.layernorm_mlp.fc2"
    ] * 3


@pytest.mark.parametrize("width", [380, 1100])
def test_a_step_is_drawn_for_each_pipeline_stage(browse, width):
    page = browse("report", run_of("torch_pipeline"), width=width)

    assert [label.split()[:2] for label in page["timeline"]] == [["rank", "0"], ["rank", "1"]]
    colours = {title.partition(":")[0]: colour for title, colour, _ in page["shapes"]}
    kinds = ("FP8 GEMMs", "BF16 GEMMs", "quantization", "pipeline")
    assert len({colours[kind] for kind in kinds}) == len(kinds)
    assert max(end for *_, end in page["shapes"]) == pytest.approx(1, abs=0.01)
    assert re.search(r"pipeline\s+send\s+bfloat16\s+2\s+2\s+16.0 MiB", page["shut"])


def test_only_the_ranks_that_differ_get_a_timeline(browse, tmp_path):
    audit = replicas(audit_of("torch_pipeline"), 64)
    for line in audit.timelines:
        shift = 200 if line.rank == 37 else line.rank % 3
        line.compute = "." * shift + "E" * 400 + "." * (400 - shift)

    page = browse("report", saved(audit, tmp_path))

    labels = [label.partition("\n")[0] for label in page["timeline"]]
    assert labels == ["rank 0 (alike: 1-36, 38-63)", "rank 37"]


def test_names_stay_text(browse, tmp_path):
    page = browse("report", saved(with_markup_everywhere(), tmp_path))

    assert "<script>alert(1)</script>" in page["shut"]
    assert "\u5c42" in page["shut"]


def test_a_trace_shows_its_kernels(browse, tmp_path):
    page = browse("report", export_of("te_fp8_healthy", tmp_path))

    assert "nvjet_" in page["open"]
    assert "Memory over time" not in page["sections"]
    assert not page["hatched"]


def test_an_empty_audit_draws_nothing(browse, tmp_path):
    page = browse("report", saved(empty(), tmp_path))

    assert "INCONCLUSIVE" in page["shut"]
    assert "No GEMM was seen" in page["shut"]
    assert page["sections"] == ["Versions and logs"]


def test_a_comparison_shows_the_waterfall(browse):
    page = browse("compare", real("bf16_nothing_requested"), real("clean_current"))

    verdict = fp4audit("compare", real("bf16_nothing_requested"), real("clean_current"))
    assert verdict.stdout.splitlines()[-1].replace("PASS:", "PASS") in page["shut"]
    assert {"Where the speedup went", "Layers that changed", "Peak memory"} <= {*page["sections"]}


def test_a_comparison_with_a_crashed_run_has_no_speedup(browse):
    page = browse("compare", real("clean_current"), real("nvfp4_crashes_on_hopper"))

    assert "INCONCLUSIVE" in page["shut"]
    assert "speedup" not in page["open"].lower()


def test_a_benchmark_of_shapes_only_says_so(browse):
    page = browse("bench", "--shapes-only", "--shapes", "8192x4096x1024")

    assert "Nothing was timed" in page["shut"]
    assert "8192x1024x4096" in page["shut"]


def test_a_benchmark_of_a_job_marks_what_is_estimated(browse, tmp_path):
    campaign = ("--total-steps", "100000", "--gpu-hour-price", "2")

    page = browse(
        "bench", timed_at_fixed_rates(recording("bf16_nothing_requested"), tmp_path), *campaign
    )

    assert "CONSTRUCTED: fixed rates" in page["shut"]
    assert "ADVICE use FP8 current" in page["shut"]
    assert re.search(r"whole step, estimated\s+~1\.\d\dx", page["shut"])
    assert "100,000 steps on 1 GPU, estimated" in page["shut"]
    assert "TFLOP/s" in page["shut"]


def test_a_preview(browse):
    page = browse(
        "preview", "--keep", 20, ROOT / "tests/data/formats/v4.preview.fp4audit", width=390
    )

    assert page["sections"][:2] == ["What to keep high", "Where NVFP4 hurts"]
    assert len(page["cells"]) == 6
    assert min(page["cells"]) > 10
    assert "Keeping 1 of 6 layers high" in page["shut"]
    assert "does not predict the final loss" in page["shut"]
    assert "<script>" in page["shut"]


@pytest.mark.parametrize("width", [380, 1100])
def test_the_error_map_marks_the_wrong_pass_alone(browse, width):
    page = browse("report", real("stale_transpose"), width=width)

    (hatched,) = page["hatched"]
    assert "How right the numbers are" in page["sections"]
    assert hatched.startswith("stored_low, Dgrad: error 1.000 where the recipe gives 0.05")
    assert not browse("report", real("numerics_delayed"))["hatched"]
