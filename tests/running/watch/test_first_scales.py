"""`watch` on jobs that turn delayed scaling on. The layers are hand-written, on the CPU.

Unless they are `untold`, they imitate Transformer Engine's, which say that they have it.
"""

import pytest
from delayed_cases import FORGETFUL, HEALTHY, report_on, wrong_results
from support import JOBS, needs_torch
from watching import course, looked_at, report, watch_and_tell

pytestmark = needs_torch
TOLD = HEALTHY | {"swapped-in": (["28 1 swapped"], 25)}
UNTOLD = {
    "from-loaded-weights": (["7 1 pretrained"], 5),
    "from-high-precision": (["17 12 from_high"], 16),
    "in-powers-of-two": (["17 12 from_high powers"], 16),
    "for-gradients-only": (["17 12 from_high gradient_only"], 16),
    "row-wise": (["17 12 from_high row_wise"], 16),
    "in-a-grouped-gemm": (["17 12 from_high grouped"], 16),
    "applied-after-the-gemm": (["17 12 from_high scaled_after clips"], 16),
    "swapped-in": (["26 1 swapped grouped"], 25),
}
SCHEMES = ["told", "untold", "untold powers", "untold scaled_after", "untold grouped"]


def resumed_without_an_earlier_look(folder, *words):
    """The report, and the findings that were passed on."""
    report_on(["20 1"], folder, *words)
    (folder / "watch").rename(folder / "another-campaign")
    _, told = watch_and_tell(folder, JOBS / "delayed.py", 26, 1, *words)
    return report(folder), told


def severities(result):
    return [(x["severity"], x["step"], x["cleared_step"]) for x in result.findings("wrong-result")]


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


@pytest.mark.parametrize(
    "launches",
    [
        ["20 99 from_high", "26 21 from_high"],
        ["23 21 from_high", "26 21 from_high"],
        ["23 1 swapped", "26 1 swapped"],
    ],
    ids=["switched-on", "switched-on-again", "swapped-in-again"],
)
def test_nor_at_a_resume_where_earlier_looks_show_that_the_layer_is_new(launches, tmp_path):
    result = report_on(launches, tmp_path, "untold", every=200)

    assert (result.code, course(result), result.json["numbers_judged"]) == (0, [], 1)


def test_such_a_layer_is_judged_at_once_while_its_scales_fit(tmp_path):
    result = report_on(["13 12 from_high current untold"], tmp_path)

    assert (result.code, looked_at(result)[-1]) == (0, 13)


@pytest.mark.parametrize("told", ["told", "untold"])
def test_a_job_that_ends_while_numbers_are_excused_does_not_pass(told, tmp_path):
    result = report_on(["14 12 from_high"], tmp_path, told)

    assert (result.code, course(result)) == (3, [])
    assert "numbers of {0-2} are unjudged" in result.gaps


def test_nor_does_one_whose_wrong_layer_has_not_run_since(tmp_path):
    result = report_on(["17 12 from_high clips rests untold"], tmp_path)

    assert (result.code, course(result)) == (3, [])
    assert "numbers of 0 are unjudged" in result.gaps


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_history_that_is_lost_at_a_resume_is_found(scheme, tmp_path):
    result = report_on(FORGETFUL, tmp_path, *scheme.split())

    assert (result.code, wrong_results(result)) == (1, [(20, 22)])


@pytest.mark.parametrize("scheme", SCHEMES[2:])
def test_one_that_is_kept_passes_in_the_first_look(scheme, tmp_path):
    result = report_on(["20 1", "22 1"], tmp_path, *scheme.split())

    assert (result.code, course(result), looked_at(result)[-1]) == (0, [], 22)


def test_a_launch_in_high_precision_does_not_hide_what_the_checkpoint_had(tmp_path):
    result = report_on(["20 1", "22 99 from_high", "22 1 forgets"], tmp_path, "untold")

    assert (result.code, wrong_results(result)) == (1, [(20, 22)])


@pytest.mark.parametrize("scheme", ["told", "untold powers"])
def test_without_an_earlier_look_it_is_a_warning_that_clears(scheme, tmp_path):
    result, told = resumed_without_an_earlier_look(tmp_path, "forgets", *scheme.split())

    assert (result.code, severities(result)) == (0, [("warning", 22, 25)])
    assert [(each["severity"], each["step"]) for each in told] == [("warning", 22)]
    assert report(tmp_path, "--fail-on", "warning").code == 1


@pytest.mark.parametrize("scheme", ["told", "untold"])
def test_and_none_if_the_history_was_kept(scheme, tmp_path):
    result, told = resumed_without_an_earlier_look(tmp_path, scheme)

    assert (result.code, course(result), told) == (0, [], [])


def test_and_an_error_if_it_lasts(tmp_path):
    result, told = resumed_without_an_earlier_look(tmp_path, "spoilt", "untold")

    assert (result.code, severities(result)) == (1, [("error", 22, None)])
    assert [each["severity"] for each in told] == ["warning", "error"]


@pytest.mark.parametrize(
    ("line", "steps"),
    [("26 21 stuck told", (12, 21)), ("17 12 stuck from_high scaled_after untold", (11, 13))],
)
def test_scales_that_never_leave_their_start_are_dated_to_their_first_look(line, steps, tmp_path):
    assert wrong_results(report_on([line], tmp_path)) == [steps]


@pytest.mark.parametrize(
    ("line", "steps"),
    [("22 1 spoilt", [21]), ("22 99 glitch", [21]), ("21 21", [21]), ("22 21 prepares", [])],
)
def test_a_layer_that_is_not_new_has_no_grace(line, steps, tmp_path):
    """The last two go from current to delayed scaling unseen, without a history and with one."""
    result = report_on([line], tmp_path, "untold")

    assert (result.code, [step for _, step in wrong_results(result)]) == (len(steps), steps)
