"""Runs jobs under the guard, and removes what they made however fp4audit ends."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR
from typing import BinaryIO, cast

from fp4audit.data import load_rules
from fp4audit.errors import InputError
from fp4audit.guard import journal
from fp4audit.guard.orders import (
    CHANGES,
    EXIT_CODE,
    JOURNAL,
    STAND_INS,
    CacheRules,
    Orders,
    RemoteRules,
    inherited_sockets,
)
from fp4audit.guard.syscalls import MACHINE, MACHINES
from fp4audit.probe.folders import ALONE_MARKER
from fp4audit.probe.plan import Plan, offline_variables
from fp4audit.wording import say, some

_PACKAGES = str(Path(__file__).parents[2])
_TRIAL_S = 60
# It leaves our process tree, and has no word in its command by which `pkill` would find it.
_JANITOR = 'exec 3<&0; (read -r _ <&3; [ -d "$FOLDER" ] && eval "exec $CLEAN_UP") &'


class Protection:
    """One for each command. The turns of a rehearsal share it."""

    def __init__(self, folder: Path, janitors_pipe: int) -> None:
        self._folder, self._janitors_pipe = folder, janitors_pipe
        self._prepared: set[str] = set()

    def start(
        self, command: list[str], plan: Plan, environment: dict[str, str], log: BinaryIO
    ) -> "subprocess.Popen[bytes]":
        """Start a supervisor. It ends after the last process of `command`, and as we end."""
        for earlier in (EXIT_CODE, CHANGES):
            (self._folder / earlier).unlink(missing_ok=True)
        orders = Orders(
            str(self._folder),
            unprotected=[plan.folder, *filter(None, [plan.mail])],
            is_rehearsal=plan.rank is not None,
            alone_marker=str(Path(plan.folder, ALONE_MARKER)),
            caches=cast(CacheRules, load_rules("caches")),
            remote=cast(RemoteRules, load_rules("remote")),
        )
        return subprocess.Popen(
            [*_guard("supervisor"), json.dumps(orders), *command],
            env=environment | offline_variables(Path(plan.folder), environment),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            pass_fds=[self._janitors_pipe, *inherited_sockets()],
            start_new_session=True,
        )

    def exit_code(self) -> int | None:
        """Of the latest command, once that has ended."""
        with suppress(OSError, ValueError):
            return int((self._folder / EXIT_CODE).read_text())
        return None

    def changes(self) -> dict[str, str]:
        """What it tried to do to each path. A supervisor that was killed has not said."""
        with suppress(OSError, ValueError):
            return cast(dict[str, str], json.loads((self._folder / CHANGES).read_text()))
        return {}

    def end_turn(self, ranks: set[int], first_step_at: float | None) -> None:
        """Undo a turn of a rehearsal, but for what `ranks` prepared before their first step.

        The next turn needs rank 0's data index, and must find neither a lock nor a checkpoint.
        """
        for entry in journal.entries(self._folder / JOURNAL):
            if re.search(load_rules("caches")["locks"], entry.path):
                continue
            with suppress(OSError):
                status = os.lstat(entry.path)
                is_early = status.st_mtime < (first_step_at or math.inf)
                if ranks.intersection(entry.lineage) and (is_early or S_ISDIR(status.st_mode)):
                    self._prepared.add(entry.path)
        journal.undo(self._folder / JOURNAL, but_for=self._prepared)

    def undo(self) -> None:
        if resisted := journal.undo(self._folder / JOURNAL):
            say(f"could not remove what the job made: {some(resisted)}")

    def require_mechanism(self) -> None:
        """Protect a trial job, which replaces a file and reads it back."""
        trial, records = self._folder / "trial", self._folder / "trial-records"
        trial.write_text("old\n")
        script = 'echo new >"$0" && read -r word <"$0" && [ "$word" = new ]'
        with tempfile.TemporaryFile() as log:
            command = ["/bin/sh", "-c", script, str(trial)]
            supervisor = self.start(command, Plan(str(records), "none"), {}, log)
            with supervisor:
                try:
                    supervisor.wait(_TRIAL_S)
                except subprocess.TimeoutExpired:
                    supervisor.kill()
            log.seek(0)
            said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        if self.exit_code() != 0 or trial.read_text() != "old\n":
            raise _refusal(said.replace(str(trial), "a file") or "a trial of it failed")


@contextmanager
def protecting(plan: Plan) -> Iterator[Protection | None]:
    """None if the job's writes are to last. If we are killed, `plan.folder` is removed too."""
    if not plan.protected:
        yield None
        return
    if sys.platform != "linux" or MACHINE not in MACHINES:
        raise _refusal(f"this is {sys.platform} on {MACHINE}")
    folder = Path(tempfile.mkdtemp(prefix="fp4audit-guard-"))
    (folder / STAND_INS).mkdir()
    (folder / JOURNAL).touch()
    with _janitor(folder, plan.folder) as pipe:
        protection = Protection(folder, pipe)
        try:
            protection.require_mechanism()
            yield protection
        finally:
            protection.undo()
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _janitor(folder: Path, run_folder: str) -> Iterator[int]:
    """Start a process that cleans up once no process holds the given descriptor any more."""
    reader, writer = os.pipe()
    clean_up = shlex.join([*_guard("janitor"), str(folder), run_folder])
    try:
        subprocess.run(
            ["/bin/sh", "-c", f"trap '' HUP INT TERM; {_JANITOR}"],
            env=os.environ | {"FOLDER": str(folder), "CLEAN_UP": clean_up},
            stdin=reader,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=True,
        )
        yield writer
    finally:
        os.close(reader)
        os.close(writer)


def _guard(module: str) -> list[str]:
    """The command of one of the guard's programs. No module of the job's may shadow ours."""
    code = f"from fp4audit.guard.{module} import main; main(*sys.argv[1:])"
    bytecode = [f"-Xpycache_prefix={sys.pycache_prefix}"] if sys.pycache_prefix else []
    python = [sys.executable, "-I", "-S", *bytecode]
    return [*python, "-c", f"import sys; sys.path.append({_PACKAGES!r}); {code}"]


def _refusal(why: str) -> InputError:
    return InputError(
        f"the job's files cannot be protected here ({why}), so nothing was started. That needs "
        "Linux 5.9 or newer on x86-64 or aarch64, and a container that allows seccomp and ptrace. "
        "Point the job at a scratch folder, and give --keep-writes."
    )
