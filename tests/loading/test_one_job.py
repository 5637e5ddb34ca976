"""Evidence that is skipped, stale or of another run never adds up to a pass.

All is constructed: small traces, and real audits that are changed into the nodes of a job.
"""

import gzip
import lzma
import os
import shutil
import tarfile
import time

import pytest
from support import RUNS, real, recording
from traces import BF16, FP8, ConstructedKineto, contents, export_of, report, write

from fp4audit.audit import store

REPORT = b"NVIDIA Tegra Profiler Report" + bytes(4096)
TORCHRUN = "torchrun --nnodes 2 --node-rank {} train.py --lr 0.1"


def node(folder, rank, name="clean_current", waited_s=0, **run):
    audit = recording(name)
    for sample in audit.samples:
        sample.seconds += waited_s
    run = {"command": TORCHRUN.format(rank), "created": "2026-12-25T09:00:00+00:00", **run}
    for key, value in {"world_size": 2, "constructed": "one node of two", **run}.items():
        setattr(audit.run, key, value)
    for row in (row for table in store.TABLES for row in getattr(audit, table)):
        if hasattr(row, "rank"):
            row.rank = rank
    store.save(audit, path := folder / f"node{rank}.fp4audit")
    return path


def trace(folder, name="rank0.json", kernel=FP8, **header):
    folder.mkdir(exist_ok=True)
    return ConstructedKineto(**header).kernel(kernel).save(folder, name)


def of_yesterday(path):
    os.utime(path, (time.time() - 86_400,) * 2)
    return path


@pytest.mark.parametrize(
    ("run", "sign"),
    [
        ({"created": "2026-11-01T00:00:00+00:00"}, "began at 2026-11-01"),
        ({"created": "2026-12-25T10:30:00+00:00"}, "began at"),
        ({"created": "2026-12-25T09:05:00+00:00"}, "began at"),
        ({"command": "bash finetune.sh small"}, "finetune.sh"),
        ({"command": TORCHRUN.format(1).replace("train", "tune")}, "tune.py"),
        ({"command": TORCHRUN.format(1).replace("0.1", "0.2")}, "--lr 0.2"),
        ({"versions": {"transformer_engine": "2.10.0"}}, "transformer_engine"),
        ({"gpu": "NVIDIA B200", "compute_capability": "10.0"}, "B200"),
    ],
)
def test_audits_of_different_runs(tmp_path, run, sign):
    result = report(node(tmp_path, 0), node(tmp_path, 1, **run))

    assert (result.code, sign in result.gaps) == (3, True)


def test_other_modules_or_recipes_are_other_runs(tmp_path):
    modules = [node(tmp_path, n, command=f"torchrun -m model{n}.train") for n in (0, 1)]
    assert "model1.train" in report(*modules).gaps

    assert "DelayedScaling" in report(node(tmp_path, 0), node(tmp_path, 1, "clean_delayed")).gaps


@pytest.mark.parametrize(
    "command",
    [
        TORCHRUN,
        "env RANK={0} CUDA_VISIBLE_DEVICES={0} python3 train.py",
        "python3 train.py --node_rank={0} --local-addr gpu-{0} --log-file n{0}.log --lr 0.1",
        "python3 train.py {0} trainer.node_rank={0}",
        "bash node{0}.sh {0}",
        "python3 -m torch.distributed.run --nproc-per-node 1{0} -m model.train",
    ],
)
def test_nodes_of_one_job_start_apart_and_differ_in_their_commands(tmp_path, command):
    node(tmp_path, 0, command=command.format(0), waited_s=12 * 60)
    node(tmp_path, 1, command=command.format(1), created="2026-12-25T11:12:00+02:00")

    assert report(tmp_path).code == 0


@pytest.mark.parametrize(("seconds_later", "code"), [(20, 0), (86_400, 3)])
def test_traces_of_different_days(tmp_path, seconds_later, code):
    for rank in (0, 1):
        base = (1_790_000_000 + rank * seconds_later) * 10**9
        job = {"rank": rank, "world_size": 2}
        trace(tmp_path, f"{rank}.json", distributedInfo=job, baseTimeNanoseconds=base)

    assert report(tmp_path).code == code


def test_an_export_stands_in_only_for_an_older_report(tmp_path):
    export = export_of("te_fp8_healthy", tmp_path)
    recorded_before = of_yesterday(write(export.with_suffix(".nsys-rep"), REPORT))
    assert (report(tmp_path).code, report(export).code) == (0, 0)

    of_yesterday(export)
    recorded_before.touch()

    assert report(tmp_path).code == 2
    assert "is older than te_fp8_healthy.nsys-rep" in report(export).gaps


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rank1.json", b""),
        ("other_host.json", b""),
        ("rank1.json", bytes(4096)),
        ("rank1.json.gz", gzip.compress(b"", mtime=0)),
        ("rank1.json", b'{"traceEvents": ['),
        ("rank1.qdstrm", b"\0\1"),
        ("node1.fp4audit", b""),
    ],
)
def test_a_trace_that_cannot_be_read_is_not_skipped(tmp_path, name, content):
    trace(tmp_path)
    write(tmp_path / name, content)

    result = report(tmp_path)

    assert (result.code, name in result.stderr) == (2, True)


def test_a_log_may_be_empty_but_not_zeroed(tmp_path):
    write(tmp_path / "lt_0.log", contents("te_fp8_one_layer_bf16.cublaslt.log"))
    write(tmp_path / "lt_1.log", "")
    assert report(tmp_path).code == 1

    write(tmp_path / "lt_1.log", bytes(3000))
    assert report(tmp_path).code == 2


