"""`watch` on a GPU: look after look into the same graphs, and stock trainers through a kill."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from delayed_cases import FORGETFUL, HEALTHY, report_on, wrong_results
from gradient_cases import CASES, FOLDER
from support import EXAMPLES, fp4audit
from test_gradient_jobs import launch
from watching import course, looked_at, marks, report, start, watch

STEPS, KILLED_IN = 300, 150
# Without it, TE refuses the delayed scales in the checkpoints that these tests have written.
LOAD_SCALES = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1"
# torchtitan's own choice for validation would be downloaded.
TITANS_DATA = os.environ.get("DATA") or f"{os.environ.get('TITAN')}/tests/assets/c4_test"
# Each with the variable that names its checkout, its log's words for a step, and a fault.
TRAINERS = {
    f"megatron-{graphs.split()[0]}": (
        "MEGATRON",
        f"""megatron.sh --fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 1024
        --fp8-amax-compute-algo max --cuda-graph-impl {graphs} --te-rng-tracker
        --num-layers 2 --hidden-size 1024 --ffn-hidden-size 3584 --num-attention-heads 8
        --vocab-size 8192 --train-iters {STEPS} --eval-interval 50 --save-interval 100
        --save saved --load saved""",
        f"{KILLED_IN}/",
        ("--fp8-margin 16", "wrong-result"),
    )
    for graphs in ("transformer_engine", "full_iteration --no-check-for-nan-in-loss-and-grad")
} | {
    "torchtitan": (
        "TITAN",
        f"""titan.sh --model.converters quantize.linear.float8 --compile.enable
        --training.steps {STEPS} --validation.enable --validation.freq 50 --validation.steps 2
        --validation.dataset c4_test --validation.dataset_path {TITANS_DATA}
        --checkpoint.enable --checkpoint.interval 100""",
        f"step: {KILLED_IN}",
        ("--quantize.linear.float8.filter_fqns output,w2", "precision-fallback"),
    ),
}
# What changes in step 130 of unannounced_job.py.
FAULTS = [
    "off",
    "one_block_off",
    "plain_linear",
    "margin",
    "stuck_amax",
    "frozen_scales",
    "overflow",
    "stale_copies",
    "no_gradient",
    "not_updated",
    "not_copied_back",
    "last_microbatch_only",
    "never_emptied",
]
HARMLESS = [
    "delayed_all_along",
    "to_delayed",
    "to_blocks",
    "recomputed",
    "frozen_on_purpose",
    "larger_batch",
    "rate_to_zero",
]


def shown_report(folder, output):
    """pytest shows what this prints if the test fails."""
    print(output, fp4audit("report", "watch", cwd=folder).stdout, sep="\n")
    return report(folder)


@pytest.mark.parametrize("name", [name for name in CASES if "graph" in name])
def test_a_look_in_every_step_finds_what_check_does_and_changes_no_loss(name, tmp_path):
    command, variables = launch(name)
    options = {"cwd": FOLDER, "env": os.environ | variables, "stdout": subprocess.PIPE}
    watching = ("watch", "--save", tmp_path / "watch", "--every", 1, "--")

    with subprocess.Popen(command, text=True, **options) as bare:
        watched = fp4audit(*watching, *command, cwd=FOLDER, env=variables)
        losses = re.findall(r"loss 0x\S+", bare.stdout.read())
    result = shown_report(tmp_path, watched.stderr)

    assert (len(losses), re.findall(r"loss 0x\S+", watched.stdout)) == (14, losses)
    assert {rule for rule, *_ in course(result)} >= CASES[name].get("errors", {}).keys()
    assert (result.code, result.gaps) == (int("errors" in CASES[name]), "")
    assert len(looked_at(result)) > 5


@pytest.mark.parametrize("name", [*HEALTHY, "forgetful"])
def test_first_scales_are_blamed_only_if_a_history_is_lost(name, tmp_path, monkeypatch):
    monkeypatch.setenv(*LOAD_SCALES)
    launches, vouching = HEALTHY.get(name, (FORGETFUL, None))

    result = report_on(launches, tmp_path, "te")

    if vouching:
        assert (result.code, course(result), vouching in looked_at(result)) == (0, [], True)
    else:
        assert wrong_results(result) == [(20, 22)]
        assert "history were lost" in result.findings("wrong-result")[0]["cause"]


@pytest.mark.parametrize("change", [*FAULTS, *HARMLESS])
def test_a_change_that_no_event_announces(change, tmp_path):
    watched = watch(tmp_path, Path(__file__).with_name("unannounced_job.py"), change, every=200)
    result = shown_report(tmp_path, watched.stderr)

    assert watched.code == 0
    if change in FAULTS:
        assert result.code == 1
        absent, step = min((each[2:4] for each in course(result)), key=lambda each: each[1])
        # Only this fault must wait until the other layers' masters have moved far enough.
        assert absent < 130 < step <= (210 + 27 if change == "not_updated" else 210)
    else:
        assert (result.code, course(result), result.gaps) == (0, [], "")


@pytest.mark.parametrize("has_fault", [False, True])
@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_that_is_killed_and_resumed(name, has_fault, tmp_path, monkeypatch):
    variable, line, last_words, (fault, rule) = TRAINERS[name]
    if variable not in os.environ:
        pytest.skip(f"{variable} names no checkout")
    monkeypatch.setenv(*LOAD_SCALES)
    script, *flags = line.split()
    command = ["--", "bash", "-c", 'exec bash "$@" 2>&1', "-", EXAMPLES / "stock" / script, *flags]

    with start(tmp_path, *command) as job:
        output = ""
        while last_words not in (said := job.stdout.readline()):
            output += said
            assert said, output[-3000:]
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
    with start(tmp_path, *command, *(fault.split() if has_fault else [])) as job:
        output = job.communicate(timeout=500)[0]
    for checkpoints in ("saved", "outputs"):
        shutil.rmtree(tmp_path / checkpoints, ignore_errors=True)
    result = shown_report(tmp_path, output[-3000:])

    assert job.returncode == 0
    assert (marks(result, "restart"), result.json["campaign"]["last_step"]) == ([101], STEPS)
    # An evaluation that captures a graph is looked at a step later.
    assert {51, 151, 251} <= set(marks(result, "evaluation"))
    assert {201, 202} & set(marks(result, "evaluation"))
    if has_fault:
        assert min(step for found, _, _, step, _ in course(result) if found == rule) in (101, 102)
    else:
        assert (result.code, course(result), result.gaps) == (0, [], "")
