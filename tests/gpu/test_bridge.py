"""Trains Megatron-Bridge's performance recipes. Each rehearsal needs most of an 80 GB card."""

import pytest
from blackwell.record import environment
from bridge_cases import CASES, REHEARSALS
from support import EXAMPLES, fp4audit
from upstream.installed import JOBS, needs

pytestmark = needs("megatron-bridge", "0.8")
each_case = pytest.mark.parametrize("name", CASES)
each_card = pytest.mark.parametrize("card", ["hopper", "stand_in"])
JOB = JOBS / "bridge_pretrain.py"


def check(folder, *arguments, env=None):
    options = ("--format", "json", "--no-reference", "--save", "run.fp4audit")
    result = fp4audit("check", *options, *arguments, cwd=folder, env=env or {})
    # Pytest shows this if the test fails, and a second run on a GPU is dear.
    print(result.stderr[-6000:], result.json["gaps"], result.json["unjudged"], sep="\n")
    return result


def train(folder, case, card, *options):
    launcher = ("--", EXAMPLES / "stock" / "share-gpu", case.ranks) if case.ranks > 1 else ()
    job = ("--steps", 2, *launcher, JOB, case.recipe, *options)
    if card == "hopper":
        return check(folder, *job, "--fp8")
    return check(folder, *job, env=environment())


def errors(result):
    found = [each for each in result.json["findings"] if each["severity"] == "error"]
    return [(each["rule"], each["modules"]) for each in found]


@each_card
@each_case
def test_a_recipe_passes_with_all_its_numbers_judged(name, card, tmp_path):
    case = CASES[name]

    result = train(tmp_path, case, card)

    assert (result.code, result.json["numbers_judged"], errors(result)) == (0, 1, [])
    ran = {row["executed"] for row in result.json["gemms"] if row["module"] == case.faulty_layer}
    assert ran == {"fp8" if card == "hopper" else case.precision}
    assert len(result.json["ranks"]) == case.ranks


@each_card
@each_case
def test_a_fault_is_found_in_its_layer_alone(name, card, tmp_path):
    case = CASES[name]

    result = train(tmp_path, case, card, "--fault", case.faulty_layer)

    assert (result.code, errors(result)) == (1, [("wrong-result", [case.faulty_layer])])


@pytest.mark.parametrize("name", REHEARSALS)
def test_a_recipe_is_rehearsed_as_shipped(name, tmp_path):
    recipe, world, transport = REHEARSALS[name]
    options = ("--rehearse", f"0/{world}", "--warmup", 1, "--steps", 1)

    result = check(tmp_path, *options, JOB, recipe, "--shipped")

    assert (result.code, result.json["numbers_judged"], errors(result)) == (0, 1, [])
    assert f"Rehearsed without {transport}" in " ".join(result.json["notes"])
