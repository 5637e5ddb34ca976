"""A job that is ended early misleads no launcher, and what it leaves behind is told."""

import re
import shutil
import subprocess
import time

import pytest
from scripts import (
    CHECK,
    PYTHON,
    check_shell,
    gaps_beside_the_gpu,
    notes,
    torchrun,
    training,
    write,
)
from support import FP4AUDIT, free_port, needs_torch

pytestmark = needs_torch
ALARMING = "Traceback|Error|Killed|Terminated|[Ff]ailed|leaked"
DRIVER = "import subprocess, sys; subprocess.run([sys.executable, 'train.py']); print('went on')"


@pytest.mark.parametrize(
    "line",
    [
        "{train} && echo went on",
        "{train}; echo went on",
        "trap 'echo went on' EXIT; for seed in 1 2; do {train} | tee log; echo went on; done",
        pytest.param(f'{PYTHON} -c "{DRIVER}"', id="driver"),
        pytest.param("make -i", marks=pytest.mark.skipif(not shutil.which("make"), reason="make")),
    ],
)
def test_launcher_does_not_go_on(tmp_path, line):
    training(tmp_path, before="atexit.register(print, 'cleaned up')")
    write(tmp_path, "Makefile", f"all:\n\t{PYTHON} train.py\n\techo went on\n")

    result = check_shell(tmp_path, line)

    assert "went on" not in result.stderr
    assert gaps_beside_the_gpu(result) == []
    assert result.stderr.count("cleaned up") == 1
    assert not re.search(ALARMING, result.stderr)
    assert not re.search("Cut off|Still running", notes(result))


@pytest.mark.parametrize(
    "main",
    [
        "t = threading.Thread(target=train); t.start(); t.join(); print('went on')",
        "p = torch.multiprocessing.Process(target=train); p.start(); p.join(); print('went on')",
        "torch.multiprocessing.spawn(train); print('went on')",
    ],
    ids=["thread", "fork", "spawn"],
)
def test_script_that_launches_its_own_training_does_not_go_on(tmp_path, main):
    training(tmp_path, main=main)

    result = check_shell(tmp_path, "{train}; echo went on")

    assert "went on" not in result.stderr
    assert gaps_beside_the_gpu(result) == []
    assert not re.search(ALARMING, result.stderr)


def test_torchrun_neither_fails_nor_restarts_nor_cuts_a_slow_rank_short(tmp_path):
    slow = "atexit.register(lambda: time.sleep(int(os.environ['RANK'])) or print('cleaned up'))"
    training(tmp_path, before=slow)

    result = check_shell(
        tmp_path, f"{torchrun('--nproc-per-node 2 --max-restarts 2')} train.py; echo went on"
    )

    assert "went on" not in result.stderr
    assert [rank["steps"] for rank in result.json["ranks"]] == [5, 5]
    assert gaps_beside_the_gpu(result) == []
    assert result.stderr.count("cleaned up") == 2
    assert not re.search(ALARMING, result.stderr)
    assert result.json["notes"] == []


def test_node_that_is_done_first_does_not_take_the_store_from_another(tmp_path):
    slow = "atexit.register(lambda: time.sleep(6 * int(os.environ['RANK'])) or print('cleaned up'))"
    training(tmp_path, before=f"torch.distributed.init_process_group('gloo'); {slow}")
    endpoint = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --local-addr 127.0.0.1"
    command = [*FP4AUDIT, *CHECK, "--", "sh", "-c", f"{torchrun('--nnodes 2', endpoint)} train.py"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}

    nodes = [subprocess.Popen(command, cwd=tmp_path, **pipes) for _ in range(2)]

    for said in [node.communicate(timeout=100)[1] for node in nodes]:
        assert "cleaned up" in said
        assert not re.search("Traceback|Error", said)


def test_rank_that_started_the_others_is_ended_like_them(tmp_path):
    peer = """
if 'RANK' not in os.environ:
    os.environ |= {'RANK': '1', 'WORLD_SIZE': '2'}
    subprocess.Popen([sys.executable, __file__])
    os.environ['RANK'] = '0'
rank = int(os.environ['RANK'])
torch.distributed.init_process_group('gloo', f'file://{Path.cwd()}/store', rank=rank, world_size=2)
"""
    training(tmp_path, before=peer, each_step="torch.distributed.barrier()")

    result = check_shell(tmp_path, "{train}")

    assert [rank["steps"] for rank in result.json["ranks"]] == [5, 5]
    assert gaps_beside_the_gpu(result) == []
    assert not re.search("Cut off|Still running", notes(result))


def test_job_that_takes_a_timeout_gracefully_does_not_look_finished(tmp_path):
    graceful = "signal.signal(signal.SIGINT, lambda *_: sys.exit(0))"
    training(tmp_path, before=graceful, each_step="time.sleep(600)")

    result = check_shell(tmp_path, "{train} && echo went on", "--timeout", 6)

    assert "went on" not in result.stderr
    assert "timed out" in result.gaps