def test_a_link_to_a_trace_that_is_gone(tmp_path):
    trace(tmp_path)
    (tmp_path / "rank1.json").symlink_to("on-another-node")

    assert report(tmp_path).code == 2


@pytest.mark.parametrize("evidence", ["traces", "audits"])
def test_what_else_a_job_leaves_raises_no_alarm(tmp_path, evidence):
    if evidence == "traces":
        trace(tmp_path)
    else:
        packed = gzip.compress(node(tmp_path, 0).read_bytes())
        write(tmp_path / "copy.fp4audit.gz", packed)
        node(tmp_path, 1)
        write(tmp_path / "node0.job.log", contents("te_fp8_one_layer_bf16.cublaslt.log"))
        (tmp_path / "node0.trace").mkdir()
        write(tmp_path / "node0.trace" / "fp4audit-run.json", "of an earlier run")
    for name, content in {"config.json": '{"lr": 1}', "job.err": "", "last.pt": "PK\3\4"}.items():
        write(tmp_path / name, content)
    (tmp_path / "latest").symlink_to("gone")
    (tmp_path / "checkpoints").mkdir()
    with tarfile.open(tmp_path / "code.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "config.json", "config.json")

    assert report(tmp_path).code == 0


def test_a_packed_audit_beside_a_plain_one_is_judged(tmp_path):
    node(tmp_path, 0)
    faulty = node(tmp_path, 1, "outside_autocast")
    write(tmp_path / "node1.fp4audit.xz", lzma.compress(faulty.read_bytes()))
    faulty.unlink()

    assert report(tmp_path).findings("precision-fallback")[0]["ranks"] == [1]


def test_a_packed_run_or_a_trace_beside_an_audit_is_not_passed_over(tmp_path):
    write(tmp_path / "a.fp4audit", real("clean_current").read_bytes())
    run = write(tmp_path / "b.tar.xz", next(RUNS.glob("outside_autocast*")).read_bytes())
    assert "both hold rank 0" in report(tmp_path).stderr

    run.unlink()
    trace(tmp_path, kernel=BF16)
    assert "one kind at a time" in report(tmp_path).stderr


def test_traces_in_a_subfolder_or_an_archive_are_not_passed_over(tmp_path):
    trace(tmp_path)
    inner = trace(tmp_path / "node1", "rank1.json", BF16)
    assert "not read: node1" in report(tmp_path).gaps

    with tarfile.open(tmp_path / "node1.tar", "w") as archive:
        archive.add(inner, inner.name)
    inner.unlink()
    assert report(tmp_path).findings("precision-fallback")


def test_a_log_that_contradicts_an_audit(tmp_path):
    log = write(tmp_path / "cublaslt.log", contents("te_fp8_one_layer_bf16.cublaslt.log"))

    assert "cublaslt.log has" in report(real("clean_current"), log).gaps
    assert report(real("outside_autocast"), log).json["gaps"] == []


@pytest.mark.parametrize(
    ("first", "second", "code"),
    [
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0", "SLURM_JOB_ID=7 SLURM_STEP_ID=0", 0),
        ("SLURM_JOB_ID=7", "SLURM_JOB_ID=8", 3),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0", "SLURM_JOB_ID=7 SLURM_STEP_ID=1", 3),
        ("SLURM_JOB_ID=7", "SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1", 3),
        ("TORCHELASTIC_RUN_ID=a", "TORCHELASTIC_RUN_ID=b", 3),
        ("SLURM_JOB_ID=7 TORCHELASTIC_RUN_ID=a", "SLURM_JOB_ID=8 TORCHELASTIC_RUN_ID=a", 0),
    ],
)
def test_the_launchers_ids_tell_runs_of_one_minute_apart(tmp_path, first, second, code):
    for rank, variables in enumerate((first, second)):
        node(tmp_path, rank, settings=dict(each.split("=") for each in variables.split()))

    assert report(tmp_path).code == code


def test_a_merge_that_is_saved_among_its_parts_counts_once(tmp_path):
    node(tmp_path, 0)
    node(tmp_path, 1)

    first, second = (report("--save", tmp_path, tmp_path) for _ in range(2))

    assert (first.code, second.code) == (0, 0)
    assert second.json["gemms"] == first.json["gemms"]


@pytest.mark.parametrize("packing", ["gztar", "zip"])
def test_an_archive_is_read_like_its_folder(tmp_path, packing):
    (inner := tmp_path / "job" / "node1").mkdir(parents=True)
    node(inner.parent, 0)
    node(inner, 1, "outside_autocast")
    write(inner / "config.json", '{"lr": 1}')

    result = report(shutil.make_archive(tmp_path / "job", packing, tmp_path, "job"))

    assert result.findings("precision-fallback")[0]["ranks"] == [1]
    assert "job/node1/config.json" in " ".join(result.json["notes"])


def test_a_trace_beside_a_run_in_its_archive_is_not_left_out(tmp_path):
    shutil.copyfile(RUNS / "moe.tar.xz", trace(tmp_path / "job", kernel=BF16).with_name("a.tar.xz"))

    result = report(shutil.make_archive(tmp_path / "job", "tar", tmp_path, "job"))

    assert (result.code, "one kind at a time" in result.stderr) == (2, True)


def test_a_hidden_trace_is_not_left_out_in_silence(tmp_path):
    trace(tmp_path)
    trace(tmp_path, ".rank1.json", BF16)

    assert "not read: .rank1.json" in report(tmp_path).gaps
