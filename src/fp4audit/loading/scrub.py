"""Packs run folders for a bug report: all that attribution reads, and nothing else."""

import json
import shutil
import sqlite3
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fp4audit.capture.log_redaction import secrets_of_job
from fp4audit.capture.redaction import without_paths, without_secrets
from fp4audit.capture.run_folder import (
    DOCTOR_FACTS,
    JOB_LOG,
    NSYS_EXPORT,
    holds_runs,
    is_run_folder,
)
from fp4audit.errors import InputError, UnrelatedFileError
from fp4audit.files import scratch_folder, written_whole
from fp4audit.probe import events
from fp4audit.probe.folders import CUBLASLT_SUFFIX, LOADED_MARKER, RECORD_SUFFIX
from fp4audit.readers import kineto, te_log
from fp4audit.readers.nsys_sqlite import (
    CALLS,
    COLUMNS,
    DIAGNOSTICS,
    KERNELS,
    LOST_EVENTS,
    METADATA,
    NAMES_A_WAIT,
    NVTX,
    STRINGS,
)
from fp4audit.readers.run_folder import RunFolder, unpacked_runs
from fp4audit.readers.trace import ABSENT, WAITING_CALLS


def pack(paths: Sequence[Path], target: Path, command: Sequence[str] = ()) -> None:
    """Packs run folders, or archives of them. The secrets of `command` are hidden too."""
    try:
        with scratch_folder() as runs:
            for number, source in enumerate(_runs(paths)):
                (runs / str(number)).mkdir()
                secrets = secrets_of_job(list(source.glob(JOB_LOG)), command)
                _scrub(RunFolder(source), runs / str(number), secrets)
            with written_whole(target) as draft, tarfile.open(draft, "w:xz") as archive:
                archive.add(runs, "runs", filter=_anonymous)
    except (OSError, sqlite3.Error, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{target}: cannot pack the run: {error}") from error


def _runs(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if is_run_folder(path):
            yield path
        elif holds_runs(path):
            yield from sorted(path.iterdir())
        else:
            try:
                if path.is_dir():
                    raise UnrelatedFileError
                with unpacked_runs(path) as runs:
                    yield from runs
            except UnrelatedFileError:
                message = f"{path}: --share needs a run that `check --keep-trace` kept"
                raise InputError(message) from None


def _scrub(run: RunFolder, target: Path, secrets: set[str]) -> None:
    used = dict.fromkeys(filter(None, (record.process.gpu_uuid for record in run.records)))
    gpus = {uuid: f"GPU {number}" for number, uuid in enumerate(used)}
    readings = [each for each in run.manifest.readings if each.gpu_uuid in gpus]
    readings = [replace(each, gpu_uuid=gpus[each.gpu_uuid]) for each in readings]
    ending = run.manifest.ending
    ending.hidden_failure = ending.hidden_failure and without_secrets(
        ending.hidden_failure, secrets
    )
    replace(run.manifest, readings=readings).save(target)
    if run.has_probe:
        (target / LOADED_MARKER).touch()
    for record in run.records:
        for process in record.of(events.Process):
            process.gpu_uuid = gpus.get(process.gpu_uuid or "")
        for told in (record.of(events.Problem), record.of(events.Note), record.of(events.Refusal)):
            for event in told:
                event.message = without_paths(event.message, secrets=secrets)
        # The manifest has what these two tell, without folders and secrets.
        private = (events.Wrote, events.Uncaught)
        lines = (event.encode() for event in record.in_order if not isinstance(event, private))
        (target / f"{record.pid}{RECORD_SUFFIX}").write_text("".join(lines))
    quotes = te_log.pick_lines(run.job_output())
    lines = (f"{without_secrets(each.text, secrets)}\n" * each.times for each in quotes)
    (target / JOB_LOG).write_text("".join(lines))
    for log in run.files(CUBLASLT_SUFFIX):
        shutil.copyfile(log, target / log.name)
    if (facts := run.path / DOCTOR_FACTS).is_file():
        scrubbed = json.loads(facts.read_bytes(), object_hook=_without_paths)
        (target / DOCTOR_FACTS).write_text(json.dumps(scrubbed))
    for trace in run.trace_files():
        (_scrub_export if trace.name == NSYS_EXPORT else _scrub_kineto)(trace, target / trace.name)


def _without_paths(facts: dict[str, object]) -> dict[str, object]:
    return {k: without_paths(v) if isinstance(v, str) else v for k, v in facts.items()}


def _scrub_export(source: Path, target: Path) -> None:
    """Copies what is read of an export to a new file: deleted rows would stay in free pages."""
    with closing(sqlite3.connect(target.as_uri(), uri=True)) as db:
        db.create_function("scrub", 1, lambda text: text and without_paths(str(text)))
        db.create_function("is_loss", 1, lambda text: bool(LOST_EVENTS.search(text or "")))
        db.execute("ATTACH ? AS raw", (f"{source.resolve().as_uri()}?mode=ro",))
        tables = {name for (name,) in db.execute("SELECT name FROM raw.sqlite_master")}

        def used(column: str, table: str) -> str:
            return f"(SELECT {column} FROM raw.{table})" if table in tables else "()"

        conditions = {
            **dict.fromkeys(METADATA, "name LIKE 'EXPORT_%_VERSION'"),
            CALLS: f"correlationId IN {used('correlationId', KERNELS)}",
            STRINGS: f"id IN {used('demangledName', KERNELS)} OR id IN {used('textId', NVTX)}",
            DIAGNOSTICS: "is_loss(text)",
        }
        waits = f"SELECT id FROM raw.{STRINGS} WHERE {NAMES_A_WAIT}"
        if STRINGS in tables and db.execute(waits).fetchone():
            conditions[CALLS] += f" OR nameId IN ({waits})"
            conditions[STRINGS] += f" OR {NAMES_A_WAIT}"
        for table in filter(tables.__contains__, COLUMNS):
            columns = db.execute("SELECT name, type FROM pragma_table_info(?, 'raw')", (table,))
            selected = ", ".join(
                f'scrub("{name}") AS "{name}"' if kind == "TEXT" else f'"{name}"'
                for name, kind in columns
                if name in COLUMNS[table].split()
            )
            rows = f"SELECT {selected} FROM raw.{table} WHERE {conditions.get(table, 'true')}"
            db.execute(f"CREATE TABLE main.{table} AS {rows}")
        db.execute(f"CREATE INDEX main.ids ON {STRINGS} (id)")


def _scrub_kineto(source: Path, target: Path) -> None:
    """The trace as it was read, written again."""
    trace = kineto.read(source)
    kernels, ranges = trace.kernels, trace.ranges
    spans = []

    def add(category: str, name: str, *place: int, correlation: int = ABSENT) -> None:
        pid, thread, start, end = map(int, place)
        span = {"ph": "X", "cat": category, "name": without_paths(name), "pid": pid, "tid": thread}
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        spans.append(span | times | {"args": {"correlation": correlation}})

    for at, name in enumerate(kernels.name):
        pid, thread, launched = kernels.process[at], kernels.origin_thread[at], kernels.launched[at]
        span = (kernels.start[at], kernels.end[at])
        add("kernel", trace.kernel_names[name], 0, 0, *span, correlation=at)
        if launched != ABSENT:
            add("cuda_runtime", "launch", pid, thread, launched, launched, correlation=at)
    for name, *place in zip(*vars(ranges).values(), strict=True):
        add("user_annotation", trace.range_names[name], *place)
    for pid, start, end in trace.waits.T:
        add("cuda_runtime", WAITING_CALLS[0], pid, 0, start, end)
    target.write_text(json.dumps({"schemaVersion": 1, "traceEvents": spans}))


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    member.mode = 0o755 if member.isdir() else 0o644
    return member
