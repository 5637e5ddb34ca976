"""Attaches the probe and its hooks as the job imports their libraries."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from . import ending
from .adapter import Adapter
from .backends import BACKENDS
from .folders import LOADED_MARKER
from .frameworks import adapters
from .imports import when_imported
from .plan import PLAN_VARIABLE, TRAINER_VARIABLE, Plan, offline_variables
from .protection import losses, mlflow, remote_files, s3, savers, skipping, wandb
from .record import Record
from .watch.record import LookRecord

# The attached probe, for `fp4audit.step()`.
probe: Any = None


def install() -> None:
    plan = Plan.decode(os.environ[PLAN_VARIABLE])
    folder = Path(plan.folder)
    is_compile_worker = any("compile_worker" in argument for argument in sys.orig_argv[:3])
    is_of_trainer = os.environ.get(TRAINER_VARIABLE, str(os.getpid())) != str(os.getpid())
    if is_compile_worker or is_of_trainer or not (plan.every or folder.is_dir()):
        return
    record, frameworks = LookRecord(plan) if plan.every else Record(plan), adapters()
    if not plan.every:
        _take_charge(plan, record, frameworks)

    def attach(function: Callable[[Any, Any], None], module: Any) -> None:
        global probe
        try:
            probe = probe or import_module(".core", __package__).Probe(plan, record, frameworks)
            function(probe, module)
        except Exception as error:
            record.problem(f"the probe could not attach to {module.__name__}: {error!r}")

    def wait_for(name: str, function: Callable[[Any, Any], None]) -> None:
        when_imported(
            name, lambda module: when_imported("torch", lambda _: attach(function, module))
        )

    # All at once: it may be one of these libraries that imports torch.
    for name, file, function in BACKENDS:
        wait_for(name, partial(_call, f".backends.{file}", function))
    if plan.every:
        wait_for("torch", partial(_call, ".watch.looks", "start"))
    else:
        wait_for("torch", partial(_call, ".rehearsal.lone_rank", "attach"))
        wait_for("torch", lambda probe, _torch: probe.start())
    for hook in (hook for framework in frameworks for hook in framework.hooks):
        for name in hook.modules:
            wait_for(name, hook.attach)


def _take_charge(plan: Plan, record: Record, frameworks: list[Adapter]) -> None:
    """For a job that is run only to be audited: its end, its saves and its peers."""
    (record.folder / LOADED_MARKER).touch()
    ending.watch(record, frameworks)
    if plan.protected:
        _protect(plan, record, frameworks)
    else:
        losses.note_losses(record)
    if plan.rank is not None:
        launch = import_module(".rehearsal.launch", __package__)
        launch.assume_rank(plan)
        launch.share_bytecode(plan)
        import_module(".rehearsal.saves", __package__).do_without_peers(plan, record, frameworks)
        import_module(".rehearsal.refusals", __package__).refuse_real_peers(record, frameworks)


def _call(module: str, function: str, *arguments: Any) -> None:
    getattr(import_module(module, __package__), function)(*arguments)


def _protect(plan: Plan, record: Record, frameworks: list[Adapter]) -> None:
    def steps_left() -> int:
        return plan.most_steps - (probe.schedule.count if probe else 0)

    own = (saver for framework in frameworks for saver in framework.savers)
    skipping.skip([*own, *savers.SAVERS], plan, record, steps_left)
    remote_files.keep_local(record)
    s3.keep_unchanged(record)
    # Again, since a wrapper may have exported its own.
    os.environ.update(offline_variables(record.folder, os.environ))
    wandb.keep_offline(plan, record)
    mlflow.keep_offline(record)
