"""Saves what a check leaves: its audit, the job's log, and on request its run."""

import os
import re
import socket
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fp4audit.capture import destinations
from fp4audit.capture.earlier import Earlier
from fp4audit.capture.kept_run import keep
from fp4audit.capture.log_redaction import copy_redacted, secrets_of_job
from fp4audit.capture.meeting import Task, speaker
from fp4audit.capture.run_folder import JOB_LOG, KEPT_SUFFIX, LOG_SUFFIX, holds_runs
from fp4audit.cli.judging import Judging
from fp4audit.cli.output import MERGED, RUNS_FOLDER
from fp4audit.errors import InputError
from fp4audit.files import written_whole
from fp4audit.probe.plan import RANK_VARIABLES
from fp4audit.wording import say

if TYPE_CHECKING:
    from fp4audit.audit.model import Audit, Run


class Keeper:
    def __init__(
        self, judging: Judging, command: list[str], task: Task | None, keep_trace: bool = False
    ) -> None:
        self._judging, self._command, self._keep_trace = judging, command, keep_trace
        self._task, self._say = task, speaker(task)
        self._earlier = Earlier()
        self._audits: list[Path] = []  # those that were set aside
        self._overtaken = Earlier()  # what another job saved under this one's name while it ran
        self._replacement: tuple[Run, set[Path]] | None = None  # a whole run, and what it spares
        self.stem = f"{socket.gethostname()}-rank"

    def set_earlier_audits_aside(self, inputs: Iterable[Path]) -> None:
        """Moves earlier audits away, so that none is taken for that of a check that fails."""
        if not self._judging.save:
            return
        paths = [path := self._judging.save_path(self.stem)]
        if self._judging.saves_in_folder:
            # Other nodes share it. Only tasks that meet know that none of them has saved yet.
            host = ".+" if self._task else re.escape(socket.gethostname())
            names = rf"{host}-(rank|task)\d+" + (f"|{MERGED}" if self._task else "")
            audits = path.parent.glob(f"*{path.suffix}")
            paths = sorted(each for each in audits if re.fullmatch(names, each.stem))
        in_use = destinations.files_in_use(inputs)
        for path in filter(destinations.is_audit, paths):
            if destinations.identity(path) not in in_use:
                self._audits.append(path)
                self._earlier.set_aside(path)
                if destinations.identity(log := path.with_suffix(LOG_SUFFIX)) not in in_use:
                    self._earlier.set_aside(log)

    def set_earlier_runs_aside(self) -> None:
        """Moves away the runs that this check is to replace, once its options are accepted."""
        if self._judging.share:
            self._earlier.set_aside(self._judging.share)
        if self._keep_trace:
            for kept in filter(holds_runs, (p.with_suffix(KEPT_SUFFIX) for p in self._audits)):
                self._earlier.set_aside(kept)

    def tell_of_earlier(self) -> None:
        self._earlier.tell()
        self._overtaken.tell()

    def keep(
        self, audit: "Audit", folder: Path, runs: list[Path], steps: int, has_company: bool
    ) -> Path | None:
        """Saves the audit, log and run. They replace earlier ones if all `steps` were measured."""
        from fp4audit.loading import scrub

        path = self._save(audit, has_company)
        if not (path and audit.run.profiler):
            return path
        self._say(f"saved the audit as {path}")
        held = self._rejoin_rehearsals(audit, path)
        secrets = secrets_of_job(logs := [run / JOB_LOG for run in runs], self._command)
        saves = [partial(_save_log, logs, path, secrets)]
        if self._keep_trace or (audit.run.gpu and audit.ranks and not audit.kernels):
            saves.append(partial(self._save_run, folder, path, secrets))
        if share := self._judging.share:
            if has_company and self._task and self._task.number:
                share = share.with_name(f"task{self._task.number}-{share.name}")
            saves.append(partial(scrub.pack, runs, share, self._command))
        has_all = True
        for save in saves:
            try:
                save()
            except (OSError, InputError) as error:
                say(f"could not keep the job's output or trace: {error}")
                has_all = False
        if has_all and audit.has_measured(steps):
            self._replacement = audit.run, held
        return path

    def delete_replaced(self) -> None:
        """Deletes the earlier files that this run makes good, and never those of another job."""
        if self._replacement is None:
            return
        run, held = self._replacement
        # A cluster's jobs share folders, and their audits have the same names.
        if self._judging.saves_in_folder and "SLURM_JOB_ID" in os.environ:
            for path in filter(self._earlier.places.__contains__, self._audits):
                if not _is_attempt_at(run, self._earlier.places[path]):
                    held.update(_files_of(path))
        for replaced in self._earlier.places.keys() - held:
            self._earlier.delete(replaced)

    def _save(self, audit: "Audit", has_company: bool) -> Path | None:
        """Saves the audit, anywhere if need be: a lost run would have to be paid for again."""
        from fp4audit.audit import store

        node = self._name_for(audit)
        dated = f"{time.strftime('%Y%m%d-%H%M%S')}-{node}-{os.getpid()}{store.SUFFIX}"
        # A file that all tasks name is for the audit of the whole job.
        is_named = self._judging.saves_in_folder or (self._judging.save and not has_company)
        wanted = self._judging.save_path(node) if is_named else RUNS_FOLDER / dated
        for place in (wanted, None):
            try:
                path = place or Path(tempfile.mkdtemp(prefix="fp4audit-")) / dated
                destinations.require_replaceable(path, destinations.AUDIT)
                if self._judging.saves_in_folder and path.is_file():
                    for file in _files_of(path):
                        self._overtaken.set_aside(file)
                store.save(audit, path)
                return path
            except (InputError, OSError) as error:
                say(str(error))
        return None

    def _name_for(self, audit: "Audit") -> str:
        """A name that no other task's audit has, even if the job died before it had a rank."""
        if self._task and (audit.has_all_ranks or not audit.ranks):
            return f"{socket.gethostname()}-task{self._task.number}"
        meant = [each.number for each in audit.rehearsal if each.meant]
        given = filter(str.isdecimal, (os.environ.get(name, "") for name, _ in RANK_VARIABLES))
        ranks = [each.rank for each in audit.ranks] or meant or [int(next(given, 0))]
        return f"{self.stem}{min(ranks)}"

    def _rejoin_rehearsals(self, audit: "Audit", saved: Path) -> set[Path]:
        """Bring back this job's rehearsals of other ranks. Returns the files to stay set aside."""
        from fp4audit.audit import store
        from fp4audit.loading.same_job import Origin, other_jobs

        held: set[Path] = set()
        if not (audit.rehearsal and self._judging.saves_in_folder):
            return held
        ranks = {rank.rank for rank in audit.ranks}
        for path in filter(self._earlier.places.__contains__, self._audits):
            files = _files_of(path)
            try:
                earlier = store.load(self._earlier.places[path])
            except InputError:
                held.update(files)
                continue
            if (own := {rank.rank for rank in earlier.ranks}) <= ranks:
                continue
            held.update(files)
            is_alike = earlier.rehearsal and earlier.run.world_size == audit.run.world_size
            origins = [Origin.of("", each) for each in (earlier, audit)]
            if is_alike and own.isdisjoint(ranks) and path != saved and not other_jobs(origins):
                for file in files:
                    self._earlier.restore(file)
                say(f"{path} holds other ranks of this job, and stays")
        return held

    def _save_run(self, folder: Path, audit_path: Path, secrets: set[str]) -> None:
        target = audit_path.with_suffix(KEPT_SUFFIX)
        if not self._keep_trace:  # an unread trace stays out of the folder that is uploaded
            target = Path(tempfile.mkdtemp(prefix="fp4audit-"), target.name)
        elif holds_runs(target):
            self._earlier.set_aside(target)
        kept = keep(folder, target, secrets)
        say(f"kept the run in {kept}; nsys's trace holds the environment, which --share leaves out")


def _files_of(audit_path: Path) -> tuple[Path, ...]:
    return audit_path, audit_path.with_suffix(LOG_SUFFIX), audit_path.with_suffix(KEPT_SUFFIX)


def _is_attempt_at(run: "Run", audit_path: Path) -> bool:
    from fp4audit.audit import store
    from fp4audit.loading.same_job import is_repeat

    try:
        return is_repeat(store.load(audit_path).run, run)
    except InputError:
        return False


def _save_log(logs: list[Path], audit_path: Path, secrets: set[str]) -> None:
    if audit_path.is_file():  # not beside a device or a pipe
        with written_whole(audit_path.with_suffix(LOG_SUFFIX), private=True) as draft:
            copy_redacted(logs, draft, secrets)
