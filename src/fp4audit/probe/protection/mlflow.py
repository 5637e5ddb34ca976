"""Gives MLflow a local store in the place of the job's own. Downloads still reach the real one."""

import os
import sys
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..events import SkippedSave
from ..patching import Call, substitute
from ..plan import MLFLOW_SERVER, offline_variables
from ..record import Record

_TRACKING, _REGISTRY = "mlflow.tracking._tracking_service", "mlflow.tracking._model_registry"
_CLIENT = f"{_TRACKING}.client:TrackingServiceClient"
_STORE = "mlflow.store.tracking.file_store:FileStore"
_DOWNLOADS = (
    "mlflow.artifacts:download_artifacts",
    "mlflow.tracking.artifact_utils:_download_artifact_from_uri",
)

_is_downloading = ContextVar("is_downloading", default=False)


def keep_offline(record: Record) -> None:
    shared = offline_variables(record.folder, {})["MLFLOW_TRACKING_URI"]
    # One for each process: ranks that start together would trip over each other's files.
    own = f"{shared}-{os.getpid()}"

    def remember(uri: Any) -> None:
        if uri and not str(uri).startswith(shared):
            os.environ[MLFLOW_SERVER] = str(uri)

    def resolving(resolve: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_downloading.get():
            remember(Call(resolve, args, kwargs)["tracking_uri"])
            return own
        found = resolve(*args, **kwargs)
        return os.environ.get(MLFLOW_SERVER, own) if found.startswith(shared) else found

    def choosing(choose: Any, /, uri: Any) -> None:
        remember(uri)
        choose(own)

    def finding_run(find: Any, store: Any, /, run_uuid: str) -> Any:
        record.write(SkippedSave("MLflow's history"))
        if not _is_downloading.get() and store._find_run_root(run_uuid)[1] is None:
            _adopt_run(store, run_uuid)
        return find(store, run_uuid)

    substitute(f"{_TRACKING}.utils:get_tracking_uri", resolving)
    substitute(f"{_TRACKING}.utils:_resolve_tracking_uri", resolving)
    substitute(f"{_REGISTRY}.utils:_resolve_registry_uri", resolving)
    substitute(f"{_TRACKING}.utils:set_tracking_uri", choosing)
    # What the job knows to exist on its server is made up as it asks for it.
    substitute(f"{_STORE}._get_run_info", finding_run)
    substitute(f"{_STORE}._get_experiment", _finding_experiment)
    substitute(f"{_CLIENT}.get_experiment_by_name", _finding_named_experiment)
    substitute(f"{_CLIENT}.create_experiment", _creating_experiment)
    substitute(f"{_REGISTRY}.client:ModelRegistryClient.create_model_version", _creating_version)
    for target in _DOWNLOADS:
        substitute(target, _downloading)


def _adopt_run(store: Any, run_id: str) -> None:
    """The store chooses a new run's id, which only its folder's name and one file hold."""
    experiment = sys.modules["mlflow.tracking.fluent"]._active_experiment_id
    made = store.create_run(experiment, "unknown", 0, [], None).info.run_id
    folder = Path(store._find_run_root(made)[1])
    facts = folder / store.META_DATA_FILE_NAME
    facts.write_text(facts.read_text().replace(f": {made}", f": '{made}'").replace(made, run_id))
    folder.rename(folder.with_name(run_id))


def _finding_experiment(find: Any, store: Any, /, experiment_id: str, *args: Any, **kw: Any) -> Any:
    if not (_is_downloading.get() or store._has_experiment(experiment_id)):
        store._create_experiment_with_id(f"experiment {experiment_id}", experiment_id, None, None)
    return find(store, experiment_id, *args, **kw)


def _finding_named_experiment(find: Any, client: Any, /, name: str) -> Any:
    return find(client, name) or client.get_experiment(client.create_experiment(name))


def _creating_experiment(create: Any, client: Any, /, name: str, *_: Any, **__: Any) -> Any:
    """Without the job's place for artifacts, which may be a bucket."""
    found = client.store.get_experiment_by_name(name)
    return found.experiment_id if found else create(client, name)


def _creating_version(create: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = Call(create, args, kwargs)
    with suppress(sys.modules["mlflow.exceptions"].MlflowException):
        args[0].create_registered_model(call["name"])
    return call.make()


def _downloading(download: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What this process has not logged itself comes from the job's server."""
    if _is_downloading.get():
        return download(*args, **kwargs)
    with suppress(OSError, sys.modules["mlflow.exceptions"].MlflowException):
        return download(*args, **kwargs)
    earlier = _is_downloading.set(True)
    try:
        return download(*args, **kwargs)
    finally:
        _is_downloading.reset(earlier)
        # Or a resumed run would upload to the place that it has downloaded from.
        getattr(sys.modules[f"{_TRACKING}.utils"], "_artifact_repos_cache", {}).clear()
