"""What the commands and the API keep of a real job on the CPU."""

import lzma
from pathlib import Path

import pytest
from scripts import CHECK, check_shell, training, write
from support import JOBS, fp4audit, needs_torch

import fp4audit as api
from fp4audit.audit.model import NUMBERS_ASKED
from fp4audit.capture.earlier import EARLIER

pytestmark = needs_torch


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_api_runs_a_job_and_keeps_its_audit(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    result = api.check(JOBS / "tiny.py", steps=2, profiler="torch", save="run.fp4audit")

    assert (result.verdict, bool(result)) == ("inconclusive", False)
    assert [step.phase for step in result.audit.steps].count("measured") == 2
    assert api.report("run.fp4audit").gaps == result.gaps


def test_rehearsals_of_other_ranks_add_up_in_one_folder():
    training(Path(), before="torch.distributed.init_process_group('gloo')")

    for rank in (0, 7):
        fp4audit(*CHECK, "--rehearse", f"{rank}/8", "--save", "audits/", "train.py")

    assert {gemm.rank for gemm in api.report("audits").gemms()} == {0, 7}
    assert not Path("audits", EARLIER).exists()


def test_earlier_run_is_kept_out_of_the_way_until_a_whole_one_replaces_it():
    line = (*CHECK, "--save", "a/run.fp4audit", "--keep-trace", "--share", "a/run.tar.xz")
    files = ["run.fp4audit", "run.job.log", "run.tar.xz", "run.trace"]
    training(Path())
    for _ in range(2):
        fp4audit(*line, "train.py")
        assert sorted(path.name for path in Path("a").iterdir()) == files

    fp4audit(*line, "train.py", env={"NSYS_PROFILING_SESSION_ID": "1"})  # which starts nothing

    assert list(Path("a").iterdir()) == [Path("a", EARLIER)]
    assert sorted(path.name for path in Path("a", EARLIER).glob("*/*")) == files


def test_shared_run_holds_no_secret_of_a_hidden_crash(tmp_path):
    training(tmp_path, each_step="open('log', 'w'); raise OSError('password=hunter2')")

    result = check_shell(tmp_path, "{train} || true", "--share", "run.tar.xz")

    shared = lzma.decompress((tmp_path / "run.tar.xz").read_bytes())
    assert "OSError: password=REDACTED" in result.gaps
    assert b"hunter2" not in shared and str(tmp_path).encode() not in shared


def test_without_a_gpu_doctor_proves_and_packs_nothing(tmp_path):
    result = fp4audit("doctor", "--profiler=torch", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})

    assert (result.code, "GPU unproven" in result.text) == (3, True)
    assert "torch ok" in result.text
    assert list(tmp_path.iterdir()) == []


def test_with_keep_writes_the_old_files_that_were_lost_are_named():
    for name in ("last.pt", "best.pt", "step-5/shard", "data.bin"):
        write(Path(), name, "weeks of training")
    saves = "torch.save({}, 'last.pt'); torch.save({}, 'new'); os.replace('new', 'best.pt')"
    rotation = "import shutil; shutil.rmtree('step-5'); Path('own').touch(); os.remove('own')"
    training(Path(), before=rotation, each_step=saves)

    result = fp4audit(*CHECK, "--keep-writes", "train.py")

    assert result.json["notes"] == [
        "The job was allowed to replace best.pt, last.pt; delete step-5."
    ]


@pytest.mark.parametrize(
    ("options", "share", "precision_only"),
    [("", 1, False), ("--no-numerics", None, True), ("--warmup 50", 0, False)],
)
def test_check_records_whether_it_was_to_look(options, share, precision_only, tmp_path):
    job = ("--profiler", "torch", "--save", "run.fp4audit", JOBS / "own_layer.py", "plain")
    fp4audit("check", *options.split(), *job, cwd=tmp_path)

    result = api.report(tmp_path / "run.fp4audit")

    assert (result.numbers_judged, result.precision_only) == (share, precision_only)
    assert NUMBERS_ASKED[not precision_only] in result.audit.options
