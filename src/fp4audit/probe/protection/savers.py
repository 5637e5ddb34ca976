"""The libraries' savers. A training loop's own checkpoint is skipped with its rotation and uploads.

A script may read back what it saves itself, so those savers write if the place is local.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from traceback import walk_stack
from typing import Any

from ..patching import Call
from .remote_files import is_remote
from .skipping import Saver

DCP = "torch.distributed.checkpoint"
_BRIDGE = "megatron.bridge.training"
_BRIDGE_CONVERTERS = {"save_megatron_model", "save_megatron_mimo_model"}
_CORE = "megatron.core.dist_checkpointing"
_RESILIENCY = "nvidia_resiliency_ext.checkpointing.async_ckpt.core"
_TITAN = "torchtitan.components"
_HUB = "huggingface_hub.hf_api"
_HUB_COMMITS = "create_commit upload_file upload_folder delete_file delete_files delete_folder"
_HUB_OTHERS = """upload_large_folder preupload_lfs_files create_branch delete_branch create_tag
    delete_tag delete_repo move_repo update_repo_settings super_squash_history
    permanently_delete_lfs_files batch_bucket_files delete_bucket move_bucket copy_files"""
_UPLOAD = "an upload to the Hugging Face hub"


def _megatron() -> list[Saver]:
    return [
        Saver(
            "Megatron's checkpoint",
            (
                "megatron.training.checkpointing:save_checkpoint",
                "megatron.checkpointing:save_checkpoint",  # in forks such as Megatron-DeepSpeed
            ),
            needs_peers=True,
        ),
        Saver(
            "Megatron-Bridge's checkpoint",
            # The second also leads to a job's own checkpoint manager.
            (
                f"{_BRIDGE}.checkpointing:save_checkpoint",
                f"{_BRIDGE}.train:save_checkpoint_and_time",
            ),
            may_write=_converts_locally,
            needs_peers=True,
        ),
        Saver(
            "Megatron-Core's checkpoint",
            (f"{_CORE}.serialization:save",),
            result=_empty_request,
            may_write=lambda call: not is_remote(call["checkpoint_dir"]),
            needs_peers=True,
            folder=lambda call: call["checkpoint_dir"],
        ),
    ]


def _converts_locally(call: Call) -> bool:
    """A job may import its first weights from another format, and then train from that."""
    callers = {frame.f_code.co_name for frame, _ in walk_stack(sys._getframe())}
    return bool(callers & _BRIDGE_CONVERTERS) and not is_remote(call["state"].cfg.checkpoint.save)


def _empty_request(call: Call) -> Any:
    if not call["async_sharded_save"]:
        return None
    own = getattr(sys.modules.get(f"{_CORE}.strategies.async_utils"), "AsyncRequest", None)
    # `tuple` does nothing, and can be pickled for a worker process.
    return (own or import_module(_RESILIENCY).AsyncRequest)(tuple, (), [])


def _torchtitan() -> list[Saver]:
    return [
        Saver(
            "torchtitan's checkpoint",
            (
                f"{_TITAN}.checkpoint:CheckpointManager._should_save",
                f"{_TITAN}.checkpointer.dcp:CheckpointManager._should_save",
                f"{_TITAN}.checkpointer.base:BaseCheckpointManager._should_save",
            ),
            result=lambda _call: False,
            is_due=Call.make,
            needs_peers=True,
        )
    ]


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


def _trainers(steps_left: Callable[[], int]) -> list[Saver]:
    """A script goes on after a fit that is shorter than the audit, often to load its best model."""

    def trainer_ends_first(call: Call) -> bool:
        state = call["state"] or call.args[0].state
        return bool(0 <= state.max_steps - state.global_step <= steps_left())

    def fit_ends_first(call: Call) -> bool:
        trainer = call["trainer"]
        return bool(0 <= trainer.estimated_stepping_batches - trainer.global_step <= steps_left())

    return [
        Saver(
            "Trainer's checkpoint",
            (
                "transformers.trainer:Trainer._save_checkpoint",
                "transformers.trainer_callback:CallbackHandler.on_save",  # callbacks upload it
            ),
            result=_saved_control,
            may_write=trainer_ends_first,
        ),
        Saver(
            "Lightning's checkpoint",
            tuple(
                f"{package}.callbacks.{method}"
                for package in ("lightning.pytorch", "pytorch_lightning")
                for method in (
                    "model_checkpoint:ModelCheckpoint._save_checkpoint",
                    "model_checkpoint:ModelCheckpoint._remove_checkpoint",
                    "on_exception_checkpoint:OnExceptionCheckpoint.on_exception",
                )
            ),
            may_write=fit_ends_first,
        ),
    ]


def _saved_control(call: Call) -> Any:
    if control := call["control"]:
        control.should_save = False
    return control


def _engines() -> list[Saver]:
    return [
        Saver(
            "accelerate's state",
            ("accelerate.accelerator:Accelerator.save_state",),
            result=_next_state,
            may_write=lambda call: not is_remote(_state_folder(call)),
            needs_peers=True,
            folder=_state_folder,
            loaders=("accelerate.accelerator:Accelerator.load_state",),
        ),
        Saver(
            "DeepSpeed's checkpoint",
            ("deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint",),
            result=lambda _call: True,
            may_write=lambda call: not is_remote(call["save_dir"]),
            needs_peers=True,
            folder=_tagged_folder,
        ),
    ]


def _tagged_folder(call: Call) -> str:
    tag = call["tag"] or f"global_step{call.args[0].global_steps}"
    return f"{call['save_dir']}/{tag}"


def _state_folder(call: Call) -> Any:
    project = call.args[0].project_configuration
    if call["input_dir"] or not project.automatic_checkpoint_naming:
        return call["input_dir"] or call["output_dir"]
    is_loading = call.function.__name__ == "load_state"
    return f"{project.project_dir}/checkpoints/checkpoint_{project.iteration - is_loading}"


def _next_state(call: Call) -> Path:
    folder = Path(_state_folder(call))
    call.args[0].project_configuration.iteration += 1
    return folder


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


def savers(steps_left: Callable[[], int]) -> list[Saver]:
    """`steps_left` tells how many more steps the job gets before it is ended."""
    frameworks = (*_megatron(), *_torchtitan(), *_trainers(steps_left), *_engines())
    return [*frameworks, *_distributed_checkpoint(), *_hub()]
