"""Attaches the probe and its hooks as the job imports their libraries."""

import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from . import ending
from .events import LOADED_MARKER, PLAN_VARIABLE, Plan, offline_variables
from .frameworks import FRAMEWORKS
from .imports import ImportWatcher
from .protection import mlflow, remote_files, s3, savers, skipping, wandb
from .record import Record

# The attached probe, for `fp4audit.step()`.
probe: Any = None


def install() -> None:
    plan = Plan.decode(os.environ[PLAN_VARIABLE])
    folder = Path(plan.folder)
    is_compile_worker = any("compile_worker" in argument for argument in sys.orig_argv[:3])
    if is_compile_worker or not folder.is_dir():
        return
    (folder / LOADED_MARKER).touch()
    record, watcher = Record(plan), ImportWatcher()
    ending.watch(record)
    if plan.protected:
        _protect(plan, record)
    if plan.rank is not None:
        launch = import_module(".rehearsal.launch", __package__)
        launch.assume_rank(plan)
        launch.share_bytecode(plan)
        import_module(".rehearsal.saves", __package__).do_without_peers(plan, record)
        import_module(".rehearsal.refusals", __package__).refuse_real_peers(record)

    def wait_for_torch(file: str, function: str, module: Any) -> None:
        watcher.when_imported("torch", lambda _torch: attach(file, function, module))

    def attach(file: str, function: str, module: Any) -> None:
        global probe
        try:
            probe = probe or import_module(".core", __package__).Probe(plan, record)
            getattr(import_module(f".frameworks.{file}", __package__), function)(probe, module)
        except Exception as error:
            record.problem(f"the probe could not attach to {module.__name__}: {error!r}")

    # All at once: it may be one of these libraries that imports torch.
    for name, file, function in FRAMEWORKS:
        watcher.when_imported(name, partial(wait_for_torch, file, function))
    sys.meta_path.insert(0, watcher)


def _protect(plan: Plan, record: Record) -> None:
    def steps_left() -> int:
        return probe.schedule.steps_left if probe else plan.total_steps

    skipping.skip(savers.savers(steps_left), plan, record)
    remote_files.keep_local(record)
    s3.keep_unchanged(record)
    # Again, since a wrapper may have exported its own.
    os.environ.update(offline_variables(record.folder, os.environ))
    wandb.keep_offline(plan, record)
    mlflow.keep_offline(record)
