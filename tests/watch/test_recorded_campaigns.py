"""`report` on the folders of real campaigns with Transformer Engine and torchao."""

import shutil

import pytest
from support import ROOT, report_on
from watching import course, marks, report

from fp4audit.audit import store


def judged(name, folder):
    shutil.unpack_archive(ROOT / "tests" / "data" / "watch" / f"{name}.tar.xz", folder)
    return report(folder)


@pytest.mark.parametrize("name", ["megatron", "torchtitan"])
def test_a_trainer_that_was_killed_and_resumed_gives_one_quiet_series(name, tmp_path):
    result = judged(name, tmp_path)

    assert (result.code, course(result), result.gaps) == (0, [], "")
    assert (marks(result, "restart"), result.json["campaign"]["last_step"]) == ([101], 300)


@pytest.mark.parametrize(
    ("name", "rule", "step"),
    [
        ("left_in_eval", "precision-fallback", 102),
        ("stale_after_save", "weights-disagree", 201),
        ("megatron_margin", "wrong-result", 102),
        ("torchtitan_filtered", "precision-fallback", 101),
    ],
)
def test_a_fault_is_dated_to_the_look_after_its_event(name, rule, step, tmp_path):
    result = judged(name, tmp_path)

    rules, _, _, steps, _ = zip(*course(result), strict=True)
    assert (result.code, rules[0], set(steps)) == (1, rule, {step})


def test_a_layer_that_runs_twice_in_a_looks_microbatch_gets_safe_advice(tmp_path):
    """The casts and the second call are constructed."""
    judged("stale_after_save", tmp_path)
    look = store.load(tmp_path / "watch" / "latest.fp4audit")
    once, twice = [gemm for gemm in look.gemms if gemm.pass_ == "fprop"][:2]
    once.weight_casts = once.calls
    twice.weight_casts = twice.calls = 2 * twice.calls

    found = report_on(look, tmp_path).findings("repeated-weight-cast")

    without_the_flag = {
        each["modules"][0]: each["fix"].startswith("build the layers") for each in found
    }
    assert without_the_flag == {once.module: False, twice.module: True}
