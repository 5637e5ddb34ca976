"""An audit file grows, and takes kernel signatures after it was saved."""

import math
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from support import ROOT, fp4audit, real, recording, report_on, saved

from fp4audit.audit import store
from fp4audit.audit.model import Update
from fp4audit.policy.settings import Settings
from fp4audit.verdict.judge import judge


def test_a_new_column_is_one_declaration(tmp_path):
    for part in ("src", "rules"):
        shutil.copytree(ROOT / part, tmp_path / part)
    model, last = tmp_path / "src/fp4audit/audit/model.py", "    calls: int\n    total_us: float\n"
    head, tail = model.read_text().split(last)
    declared = '    streams: int = field(default=1, metadata={"since": 99})\n\n\n'
    model.write_text(head + last + tail.replace("\n\n\n", f"\n{declared}", 1))
    code = f"""
from pathlib import Path
from fp4audit.audit import store
audit = store.load(Path({str(real("moe"))!r}))
print(audit.kernels[0].streams, store.lacks(audit, "kernels.streams"))
audit.format, audit.kernels[0].streams = None, 3
store.save(audit, Path("new"))
audit = store.load(Path("new"))
print(audit.kernels[0].streams, store.lacks(audit, "kernels.streams"), audit.format)
"""

    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "src", text=True)

    assert said.split() == ["1", "True", "3", "False", "99"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_rule_is_unjudged_in_a_file_that_is_older_than_its_evidence(tmp_path, version):
    rule = SimpleNamespace(RULE="new", NEEDS=("unused_weights",), check=lambda case: iter(()))
    older = ROOT / "tests" / "data" / "formats" / f"v{version}.fp4audit"
    fp4audit("report", "--save", tmp_path / "again", older)

    for path in (older, tmp_path / "again"):
        assert ("new" in judge(store.load(path), Settings(), [rule]).unjudged) == (version == 1)


def test_figures_that_are_not_finite_survive(tmp_path):
    audit = recording("clean_current")
    audit.steps[0].loss, audit.steps[1].loss, audit.steps[2].loss = math.nan, -math.inf, None
    audit.updates = [Update(0, "NaN", math.nan, "optimizer", math.inf, math.nan)]

    again = store.load(saved(audit, tmp_path))

    assert repr((again.steps, again.updates)) == repr((audit.steps, audit.updates))


@pytest.mark.parametrize("loss", ["drop table gaps", "alter table layers drop column declared"])
def test_a_file_that_lacks_what_its_version_holds_is_damaged(tmp_path, loss):
    path = shutil.copy(real("clean_current"), tmp_path)
    with closing(sqlite3.connect(path)) as database:
        database.execute(loss)

    result = fp4audit("report", path)

    assert (result.code, "damaged" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("signature", "code", "said"),
    [
        ("function = '^tiles$'\nprecision = 'bf16'", 1, "ran in BF16"),
        ("function = '^tiles$'\nprecision = 'fp8'", 0, "FP8 ran as requested"),
        ("function = '^tiles$'\nrole = 'other'", 0, "FP8 ran as requested"),
        ("function = '^absent$'\nrole = 'other'", 3, "weights of layers.0.1"),
        ("match = 'elementwise'\nrole = 'other'", 3, "weights of layers.0.1"),
        ("function = '^nvjet'\nprecision = 'bf16'", 1, "ran in BF16"),
    ],
)
def test_a_signature_takes_effect_on_a_saved_audit(tmp_path, signature, code, said):
    (tmp_path / "fp4audit.toml").write_text(f"[[kernel]]\n{signature}\n")

    result = fp4audit("report", real("custom_kernel"), cwd=tmp_path)

    assert (result.code, said in result.text) == (code, True), result.text


def test_kernels_that_an_earlier_release_did_not_know_are_known_now():
    """That release left TE's MNIST example inconclusive for cuDNN's convolutions."""
    result = fp4audit("report", ROOT / "tests" / "data" / "frameworks" / "te_mnist.fp4audit.xz")

    assert (result.code, "unknown purpose" in result.text) == (0, False), result.text


def test_a_signature_decides_a_gemm_whose_name_showed_no_type(tmp_path):
    audit = recording("clean_current")
    for row in audit.kernels:
        row.name = row.name.replace("nvjet", "acme")
    for gemm in audit.gemms:
        gemm.kernel, gemm.executed, gemm.dispatched = (
            gemm.kernel.replace("nvjet", "acme"),
            "unknown",
            None,
        )
    assert report_on(audit, tmp_path).code == 3
    rows = (("^acme_sm90_q", "fp8"), ("^acme_sm90_r", "fp8"), ("^acme", "bf16"))
    text = "".join(f"[[kernel]]\nmatch = '{start}'\nprecision = '{p}'\n" for start, p in rows)
    (tmp_path / "fp4audit.toml").write_text(text)

    assert report_on(audit, tmp_path).code == 0


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_audit_is_saved_where_files_cannot_be_locked(tmp_path):
    source = """
        #include <errno.h>
        #include <fcntl.h>
        #include <sys/syscall.h>
        long syscall(long, ...);
        int refuse(int file, int command, void *argument) {
            if (command == F_SETLK || command == F_GETLK) return errno = ENOSYS, -1;
            return syscall(SYS_fcntl, file, command, argument);
        }
    """
    aliases = ["-Wl,--defsym=fcntl=refuse,--defsym=fcntl64=refuse"]
    compiler = ["cc", "-shared", "-fPIC", *aliases, "-o", tmp_path / "no_locks.so", "-xc", "-"]
    subprocess.run(compiler, input=source, text=True, check=True)
    path, environment = tmp_path / "a?b.fp4audit", {"LD_PRELOAD": str(tmp_path / "no_locks.so")}

    result = fp4audit("report", "--save", path, real("clean_current"), env=environment)

    assert (result.code, store.load(path).gemms) == (0, store.load(real("clean_current")).gemms)
