"""What one inspected window leaves to the next, in a real job on the CPU."""

import json
import subprocess
import sys
from collections import defaultdict

import pytest
from support import JOBS, needs_torch

from fp4audit.capture.run_folder import decode_event
from fp4audit.probe import events

pytestmark = needs_torch
WINDOWS = 25


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    command = [sys.executable, JOBS / "changing_windows.py", folder, str(WINDOWS)]
    alive = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    (file,) = folder.glob("*.jsonl")
    record, step = defaultdict(list), 0
    for event in map(decode_event, file.read_bytes().splitlines()):
        step = event.window - 1 if type(event) is events.Opened else step
        record[type(event)].append((step, event))
    return alive, record


def of_layer(record, kind, name):
    ids = {layer.id for _, layer in record[events.Layer] if layer.module == name}
    return [(step, event) for step, event in record[kind] if event.layer in ids]


def test_nothing_fails_or_piles_up(job):
    alive, record = job

    assert record[events.Problem] == record[events.Note] == []
    assert len(set(alive[1:])) == 1
    assert max(sum(at == step for at, _ in record[events.Numbers]) for step in range(WINDOWS)) < 20


def test_every_window_judges_all_calls(job):
    looks = of_layer(job[1], events.Numbers, "steady")
    sums = of_layer(job[1], events.Accumulation, "steady")

    assert len({(step, look.pass_) for step, look in looks}) == 3 * WINDOWS
    assert not any(look.unjudged for _, look in looks)
    assert [each.figures["error"] < 0.01 for _, each in sums] == WINDOWS * [True]


def test_a_layer_is_held_to_the_recipe_that_it_has_now(job):
    looks = [(at, x.figures) for at, x in of_layer(job[1], events.Numbers, "recast") if x.figures]

    assert {step % 3 for step, _ in looks} == {0, 1}
    for _, figures in looks:
        assert figures["error"] == pytest.approx(figures["recipe_error"], rel=0.2)
    assert {step % 3 for step, _ in of_layer(job[1], events.Weights, "recast")} == {0, 1}


def test_a_layer_that_no_longer_runs_lacks_no_gradient(job):
    looks = of_layer(job[1], events.Weights, "retired")

    assert [look.lacks_gradient for _, look in looks] == WINDOWS * [False]
