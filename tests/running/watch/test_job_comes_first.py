"""Whatever becomes of fp4audit, a watched job runs as it would alone."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from constructed_looks import Job, stored_looks
from support import JOBS, needs_torch
from watching import course, read_until, report, start, watch, watcher_of

from fp4audit.capture.polling import wait_until
from fp4audit.capture.processes import pid_is_alive

LONG = [sys.executable, JOBS / "long_campaign.py"]


def go_on(job):
    job.stdin.write("\n")
    job.stdin.flush()


def has_caught_up(folder):
    inbox, state = folder / "watch" / "looks", folder / "watch" / "campaign.msgpack.gz"
    return wait_until(lambda: state.exists() and not any(inbox.iterdir()), 120, 0.2)


def unwatched(result):
    return [(x["after_step"], x["before_step"]) for x in result.json["campaign"]["unwatched"]]


def test_the_job_has_the_process_its_streams_and_its_exit_code(tmp_path):
    script = (
        'read -r word; echo "$$ $word"; echo said >&2; wait; grep SigIgn /proc/$$/status; exit 7'
    )
    alone = subprocess.run(["sh", "-c", script], input="", capture_output=True, text=True)

    with start(tmp_path, "--", "sh", "-c", script) as job:
        out, err = job.communicate("typed\n", timeout=120)

    assert (job.returncode, err) == (7, "said\n")
    assert out.splitlines() == [f"{job.pid} typed", alone.stdout.splitlines()[1]]
    assert not list((tmp_path / "watch" / "watchers").iterdir())
    result = report(tmp_path)
    assert (result.code, "No training step has been seen" in result.gaps) == (3, True)


def test_a_signal_reaches_the_job_itself(tmp_path):
    script = "trap 'echo saving; exit 5' TERM; echo ready; while :; do sleep 0.1; done"
    with start(tmp_path, "--", "sh", "-c", script) as job:
        read_until(job.stdout, "ready")
        os.kill(watcher := watcher_of(tmp_path), signal.SIGUSR1)
        assert not wait_until(lambda: not pid_is_alive(watcher), 0.5)
        job.terminate()

        assert (job.communicate(timeout=120)[0], job.returncode) == ("saving\n", 5)


def test_a_slow_command_finishes_but_holds_no_stream_of_an_ended_job(tmp_path):
    job = Job(tmp_path / "watch")
    job.time = time.time() + 3600  # only this launch's findings are passed on
    job.look(stored_looks(tmp_path / "stored")[1], 11)
    command = "until [ -e go ]; do sleep 0.1; done; cat > draft; mv draft told"

    result = watch(tmp_path, "--on-finding", command, "--", "true")
    (tmp_path / "go").touch()

    assert "error[precision-fallback]" in result.stderr
    assert wait_until((tmp_path / "told").exists, 120)
    assert "timed out" not in result.stderr
    assert json.loads((tmp_path / "told").read_text())["rule"] == "precision-fallback"


def test_a_folder_that_cannot_be_made_stops_no_job(tmp_path):
    result = watch(tmp_path, "--save", "/proc/watch", "--", "sh", "-c", "echo trained")

    assert (result.code, result.stdout) == (0, "trained\n")
    assert "cannot write /proc/watch" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.py"], "absent.py: no such script"),
        (["--", "srun", "true"], "srun ... fp4audit watch"),
        (["--every", "0", "--", "true"], "--every"),
        (["--save", __file__, "--", "true"], "needs a folder"),
        (["--config", "absent.toml", "--", "true"], "absent.toml"),
        (["--ranks", "x", "--", "true"], "ranks"),
    ],
)
def test_wrong_usage_starts_nothing(tmp_path, arguments, cause):
    result = watch(tmp_path, *arguments)

    assert (result.code, cause in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


@needs_torch
def test_without_its_watcher_the_job_ends_well_and_the_oldest_looks_are_lost(tmp_path):
    with start(tmp_path, "--every", 10, "--", *LONG, 3000, 25) as job:
        read_until(job.stdout, "waiting")
        assert has_caught_up(tmp_path)
        os.kill(watcher_of(tmp_path), signal.SIGKILL)

        assert (job.communicate("\n", timeout=240), job.returncode) == (("done\n", ""), 0)
    result = report(tmp_path)

    assert len(list((tmp_path / "watch" / "looks").iterdir())) <= 256
    assert (result.code, course(result), result.json["campaign"]["last_step"]) == (3, [], 3000)
    assert unwatched(result)[0][0] == 21
    assert "Steps 22 to " in result.gaps


@needs_torch
def test_a_full_disk_leaves_steps_unwatched_and_the_job_well(tmp_path):
    (tmp_path / "watch").mkdir()
    under = (
        "unshare",
        "-Urm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=2m tmpfs watch && exec "$@"',
        "sh",
    )
    if not shutil.which("unshare") or subprocess.run([*under, "true"], cwd=tmp_path).returncode:
        pytest.skip("cannot mount a small file system")

    with start(tmp_path, "--every", 50, "--", *LONG, 400, 60, 260, 400, under=under) as job:
        read_until(job.stdout, "waiting")
        inside = Path(f"/proc/{job.pid}/cwd")
        assert has_caught_up(inside)
        with pytest.raises(OSError, match="No space"):
            (inside / "watch" / "filler").write_bytes(bytes(3 << 20))
        go_on(job)
        read_until(job.stdout, "waiting")
        pulse = inside / "watch" / "pulse.json"
        assert wait_until(lambda: '"step": 251' in pulse.read_text(), 60)
        shutil.copytree(inside / "watch", tmp_path / "full" / "watch")
        (inside / "watch" / "filler").unlink()
        go_on(job)
        read_until(job.stdout, "waiting")
        assert wait_until(lambda: json.loads(pulse.read_text())["step"] > 300, 60)
        assert has_caught_up(inside)
        with suppress(shutil.Error):  # the last look may be on its way
            shutil.copytree(inside / "watch", tmp_path / "later" / "watch")

        assert (job.communicate("\n", timeout=120)[0], job.returncode) == ("done\n", 0)
    full, later = report(tmp_path / "full"), report(tmp_path / "later")

    assert (full.code, unwatched(full)) == (3, [(51, 251)])
    assert (later.code, [after for after, _ in unwatched(later)]) == (3, [51])


@needs_torch
def test_a_disk_that_never_answers_holds_up_no_step(tmp_path):
    """Constructed: opening a file of the folder never returns."""
    stall = "import pathlib, time; pathlib.Path.open = lambda *_: time.sleep(3600)"
    job = f"import runpy, sys, torch._dynamo; {stall}; sys.argv[1:] = ['300']"

    result = watch(tmp_path, "--", sys.executable, "-c", f"{job}; runpy.run_path({str(LONG[1])!r})")

    assert (result.code, result.stdout, report(tmp_path).code) == (0, "done\n", 3)


@needs_torch
def test_a_hundred_thousand_steps_leave_memory_flat(tmp_path):
    sizes = []
    with start(tmp_path, "--", *LONG, 100_000, 55_000, 100_000) as job:
        for _ in range(2):
            _, resident, blocks = job.stdout.readline().split()
            assert has_caught_up(tmp_path)
            of_watcher = psutil.Process(watcher_of(tmp_path)).memory_info().rss
            sizes.append((int(resident), int(blocks), of_watcher))
            go_on(job)
        assert job.communicate(timeout=120) == ("done\n", "")
    result = report(tmp_path)

    resident, blocks, of_watcher = (last - first for first, last in zip(*sizes, strict=True))
    assert (resident < 2 << 20, blocks < 2000, of_watcher < 4 << 20) == (True, True, True)
    assert (result.code, result.json["campaign"]["last_step"]) == (0, 100_000)
    assert result.json["campaign"]["looks"] >= 500
