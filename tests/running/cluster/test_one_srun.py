"""`srun fp4audit check`, with a task for each rank, under a real Slurm."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from itertools import islice

import pytest
from scripts import CHECK, write
from support import FP4AUDIT, JOBS, Result, fp4audit, free_port, needs_nsys, needs_torch, real

from fp4audit.capture.earlier import EARLIER

# The options with which NeMo-Run launches Megatron-Bridge.
SRUN = ["srun", "--nodes=2", "--kill-on-bad-exit=1", "--wait=60"]
REPLAYED = [sys.executable, str(JOBS / "replayed_check.py")]
TRAINING = """\
import datetime, os, time, torch, torch.distributed as dist
rank, world = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
{before}
patience = datetime.timedelta(seconds={timeout_s})
store = dist.TCPStore("127.0.0.1", {port}, world, rank == 0, datetime.timedelta(hours=1))
dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=patience)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 32))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
store.set(str(rank), ""), store.wait([str(each) for each in range(world)])
for step in range(100):
    {each_step}
    model(torch.randn(16, 32)).square().mean().backward()
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
    optimizer.step()
    optimizer.zero_grad()
"""


def srun(folder, environment, *command):
    (folder / ".git").mkdir(exist_ok=True)
    pipes = {"capture_output": True, "text": True, "timeout": 280}
    done = subprocess.run([*SRUN, *command], cwd=folder, env=environment, **pipes)
    return Result(done.returncode, done.stdout, done.stderr)


def train(folder, slurm, *options, before="", each_step="pass", timeout_s=3600):
    parts = {"before": before, "each_step": each_step, "timeout_s": timeout_s}
    write(folder, "train.py", TRAINING.format(port=free_port(), **parts))
    return srun(folder, slurm, *FP4AUDIT, *CHECK, "--save", "audits/", *options, "train.py")


def check_line(*options):
    return [*REPLAYED, "check", "--format", "json", *options, "--", "true"]


def recorded(slurm, *names):
    return slurm | {"RECORDINGS": " ".join(n if n == "dies" else str(real(n)) for n in names)}


def ranks(result):
    return [each["rank"] for each in result.json["ranks"]]


def saved(folder):
    return fp4audit("report", "--format", "json", "audits/", cwd=folder)


def names_in(folder):
    return sorted(path.name.rpartition("-")[2] for path in folder.iterdir())


@needs_torch
def test_one_report_is_printed_and_written_though_one_task_is_slower(tmp_path, slurm):
    slow = "for _ in range(300 * rank): model(torch.zeros(16, 32)).mean().mul(0).backward()"

    result = train(tmp_path, slurm, "-o", "report.json", each_step=slow)

    assert (result.code, ranks(result), ranks(saved(tmp_path))) == (3, [0, 1], [0, 1])
    assert "did not report" not in result.gaps
    assert (tmp_path / "report.json").read_text() == result.stdout
    assert result.stderr.count("step 12 of 12") == 1
    assert not list((tmp_path / "audits").glob(".*"))
    assert "audits" not in str(result.json["notes"])  # no task takes another's files for the job's


@needs_torch
def test_a_slow_profiler_runs_no_peer_into_its_timeout(tmp_path, slurm):
    pause = (
        "if rank: torch.autograd.profiler.profile.export_chrome_trace = lambda *_: time.sleep(25)"
    )

    result = train(tmp_path, slurm, before=pause, timeout_s=8)

    assert "crashed" not in result.gaps
    assert "step 12 of 12" in result.stderr


@needs_torch
@pytest.mark.parametrize("when", ["before", "each_step"])
def test_the_first_real_error_is_reported_and_no_peer_waits_for_an_hour(tmp_path, slurm, when):
    condition = "rank" if when == "before" else "rank and step == 5"
    fault = {when: f"if {condition}: raise FileNotFoundError('shard 7 is missing')"}

    result = train(tmp_path, slurm, **fault)

    assert result.code == 3
    for report in (result, saved(tmp_path)):
        first, *others = report.json["gaps"]
        assert first["message"].endswith("FileNotFoundError: shard 7 is missing")
        assert first["fix"].endswith("1.job.log.")
        assert not [gap for gap in others if gap["message"].startswith("The job")]


@pytest.mark.parametrize(("last", "code"), [("clean_current", 0), ("outside_autocast", 1)])
def test_every_task_exits_with_the_verdict(tmp_path, slurm, last, code):
    environment = recorded(slurm, *3 * ["clean_current"], last)
    noting = f"{shlex.join(check_line('--save', 'audits/'))}; echo $? >code-$SLURM_PROCID"

    result = srun(tmp_path, environment, "-n4", *check_line("--save", "audits/"))
    srun(tmp_path, environment, "-n4", "sh", "-c", noting)

    assert (result.code, ranks(result)) == (code, [0, 1, 2, 3])
    assert [path.read_text() for path in tmp_path.glob("code-*")] == 4 * [f"{code}\n"]


def test_a_second_attempt_never_mixes_with_the_first(tmp_path, slurm):
    srun(tmp_path, recorded(slurm, "outside_autocast"), "-n4", *check_line("--save", "audits/"))
    for path in list((tmp_path / "audits").iterdir()):
        path.rename(path.with_name(f"other-node-{path.name}"))
    shutil.copy(real("outside_autocast"), tmp_path / "audits" / "merged.fp4audit")

    result = srun(tmp_path, recorded(slurm, "clean_current"), *check_line("--save", "audits/"))

    assert (result.code, saved(tmp_path).code, ranks(saved(tmp_path))) == (0, 0, [0, 1])
    assert len(list((tmp_path / "audits").glob("[!.]*"))) == 4
    assert len(set_aside(tmp_path)) == 5  # those of another job of Slurm


def set_aside(folder):
    return list((folder / "audits" / EARLIER).glob("*/*.fp4audit"))


@pytest.mark.parametrize(
    ("second", "arguments", "kept"),
    [("clean_current", "", 0), ("clean_current", "--other-model", 2), ("dies", "", 2)],
    ids=["the same again", "another program", "no verdict"],
)
def test_only_an_attempt_at_the_same_job_is_deleted_and_only_after_a_verdict(
    tmp_path, slurm, second, arguments, kept
):
    line = shlex.join(check_line("--save", "audits/", "--timeout", "8"))
    # Task 0 comes first, and so is the one that sets the earlier audits aside.
    task = shlex.quote(f"sleep $SLURM_PROCID; {line} {arguments} || true")
    recordings = recorded(slurm, "clean_current", second)["RECORDINGS"]
    steps = f"srun {line} && RECORDINGS='{recordings}' srun sh -c {task}"
    (tmp_path / ".git").mkdir()

    allocation = ["salloc", "--nodes=2", "--ntasks=2", "sh", "-c", steps]
    environment = recorded(slurm, "clean_current")
    subprocess.run(allocation, cwd=tmp_path, env=environment, check=True, timeout=200)

    assert len(set_aside(tmp_path)) == kept


def test_two_jobs_at_once_in_one_folder_keep_their_audits_and_their_verdicts(tmp_path, slurm):
    line = check_line("--save", "audits/")
    environment = recorded(slurm, "outside_autocast") | {"GATE1": "go"}
    (tmp_path / ".git").mkdir()
    pipes = {"stdout": subprocess.PIPE, "text": True}

    with subprocess.Popen([*SRUN, *line], cwd=tmp_path, env=environment, **pipes) as slow:
        while slow.poll() is None and not list(tmp_path.glob("audits/.*/arrived/0")):
            time.sleep(0.1)
        quick = srun(tmp_path, recorded(slurm, "clean_current"), "--immediate=20", *line)
        (tmp_path / "go").touch()
        report = slow.communicate(timeout=100)[0]

    first = Result(slow.returncode, report, "")
    assert (quick.code, first.code, first.gaps) == (0, 1, "")
    assert [each["ranks"] for each in first.findings("precision-fallback")] == [[0, 1]]
    assert len([*set_aside(tmp_path), *tmp_path.glob("audits/*.fp4audit")]) == 4


def test_two_checks_in_one_step_have_a_verdict_each(tmp_path, slurm):
    line = f"{shlex.join(check_line('--save', 'audits/'))} >/dev/null"
    both = f"{line} && RECORDINGS={real('outside_autocast')} {line}"

    environment = recorded(slurm, "clean_current")

    assert srun(tmp_path, environment, "--kill-on-bad-exit=0", "sh", "-c", both).code == 1


@pytest.mark.parametrize(("lost", "dies"), [(0, True), (1, True), (0, False), (1, False)])
def test_a_lost_task_is_missing_evidence_after_the_wait(tmp_path, slurm, lost, dies):
    line = shlex.join(check_line("--save", "audits/", "--timeout", "8"))
    script = (
        f"{line} || [ $? = 137 ] || exit 3" if dies else f"[ $SLURM_PROCID = {lost} ] || {line}"
    )
    recordings = ["dies" if task == lost else "clean_current" for task in range(2)]

    result = srun(tmp_path, recorded(slurm, *recordings), "sh", "-c", script)

    assert (result.code, ranks(result)) == (3, [1 - lost])
    assert f"these left no audit: {lost}. A task counts as lost after 8 s" in result.gaps
    assert (saved(tmp_path).code, saved(tmp_path).json["notes"]) == (3, result.json["notes"])


def test_a_task_without_a_rank_need_not_run_a_check(tmp_path, slurm):
    script = f"[ $SLURM_PROCID -ge 2 ] || {shlex.join(check_line('--save', 'audits/'))}"
    environment = recorded(slurm, "clean_current") | {"RANKS": "2"}

    result = srun(tmp_path, environment, "-n4", "sh", "-c", script)

    assert (result.code, ranks(result)) == (0, [0, 1])


def test_a_task_that_comes_after_a_pass_does_not_share_in_it(tmp_path, slurm):
    line = shlex.join(check_line("--save", "audits/"))
    turn = "while [ $SLURM_PROCID = 2 ] && [ ! -e code-0 ]; do sleep 0.1; done"
    environment = recorded(slurm, "clean_current") | {"RANKS": "2"}

    srun(tmp_path, environment, "-n3", "sh", "-c", f"{turn}; {line}; echo $? >code-$SLURM_PROCID")

    assert [int((tmp_path / f"code-{task}").read_text()) for task in range(3)] == [0, 0, 3]


def test_a_file_that_all_tasks_name_holds_the_whole_job(tmp_path, slurm):
    result = srun(tmp_path, recorded(slurm, "clean_current"), *check_line("--save", "job.fp4audit"))

    whole = fp4audit("report", "--format", "json", tmp_path / "job.fp4audit")
    assert (result.code, whole.code, ranks(whole)) == (0, 0, [0, 1])


def test_tasks_that_each_run_a_whole_job_give_their_own_verdicts(tmp_path, slurm):
    environment = recorded(slurm, "clean_current", "outside_autocast") | {"RANKS": "1"}
    line = shlex.join(check_line("--save", "audits/"))

    srun(tmp_path, environment, "sh", "-c", f"{line}; echo $? >code-$SLURM_PROCID")

    assert [(tmp_path / f"code-{task}").read_text() for task in range(2)] == ["0\n", "1\n"]
    assert len(names_in(tmp_path / "audits")) == 4


def test_wrong_usage_ends_every_task_at_once(tmp_path, slurm):
    command = [*FP4AUDIT, "check", "--save", "audits/", "missing.py"]

    result = srun(tmp_path, slurm, "--kill-on-bad-exit=0", *command)

    assert (result.code, names_in(tmp_path / "audits")) == (2, [])


@pytest.mark.parametrize(
    "options",
    [
        ["--profiler=torch"],
        ["--profiler=torch", "--keep-writes"],
        pytest.param([], marks=needs_nsys),
    ],
    ids=["protected", "unprotected", "nsys"],
)
def test_the_job_reaches_slurms_process_manager(tmp_path, slurm, options):
    greeting = "cmd=init pmi_version=2 pmi_subversion=0"
    job = f'echo "{greeting}" >&$PMI_FD; read -r answer <&$PMI_FD; echo "$answer"'

    result = srun(
        tmp_path, slurm, "--mpi=pmi2", *FP4AUDIT, "check", *options, "--", "bash", "-c", job
    )

    assert result.stderr.count("cmd=response_to_init rc=0") == 2


@pytest.mark.parametrize("ending", ["SIGKILL", "scancel"])
def test_nothing_lasts_when_slurm_ends_the_step(tmp_path, slurm, ending):
    old = write(tmp_path, "out/last.pt", "weeks of training")
    job = "echo new >out/last.pt; echo new >out/lock$SLURM_PROCID; echo $SLURM_TASK_PID; sleep 200"
    command = [*SRUN, "-J", tmp_path.name, *FP4AUDIT, *CHECK, "--", "bash", "-c", job]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    with subprocess.Popen(command, cwd=tmp_path, env=slurm, **pipes) as launch:
        task, _ = islice((line for line in launch.stderr if line.strip().isdigit()), 2)
        if ending == "scancel":
            subprocess.run(["scancel", "--name", tmp_path.name], env=slurm, check=True)
        else:
            os.kill(int(task), signal.SIGKILL)
        report = launch.communicate(timeout=100)[0]

    assert launch.returncode != 0
    assert "Interrupted" in Result(launch.returncode, report, "").gaps
    assert (old.read_text(), list(old.parent.iterdir())) == ("weeks of training", [old])
