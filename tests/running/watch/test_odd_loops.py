"""`watch` on loops that do more than train one model in every step."""

from importlib.util import find_spec

import pytest
from scripts import CHECK
from support import JOBS, fp4audit, needs_torch
from watching import course, marks, report, watch

pytestmark = needs_torch
JOB = JOBS / "odd_campaign.py"


def test_a_model_can_be_copied_and_pickled_in_a_look(tmp_path):
    watched = watch(tmp_path, JOB, "copies")
    result = report(tmp_path)

    assert (watched.code, watched.stdout) == (0, "copied with 0 hooks\n" * 3)
    assert (result.code, marks(result, "resume")) == (0, [])


def test_and_in_the_step_that_check_inspects(tmp_path):
    result = fp4audit(*CHECK, JOB, "copies", cwd=tmp_path)

    assert (result.stderr.count("copied with 0 hooks"), result.json["numbers_judged"]) == (2, 1)


@pytest.mark.parametrize(("case", "most"), [("counted", 16), ("counted_with_three_regions", 19)])
def test_a_step_between_looks_is_little_more_than_counted(tmp_path, case, most):
    calls, hook_tables = map(int, watch(tmp_path, JOB, case, every=200).stdout.split())

    assert (0 < calls <= most, hook_tables) == (True, 0)


def test_layers_keep_their_paths_where_the_collector_cannot_see_them(tmp_path):
    watch(tmp_path, JOB, "frozen_heap")
    checked = fp4audit(*CHECK, JOB, "frozen_heap", cwd=tmp_path)

    for result in (report(tmp_path), checked):
        paths = {row["module"] for row in result.json["numerics"]}
        assert paths == {f"decoder.layers.{n}" for n in range(3)}


@pytest.mark.parametrize("case", ["side_trainings", "idle_expert", "module_built_in_compiled_code"])
def test_what_is_healthy_stays_quiet(tmp_path, case):
    watched = watch(tmp_path, JOB, case, every=20)
    result = report(tmp_path)

    assert (watched.code, watched.stderr, result.code, marks(result, "restart")) == (0, "", 0, [])


@pytest.mark.parametrize("case", ["teacher", "compiled_teacher", "compiled_with_teacher"])
def test_a_quantized_teacher_under_no_grad_is_judged(tmp_path, case):
    watched = watch(tmp_path, JOB, case, every=20)
    result = report(tmp_path)

    errors = [row["error"] for row in result.json["numerics"] if "teacher" in row["module"]]
    assert (watched.stderr, result.code, result.json["numbers_judged"]) == ("", 0, 1)
    assert errors == pytest.approx([0.037] * 3, rel=0.1)


def test_a_teacher_whose_results_are_off_does_not_pass(tmp_path):
    watch(tmp_path, JOB, "wrong_teacher", every=20)
    result = report(tmp_path)

    assert (result.code, "Fprop in teacher.layers.1 (" in result.gaps) == (3, True)


@pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")
def test_lightnings_evaluation_ends_without_a_call_of_train(tmp_path):
    watch(tmp_path, JOB, "under_lightning", every=200)
    result = report(tmp_path)

    assert (result.code, marks(result, "evaluation")) == (0, [16])


def test_a_layer_that_moves_to_a_kernel_that_no_hook_sees(tmp_path):
    watch(tmp_path, JOB, "unseen_kernel")
    result = report(tmp_path)

    assert (result.code, "No GEMM of layers.1 was seen" in result.gaps) == (3, True)


def test_a_model_that_trains_only_between_the_usual_looks(tmp_path):
    watch(tmp_path, JOB, "rare_generator")

    ((rule, (layer,), _, _, cleared),) = course(report(tmp_path))
    assert (rule, layer.endswith("layers.0"), cleared) == ("wrong-result", True, None)


def test_a_loss_scaler_that_skips_every_step(tmp_path):
    watch(tmp_path, JOB, "endless_overflow")
    result = report(tmp_path)

    assert [(rule, step) for rule, _, _, step, _ in course(result)] == [("dead-gradients", 16)]
    assert len(result.json["gaps"]) == 1 and "took no step" in result.gaps
