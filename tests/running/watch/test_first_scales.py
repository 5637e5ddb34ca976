"""`watch` on jobs that turn delayed scaling on. The layers are hand-written, on the CPU.

Unless they are `untold`, they imitate Transformer Engine's, which say that they have it.
"""

import pytest
from delayed_cases import FORGETFUL, HEALTHY, report_on, wrong_results
from support import needs_torch
from watching import course, looked_at

pytestmark = needs_torch
TOLD = HEALTHY | {"swapped-in": (["28 1 swapped"], 25)}
UNTOLD = {
    "from-loaded-weights": (["7 1 pretrained"], 6),
    "after-a-margin": (["26 21 margin"], 25),
    "in-powers-of-two": (["26 21 powers"], 25),
    "for-gradients-only": (["26 21 gradient_only"], 26),
    "row-wise": (["26 21 row_wise"], 25),
    "from-high-precision": (["18 12 from_high"], 17),
    "swapped-in": (["28 1 swapped"], 26),
    "at-a-resume-before-it-was-on": (["33 23", "28 21"], 26),
}


def notes(result):
    return [x["message"] for x in result.findings("wrong-result") if x["severity"] == "note"]


@pytest.mark.parametrize("name", TOLD)
def test_the_first_scales_are_not_blamed_but_the_later_ones_are_judged(name, tmp_path):
    launches, vouching = TOLD[name]
    result = report_on(launches, tmp_path)

    assert (result.code, course(result), result.json["numbers_judged"]) == (0, [], 1)
    assert min(step for step in looked_at(result) if step > vouching - 5) == vouching


@pytest.mark.parametrize("name", UNTOLD)
def test_nor_are_those_of_a_layer_that_does_not_say_how_it_scales(name, tmp_path):
    launches, vouching = UNTOLD[name]
    result = report_on(launches, tmp_path, "untold")

    assert (result.code, course(result), result.json["numbers_judged"]) == (0, [], 1)
    assert min(step for step in looked_at(result) if step > vouching - 5) == vouching


def test_such_a_layer_is_judged_at_once_while_its_scales_fit(tmp_path):
    result = report_on(["12 1 untold"], tmp_path)

    assert (result.code, looked_at(result)[-1]) == (0, 12)


@pytest.mark.parametrize("told", ["told", "untold"])
def test_a_job_that_ends_while_numbers_are_excused_does_not_pass(told, tmp_path):
    result = report_on(["22 21"], tmp_path, told)

    assert (result.code, course(result)) == (3, [])
    assert "numbers of {0-2} are unjudged" in result.gaps


@pytest.mark.parametrize("told", ["told", "untold"])
def test_a_history_that_is_lost_at_a_resume_is_found(told, tmp_path):
    assert wrong_results(report_on(FORGETFUL, tmp_path, told)) == [(20, 22)]


@pytest.mark.parametrize(("word", "count"), [("forgets", 1), ("keeps", 0)])
def test_without_an_earlier_launch_it_is_said_to_be_unjudged(word, count, tmp_path):
    report_on(["20 1"], tmp_path)
    (tmp_path / "watch").rename(tmp_path / "another-campaign")
    result = report_on(["26 1"], tmp_path, word)

    note = "the results of step 22 were off after a resume, and were not judged"
    assert (result.code, course(result), notes(result)) == (0, [], [note] * count)


@pytest.mark.parametrize("told", ["told", "untold"])
def test_scales_that_never_leave_their_start_are_found(told, tmp_path):
    assert wrong_results(report_on(["28 21 stuck"], tmp_path, told)) == [(12, 25)]


@pytest.mark.parametrize("line", ["22 1 spoilt", "22 99 glitch"])
def test_what_first_scales_cannot_explain_is_found_at_once(line, tmp_path):
    assert [step for _, step in wrong_results(report_on([line], tmp_path, "untold"))] == [21]
