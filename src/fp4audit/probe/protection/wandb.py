"""Keeps W&B offline whatever the script asks for, and stands in for what then would raise."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

from ..events import SkippedSave
from ..patching import Call, substitute
from ..plan import Plan
from ..record import Record
from .skipping import Saver, skip

_NAME = "W&B's history"
_RUN, _ARTIFACT = "wandb.sdk.wandb_run:Run", "wandb.sdk.artifacts.artifact:Artifact"
_SAVED_RUN = "wandb.apis.public.runs:Run"
# These go to the server even beside an offline run.
_CHANGES = (
    Saver(
        _NAME,
        tuple(f"{_ARTIFACT}.{name}" for name in ("wait", "save", "link", "unlink", "delete")),
        result=lambda call: call.args[0],
    ),
    Saver(_NAME, (f"{_RUN}.link_artifact",), result=lambda call: call["artifact"]),
    Saver(
        _NAME,
        (
            f"{_RUN}.link_model",
            *(
                f"{_SAVED_RUN}.{name}"
                for name in ("update", "update_state", "delete", "upload_file")
            ),
            "wandb.apis.public.files:File.delete",
            "wandb.apis.public.summary:HTTPSummary._write",
            "wandb.cli.cli:sync.callback",
            "wandb.cli.beta_sync:sync",
        ),
    ),
)


def keep_offline(plan: Plan, record: Record) -> None:
    def starting(init: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _asked_mode(Call(init, args, kwargs)) == "disabled":
            return init(*args, **kwargs | {"mode": "disabled"})
        record.write(SkippedSave(_NAME))
        return init(*args, **kwargs | {"mode": "offline"})

    substitute("wandb.sdk.wandb_init:init", starting)
    substitute("wandb.sdk.wandb_login:login", _log_in)
    substitute(f"{_RUN}.use_artifact", _use_artifact)
    substitute(f"{_RUN}.use_model", _use_model)
    skip(_CHANGES, plan, record)


def _asked_mode(call: Call) -> Any:
    """In W&B's own order. A settings object says "online" also where nothing was chosen."""
    given = call["settings"]
    mode = given.get("mode") if isinstance(given, dict) else getattr(given, "mode", None)
    session = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    usual = getattr(getattr(session, "_settings", None), "mode", os.environ.get("WANDB_MODE"))
    return call["mode"] or (mode if mode not in (None, "online") else usual)


def _log_in(login: Any, /, *args: Any, **kwargs: Any) -> bool:
    """The key is kept for downloads, which stay real."""
    call = Call(login, args, kwargs)
    given = {"WANDB_API_KEY": call["key"], "WANDB_BASE_URL": call["host"]}
    os.environ.update({name: value for name, value in given.items() if value})
    return True


def _use_artifact(use: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = Call(use, args, kwargs)
    if isinstance(wanted := call["artifact_or_name"], str):
        return _Download(args[0], wanted, call["type"])
    return wanted


def _use_model(_use: Any, run: Any, /, name: str) -> str:
    """Its folder, or the only file in that."""
    folder = Path(_Download(run, name, None).download())
    files = list(folder.iterdir())
    return str(files[0] if len(files) == 1 else folder)


class _Download:
    """An artifact that is fetched only if the job looks into it: Megatron merely names one."""

    def __init__(self, run: Any, name: str, kind: str | None) -> None:
        self._run, self._name, self._kind = run, name, kind

    @functools.cached_property
    def _artifact(self) -> Any:
        place = {"entity": self._run.entity, "project": self._run.project}
        api = sys.modules["wandb"].Api({name: value for name, value in place.items() if value})
        return api.artifact(self._name, self._kind)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._artifact, name)

    def __getitem__(self, name: str) -> Any:
        return self._artifact[name]
