"""Megatron-Bridge's performance recipes, cut to size: healthy, and with a fault in one layer."""

import pytest
from bridge_cases import CASES, REHEARSALS
from support import ROOT, fp4audit

each_run = pytest.mark.parametrize(
    ("name", "precision"),
    [(name, precision) for name, case in CASES.items() for precision in ("fp8", case.precision)],
)


def report(name):
    path = ROOT / "tests" / "data" / "bridge" / f"{name}.fp4audit.xz"
    return fp4audit("report", "--format", "json", path)


@each_run
def test_a_recipe_passes_with_all_its_numbers_judged(name, precision):
    result = report(f"{name}_{precision}")

    assert (result.code, result.json["numbers_judged"]) == (0, 1)
    assert precision in {gemm["executed"] for gemm in result.json["gemms"]}


@each_run
def test_a_fault_is_found_in_its_layer_alone(name, precision):
    result = report(f"{name}_{precision}_fault")

    errors = [each for each in result.json["findings"] if each["severity"] == "error"]
    found = [(each["rule"], each["modules"]) for each in errors]
    assert found == [("wrong-result", [CASES[name].faulty_layer])]


@pytest.mark.parametrize("name", REHEARSALS)
def test_a_recipe_is_rehearsed_as_shipped_without_its_transport(name):
    _, world, transport = REHEARSALS[name]

    result = report(f"{name}_rehearsal")

    assert (result.code, result.json["numbers_judged"]) == (0, 1)
    assert result.json["run"]["world_size"] == world
    assert f"Rehearsed without {transport}" in " ".join(result.json["notes"])


def test_a_template_keeps_its_numbers_in_the_evidence():
    (*_, finding) = report("deepseek_fp8").findings("unfused-quantization")

    assert finding["evidence"][0].startswith("executed as cast_transpose_general_kernel<4, 4, __nv")
