"""Trackers stay offline whatever the job asks for, and the job still works."""

import sys
from pathlib import Path

import pytest
from protected_jobs import needs, run, serving

from fp4audit.probe.plan import offline_variables

RUN_ID = "0123456789abcdef0123456789abcdef"


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.mark.parametrize(
    ("given", "mode"), [("online", "offline"), ("shared", "offline"), ("disabled", "disabled")]
)
def test_the_variables_override_all_but_a_disabled_tracker(given, mode):
    environment = {"WANDB_MODE": given, "MLFLOW_TRACKING_URI": "databricks"}

    once = environment | offline_variables(Path("/run 1"), environment)

    assert once["WANDB_MODE"] == mode
    assert once["MLFLOW_TRACKING_URI"].startswith("file:///run%201/")
    assert once | offline_variables(Path("/run 1"), once) == once


@pytest.mark.parametrize(
    ("options", "seen"), [((), "offline file"), (("--keep-writes",), "online http")]
)
def test_what_a_wrapper_exports_is_overridden(tmp_path, server, options, seen):
    script = """
        from os import environ
        print("GOT", environ["WANDB_MODE"], environ["MLFLOW_TRACKING_URI"].split(":")[0])
    """
    wrapper = "export WANDB_MODE=online MLFLOW_TRACKING_URI=$SERVER"

    assert run(tmp_path, script, *options, env=server.env, wrapper=wrapper).said("GOT") == [seen]


@needs("wandb")
def test_wandb_stays_offline(tmp_path, server):
    script = """
        import os
        os.environ["WANDB_MODE"] = "online"
        import wandb
        assert wandb.login(key="0" * 40, verify=True)
        for options in (
            {},
            {"mode": "online", "id": "real", "resume": "must"},
            {"settings": wandb.Settings(mode="shared"), "resume_from": "real?_step=2000"},
            {"settings": {"mode": "online"}, "fork_from": "real?_step=2000"},
            {"mode": "disabled"},
            {"settings": wandb.Settings(mode="disabled")},
        ):
            with wandb.init(project="p", **options) as run:
                run.log({"loss": 1.0})
                if not run.disabled:
                    wandb.use_artifact("me/p/weights:latest")
                    artifact = run.log_artifact("train.py", "code", "code").wait()
                    run.link_artifact(artifact, "me/p/registry")
                print("GOT", run.settings.mode, flush=True)
        os.system(f"{os.sys.executable} -m wandb sync wandb/offline-run-*")
    """
    wrapper = f"{sys.executable} -m wandb login {'0' * 40}"

    result = run(tmp_path, script, env=server.env, wrapper=wrapper)

    assert result.said("GOT") == ["offline"] * 4 + ["disabled"] * 2, result.stderr
    assert server.requests == []
    assert result.skipped == {"W&B's history"}


@needs("wandb")
def test_wandb_that_is_disabled_stays_so(tmp_path, server):
    script = "import wandb; print('GOT', wandb.init().settings.mode)"

    result = run(tmp_path, script, env=server.env, wrapper="export WANDB_MODE=disabled")

    assert result.said("GOT") == ["disabled"]
    assert result.skipped == set()


@needs("mlflow")
def test_mlflow_stays_offline(tmp_path, server):
    script = """
        import os, mlflow
        server = os.environ["MLFLOW_TRACKING_URI"] = os.environ["SERVER"]
        with mlflow.start_run() as resumed:
            mlflow.log_metric("loss", 1.0)
            print("GOT", resumed.info.run_id)
        mlflow.set_tracking_uri(server)
        mlflow.set_registry_uri(server)
        mlflow.set_experiment(experiment_id="42")
        with mlflow.start_run(run_id="1" * 32):
            mlflow.log_params({"width": 8})
        client = mlflow.MlflowClient(tracking_uri=server, registry_uri=server)
        client.get_experiment_by_name("campaign").experiment_id
        new = client.create_experiment("new", artifact_location=f"{server}/artifacts")
        with mlflow.start_run(experiment_id=new) as run:
            mlflow.log_text("weights", "model/w.txt")
            print("GOT", mlflow.artifacts.load_text(f"runs:/{run.info.run_id}/model/w.txt"))
        client.log_metric("2" * 32, "loss", 2.0)
        print("GOT", client.get_run("2" * 32).data.metrics)
        version = client.create_model_version("production", run.info.artifact_uri).version
        client.set_registered_model_alias("production", "latest-good", version)
        print("GOT", version)
    """

    result = run(tmp_path, script, env=server.env | {"MLFLOW_RUN_ID": RUN_ID})

    assert result.said("GOT") == [RUN_ID, "weights", "{'loss': 2.0}", "1"], result.stderr
    assert server.requests == []
    assert result.skipped == {"MLflow's history"}


@needs("mlflow")
def test_mlflow_still_downloads_from_a_run_that_it_then_resumes(tmp_path, server):
    (real := tmp_path / "artifacts").mkdir()
    (real / "last.txt").write_text("weeks")
    info = {"run_id": RUN_ID, "experiment_id": "1", "artifact_uri": real.as_uri()}
    server.answers["/api/2.0/mlflow/runs/get"] = {"run": {"info": info}}
    script = f"""
        import mlflow, os
        print("GOT", mlflow.artifacts.load_text("runs:/{RUN_ID}/last.txt"))
        with mlflow.start_run("{RUN_ID}"):
            mlflow.log_text("minutes", "last.txt")
        print("GOT", open("{real}/last.txt").read())
    """

    result = run(tmp_path, script, env=server.env)

    assert result.said("GOT") == ["weeks", "weeks"], result.stderr
    assert [each for each in server.requests if not each.endswith(("/get", "/search"))] == []
