"""The savers that belong to no framework: torch's distributed checkpoints and the Hugging Face hub.

A script may read back what it saves itself, so a checkpoint is written if its place is local.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from ..patching import Call
from .remote_files import is_remote
from .skipping import Saver

DCP = "torch.distributed.checkpoint"
_HUB = "huggingface_hub.hf_api"
_HUB_COMMITS = "create_commit upload_file upload_folder delete_file delete_files delete_folder"
_HUB_OTHERS = """upload_large_folder preupload_lfs_files create_branch delete_branch create_tag
    delete_tag delete_repo move_repo update_repo_settings super_squash_history
    permanently_delete_lfs_files batch_bucket_files delete_bucket move_bucket copy_files"""
_UPLOAD = "an upload to the Hugging Face hub"


def _distributed_checkpoint() -> list[Saver]:
    results = {"save": _no_metadata, "save_state_dict": _no_metadata, "async_save": _finished_save}
    return [
        Saver(
            "a distributed checkpoint",
            (f"{DCP}.state_dict_saver:{name}",),
            result=result,
            may_write=_stores_locally,
            needs_peers=True,
            folder=_checkpoint_id,
            loaders=(f"{DCP}.state_dict_loader:{name.replace('save', 'load')}",),
        )
        for name, result in results.items()
    ]


def _storage(call: Call) -> Any:
    """An old caller gives it second, where the signature now has `checkpoint_id`."""
    given = (call[name] for name in ("storage_writer", "storage_reader", "checkpoint_id"))
    return next((each for each in given if each and not isinstance(each, str | os.PathLike)), None)


def _checkpoint_id(call: Call) -> Any:
    given = call["checkpoint_id"]
    return given if isinstance(given, str | os.PathLike) else getattr(_storage(call), "path", None)


def _stores_locally(call: Call) -> bool:
    """A writer that is not torch's own may send its files anywhere."""
    is_torchs = _storage(call) is None or type(_storage(call)).__module__.startswith(f"{DCP}.")
    return is_torchs and not is_remote(_checkpoint_id(call))


def _no_metadata(_call: Call) -> Any:
    return sys.modules[f"{DCP}.metadata"].Metadata({})


def _finished_save(call: Call) -> Any:
    """Callers assert on its type, which follows from whether the stager runs in the background."""
    future = _finished(_no_metadata(call))
    if getattr(getattr(call["async_stager"], "_config", None), "use_async_staging", False):
        return sys.modules[f"{DCP}.state_dict_saver"].AsyncSaveResponse(_finished(None), future)
    future.staging_completion = future.upload_completion = future  # a job's own stager may
    return future


def _finished(result: object) -> Any:
    future = import_module("concurrent.futures").Future()
    future.set_result(result)
    return future


def _hub() -> list[Saver]:
    commits = [f"{_HUB}:HfApi.{name}" for name in _HUB_COMMITS.split()]
    commits += ["transformers.utils.hub:PushToHubMixin.push_to_hub"]
    commits += ["transformers.trainer:Trainer.push_to_hub"]
    return [
        Saver(_UPLOAD, tuple(commits), result=_commit),
        Saver(_UPLOAD, tuple(f"{_HUB}:HfApi.{name}" for name in _HUB_OTHERS.split())),
        Saver(_UPLOAD, (f"{_HUB}:HfApi.create_repo",), result=_repository),
        # It would fetch the card of a repository that was not made.
        Saver(_UPLOAD, ("transformers.utils.hub:create_and_tag_model_card",), result=_blank_card),
    ]


def _commit(call: Call) -> Any:
    url = f"{sys.modules['huggingface_hub.constants'].ENDPOINT}/fp4audit/skipped/commit/0"
    commit = sys.modules["huggingface_hub"].CommitInfo(
        commit_url=url, commit_message="", commit_description="", oid="0"
    )
    return _finished(commit) if call["run_as_future"] or call["blocking"] is False else commit


def _repository(call: Call) -> Any:
    """Its full name is right, since the job may go on to download from it."""
    api, name = call.args[0], call["repo_id"]
    if "/" not in name:
        owner = "unknown"
        with suppress(Exception):
            owner = api.whoami(call["token"])["name"]
        name = f"{owner}/{name}"
    kind = {"dataset": "datasets/", "space": "spaces/"}.get(call["repo_type"], "")
    return sys.modules[_HUB].RepoUrl(f"{api.endpoint}/{kind}{name}", endpoint=api.endpoint)


def _blank_card(_call: Call) -> Any:
    return sys.modules["huggingface_hub"].ModelCard("---\n{}\n---\n")


DISTRIBUTED_CHECKPOINTS = _distributed_checkpoint()
SAVERS = (*DISTRIBUTED_CHECKPOINTS, *_hub())