SLOW_SAVE = """
def save():
    with open('out.ckpt', 'w', buffering=1) as file:
        file.write('begun\\n'); time.sleep(2); file.write('ended\\n')
"""


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.Popen(['sh', '-c', 'echo begun >out.ckpt; sleep 3; echo ended >>out.ckpt'])",
        "threading.Thread(target=save, daemon=True).start()",
        "torch.multiprocessing.Process(target=save, daemon=True).start()",
    ],
    ids=["program", "daemon-thread", "daemon-process"],
)
def test_save_under_way_is_finished(tmp_path, start):
    training(tmp_path, before=SLOW_SAVE, each_step=f"if step == 11: {start}; time.sleep(0.2)")

    result = check_shell(tmp_path, "{train}", "--keep-writes")

    assert (tmp_path / "out.ckpt").read_text() == "begun\nended\n"
    assert "Cut off" not in notes(result)


def test_saver_that_began_before_training_is_waited_for(tmp_path):
    saver = "read _; exec >weights; for part in 1 2 3 4 5 6; do echo $part; sleep 0.5; done"
    before = f"saver = subprocess.Popen({saver!r}, shell=True, stdin=subprocess.PIPE)"
    training(tmp_path, before, each_step="if step == 11: saver.stdin.close(); time.sleep(0.2)")

    check_shell(tmp_path, "{train}", "--keep-writes")

    assert (tmp_path / "weights").read_text().split() == list("123456")


def test_save_is_not_taken_for_a_log_when_check_is_late(tmp_path):
    """As on a busy node, `check` gets no turn while the job takes its first steps."""
    saver = "read _; exec >weights; for part in $(seq 12); do echo $part; sleep 0.5; done"
    before = f"""
import psutil
saver = subprocess.Popen({saver!r}, shell=True, stdin=subprocess.PIPE)
check = next(p for p in psutil.Process().parents() if 'check' in p.cmdline())
check.suspend(); threading.Timer(2, check.resume).start()
"""
    training(tmp_path, before, each_step="if step == 8: saver.stdin.close(); time.sleep(2.5)")

    check_shell(tmp_path, "{train}", "--keep-writes")

    assert (tmp_path / "weights").read_text().split()[-1] == "12"


def test_save_that_a_timeout_cuts_off_is_named(tmp_path):
    training(tmp_path, each_step="file = open('out.ckpt', 'wb'); time.sleep(600)")

    result = check_shell(tmp_path, "{train}", "--timeout", 20, "--keep-writes")

    assert "Cut off unfinished as the job was ended: out.ckpt" in notes(result)


def test_monitor_that_writes_for_ever_is_no_save(tmp_path):
    training(tmp_path)

    line = "while sleep 0.1; do date; done >gpu.stats & {train}"

    result = check_shell(tmp_path, line, "--keep-writes")

    assert "Cut off" not in notes(result)
    assert "waiting for" not in result.stderr


def test_workers_of_a_later_epoch_are_no_save(tmp_path):
    loader = "torch.utils.data.DataLoader(range(99), num_workers=1)"
    training(tmp_path, each_step=f"if step == 10: model.batches = iter({loader})")

    result = check_shell(tmp_path, "{train}", "--keep-writes")

    assert result.json["notes"] == []
    assert "waiting for" not in result.stderr


def test_torchtitans_trainer_is_closed(tmp_path):
    trainer = "class Trainer:\n def train(self, f): f()\n def close(self): print('closed')"
    write(tmp_path, "torchtitan/stand_in.py", trainer)
    training(tmp_path, "from torchtitan.stand_in import Trainer", main="Trainer().train(train)")

    assert "closed" in check_shell(tmp_path, "{train}").stderr


def test_clean_up_that_hangs_is_cut_off_soon_and_told(tmp_path):
    training(tmp_path, before="atexit.register(time.sleep, 600)")
    began = time.monotonic()

    result = check_shell(tmp_path, "{train}")

    assert time.monotonic() - began < 50
    assert gaps_beside_the_gpu(result) == []
    assert "Cut off unfinished as the job was ended: the job's own clean-up" in notes(result)


def test_hang_in_a_destructor_does_not_hold_up_the_verdict(tmp_path):
    hangs = "class Group:\n def __del__(self, sleep=time.sleep): sleep(600)\ngroup = Group()"
    training(tmp_path, before=hangs)
    began = time.monotonic()

    result = check_shell(tmp_path, "{train}")

    assert time.monotonic() - began < 40
    assert gaps_beside_the_gpu(result) == []


def test_the_profiler_is_still_there_as_a_launched_rank_exits(tmp_path):
    """It leaves with the process above the launcher."""
    before = """
class Last:
    above = os.open(f"/proc/{os.environ['ABOVE']}/status", os.O_RDONLY)
    seen = os.open("seen", os.O_WRONLY | os.O_CREAT)
    def __del__(self, sleep=time.sleep, read=os.read, write=os.write):
        sleep(0.5)
        write(self.seen, read(self.above, 1000))
last = Last()
"""
    training(tmp_path, before)

    check_shell(tmp_path, "ABOVE=$PPID {train}; true", "--keep-writes")

    assert re.search(r"State:\s+[^Z\s]", (tmp_path / "seen").read_text())
