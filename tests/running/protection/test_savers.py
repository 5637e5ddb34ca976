"""The frameworks' saves are skipped, and the job goes on as it would have."""

import sys

import pytest
from protected_jobs import needs, run, serving
from scripts import notes, torchrun
from support import needs_torch

REHEARSAL = ("--rehearse", "0/2")
# These frameworks need a GPU, so their modules are constructed.
FRAMEWORKS = """
    from types import SimpleNamespace as Has
    from deepspeed.runtime.engine import DeepSpeedEngine
    from megatron.bridge.training import checkpointing as bridge
    from megatron.core.dist_checkpointing.serialization import save
    from megatron.training.checkpointing import load_checkpoint, save_checkpoint
    from torchtitan.components.checkpoint import CheckpointManager
    from torchtitan.components.checkpointer.base import BaseCheckpointManager

    class Eager(BaseCheckpointManager):
        def _should_save(self, curr_step, last_step=False):
            return True

    print("RESUMES", load_checkpoint(None, None, None)[0])
    save_checkpoint(5, [], None, None, 0)
    for manager in (CheckpointManager(), BaseCheckpointManager(), Eager()):
        manager.save(0, last_step=True)
    for place in ("out", "msc://store/out"):
        state = Has(cfg=Has(checkpoint=Has(save=place)))
        bridge.save_checkpoint(state, [])
        bridge.save_megatron_model(state)
        request = save({}, place, async_sharded_save=True)
        request.async_fn(*request.async_fn_args)
        assert DeepSpeedEngine().save_checkpoint(place)
    print("DONE yes")
"""
ALL = {
    f"{name}'s checkpoint"
    for name in ("Megatron", "Megatron-Bridge", "Megatron-Core", "torchtitan", "DeepSpeed")
}


def test_only_what_a_script_saves_by_hand_in_a_local_folder_is_written(tmp_path):
    result = run(tmp_path, FRAMEWORKS, stand_ins=True)

    assert result.said("WROTE") == ["bridge out", "core out", "deepspeed out"]
    assert result.said("RESUMES") == ["2000"]
    assert result.said("DONE")
    assert result.skipped == ALL


def test_keep_writes_lets_every_save_be(tmp_path):
    result = run(tmp_path, FRAMEWORKS, "--keep-writes", stand_ins=True)

    assert len(result.said("WROTE")) == 12
    assert result.skipped == set()


@pytest.mark.parametrize("options", [(), ("--keep-writes",)])
def test_a_rehearsal_skips_every_save_that_needs_peers(tmp_path, options):
    result = run(tmp_path, FRAMEWORKS, *REHEARSAL, *options, stand_ins=True)

    assert result.said("WROTE") == []
    assert result.said("RESUMES") == ["0"]
    assert result.said("DONE")
    assert result.skipped == ALL
    assert not (tmp_path / "job/out").exists()


def test_nothing_is_reported_or_imported_for_a_job_that_saves_nothing(tmp_path):
    script = """
        import sys
        from torchtitan.components.checkpoint import CheckpointManager
        CheckpointManager().save(4)
        print("HAS", {"torch", "fsspec", "wandb", "mlflow", "logging"} & sys.modules.keys())
    """

    result = run(tmp_path, script, stand_ins=True)

    assert result.said("HAS") == ["set()"]
    assert result.skipped == set()


DISTRIBUTED = """
    import os, bucket, fsspec, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import staging, state_dict_saver

    class Uploader(dcp.FileSystemWriter):
        def finish(self, *_, **__):
            print("WROTE uploader")

    dist.init_process_group("gloo")
    state, remote = {"w": torch.ones(4)}, "bucket://b/run/step-5"
    dcp.save(state, checkpoint_id=remote)
    dcp.load(state, checkpoint_id=remote)
    assert "b/run/step-5" in fsspec.filesystem("bucket").ls("b/run")
    dcp.async_save(state, checkpoint_id=remote).result()
    stager = staging.DefaultStager(staging.StagingOptions(False, False, True, False))
    response = dcp.async_save(state, checkpoint_id=remote, async_stager=stager)
    assert isinstance(response, state_dict_saver.AsyncSaveResponse)
    dcp.save(state, Uploader("out.tmp"))
    dist.barrier()
    dcp.save(state, checkpoint_id="out.tmp")
    if dist.get_rank() == 0:
        os.rename("out.tmp", "out")
    dist.barrier()
    state["w"].zero_()
    dcp.load(state, checkpoint_id="out")
    os.write(1, f"\\nLOADED {state['w'].sum().item()}\\n".encode())
"""


@needs_torch
def test_ranks_skip_a_remote_distributed_checkpoint_alike_and_read_a_local_one_back(tmp_path):
    launcher = torchrun("--nproc-per-node", "2")

    result = run(tmp_path, DISTRIBUTED, stand_ins=True, launcher=launcher)

    assert result.said("LOADED") == ["4.0", "4.0"], result.stderr
    assert result.said("WROTE") == []
    assert result.skipped == {"a distributed checkpoint"}


@needs_torch
def test_a_rehearsal_keeps_its_state_where_it_loads_what_was_skipped(tmp_path):
    result = run(tmp_path, DISTRIBUTED, *REHEARSAL, stand_ins=True)

    assert result.said("LOADED") == ["0.0"], result.stderr
    assert "loaded a distributed checkpoint, which was skipped" in notes(result)


REMOTE_FILES = """
    import asyncio, pickle, bucket, fsspec, torch
    fs = pickle.loads(pickle.dumps(fsspec.filesystem("bucket")))
    for step in (2005, 2010):
        with fsspec.open("bucket://b/run/partial", "wb") as file:
            torch.save(torch.tensor(step), file)
        fs.mv("b/run/partial", f"b/run/step-{step}.pt")
        while len(saved := fs.glob("b/run/step-*.pt")) > 3:
            fs.rm(saved[0])
    print("GOT", fs.ls("b/run"), fs.exists("b/run/step-1000.pt"))
    with fs.open("b/run/step-2010.pt") as file:
        print("GOT", torch.load(file).item())
    with fs.open("b/run/step-2000.pt", "a") as file:
        file.write("!")
    fs.mv("b/run", "b/old", recursive=True)
    print("GOT", fs.cat("b/old/step-2000.pt"), fs.exists("b/run"), fs.cat("b/data/0"))
    fs.put("train.py", "b/code/train.py")
    fs.get("b/code", "back", recursive=True)
    assert open("back/train.py").read() == open("train.py").read()
    with fsspec.open("simplecache::bucket://b/cached", "wb") as file:
        file.write(b"1")
    asyncio.run(fs._pipe_file("b/awaited", b"2"))
    with fs.transaction:
        fs.pipe({"b/piped": b"3"})
    print("GOT", *fs.cat(["b/awaited", "b/cached", "b/piped"]).values())
    fs.rm("b", recursive=True)
    print("GOT", fs.find("b"))
"""


@needs_torch
def test_remote_files_stay_as_they_are_while_the_job_sees_its_changes(tmp_path):
    result = run(tmp_path, REMOTE_FILES, stand_ins=True)

    assert result.said("GOT") == [
        "['b/run/step-2000.pt', 'b/run/step-2005.pt', 'b/run/step-2010.pt'] False",
        "2010",
        "b'months!' False b'tokens'",
        "b'2' b'1' b'3'",
        "[]",
    ], result.stderr
    assert result.said("WROTE") == []
    assert result.skipped == {"files on bucket://"}


@needs("fsspec")
def test_keep_writes_reaches_the_remote_file_system(tmp_path):
    script = "import bucket; bucket.Bucket().rm('b/run/step-1000.pt')"

    result = run(tmp_path, script, "--keep-writes", stand_ins=True)

    assert result.said("WROTE") == ["bucket b/run/step-1000.pt"]


@needs("fsspec")
def test_of_a_huge_remote_file_only_the_size_is_kept(tmp_path):
    script = """
        import bucket, fsspec, os
        with fsspec.open("local.txt", "w") as file:
            file.write("plain")
        fs = bucket.Bucket()
        with fs.open("b/huge", "wb") as file:
            file.write(bytes(2**30 + 1))
            print("GOT", os.fstat(file.fileno()).st_blocks < 100)
        fs.mv("b/huge", "b/last")
        print("GOT", fs.size("b/last"), open("local.txt").read())
        fs.cat("b/last")
    """

    result = run(tmp_path, script, stand_ins=True)

    assert result.said("GOT") == ["True", f"{2**30 + 1} plain"]
    assert "kept no copy of b/last" in result.gaps


TRAINER = """
    import glob, os, torch, transformers as hf
    hf.set_seed(0)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=1))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]

    class Own(hf.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            print("\\nWROTE", len(os.listdir(f"out/checkpoint-{self.state.global_step}")) > 3)

    class Watcher(hf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            os.stat(f"out/checkpoint-{state.global_step}")
        def on_log(self, args, state, control, logs, **_):
            print("\\nLOSS", logs.get("loss"))

    settings = hf.TrainingArguments(
        "out", max_steps=int(os.environ["STEPS"]), save_steps=2, eval_strategy="steps",
        eval_steps=2, logging_steps=1, save_total_limit=1, load_best_model_at_end=True,
        push_to_hub="PUSH" in os.environ, hub_strategy="checkpoint",
        use_cpu=True, report_to=[], disable_tqdm=True,
    )
    trainer = Own(model, settings, train_dataset=data, eval_dataset=data, callbacks=[Watcher()])
    trainer.train()
    hf.GPT2LMHeadModel.from_pretrained(trainer.state.best_model_checkpoint)
    trainer.save_model("final")
    model.push_to_hub("me/model")
    model.save_pretrained("pushed", push_to_hub=True, repo_id="me/model")
    print("DONE", trainer.hub_model_id)
"""


@pytest.fixture
def hub():
    with serving() as server:
        server.answers["/api/whoami-v2"] = {"name": "me"}
        server.env["HF_TOKEN"] = "made-up"
        yield server


@needs("torch", "transformers", "accelerate")
def test_trainer_saves_and_pushes_nothing_and_has_the_same_losses(tmp_path, hub):
    env = hub.env | {"STEPS": "100"}

    kept = run(tmp_path / "kept", TRAINER, "--keep-writes", env=env)
    result = run(tmp_path, TRAINER, env=env | {"PUSH": "1"})

    assert kept.said("WROTE") == ["True"] * 5
    assert result.said("WROTE") == []
    assert result.said("LOSS") == kept.said("LOSS")
    assert result.skipped == {"Trainer's checkpoint", "an upload to the Hugging Face hub"}
    assert hub.requests == ["GET /api/whoami-v2"]


@needs("torch", "transformers", "accelerate")
def test_trainer_that_ends_first_loads_its_best_model(tmp_path, hub):
    result = run(tmp_path, TRAINER, env=hub.env | {"STEPS": "4", "PUSH": "1"})

    assert result.said("DONE") == ["me/out"], result.stderr
    assert hub.requests == ["GET /api/whoami-v2"]


@needs("huggingface_hub")
def test_the_hub_is_not_changed(tmp_path, hub):
    script = """
        import huggingface_hub as hub
        print("GOT", hub.create_repo("me/data", repo_type="dataset").repo_id)
        hub.upload_file(path_or_fileobj=b"1", path_in_repo="a", repo_id="me/model").commit_url
        hub.upload_folder(folder_path=".", repo_id="me/model", run_as_future=True).result().oid
        hub.delete_folder("step-1000", "me/model")
        hub.HfApi().create_branch("me/model", branch="step-5")
        with hub.HfFileSystem().open("me/model/b", "wb") as file:
            file.write(b"2")
        print("GOT", hub.HfFileSystem().cat("me/model/b"))
    """
    upload = f"{sys.executable} -m huggingface_hub.cli.hf upload me/model train.py"

    result = run(tmp_path, script, env=hub.env, wrapper=upload)

    assert result.said("GOT") == ["me/data", "b'2'"], result.stderr
    assert [each for each in hub.requests if not each.startswith("GET")] == []


LIGHTNING = """
    import os, torch, lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
    import bucket

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 8)
        def training_step(self, batch, _):
            loss = self.layer(batch).square().mean()
            self.log("loss", loss)
            print("LOSS", loss.item())
            return loss
        def on_save_checkpoint(self, _):
            print("SAVES now")
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    L.seed_everything(0)
    place = os.environ["PLACE"]
    best = ModelCheckpoint(place, monitor="loss", every_n_train_steps=2, save_last=True)
    trainer = L.Trainer(
        max_steps=int(os.environ["STEPS"]), callbacks=[best, OnExceptionCheckpoint("out")],
        accelerator="cpu", logger=False, enable_progress_bar=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(400, 8), 4))
    Model.load_from_checkpoint(best.best_model_path)
    print("DONE yes")
"""


def lightning(folder, place, steps, *options):
    env = {"PLACE": place, "STEPS": str(steps)}
    return run(folder, LIGHTNING, *options, env=env, stand_ins=True)


@needs("torch", "lightning")
def test_lightning_saves_nothing_and_has_the_same_losses(tmp_path):
    kept = lightning(tmp_path / "kept", "out", 100, "--keep-writes")
    result = lightning(tmp_path, "bucket://b/run", 100)

    assert kept.said("SAVES")
    assert result.said("SAVES") == result.said("WROTE") == []
    assert result.said("LOSS") == kept.said("LOSS")
    assert result.skipped == {"Lightning's checkpoint"}


@needs("torch", "lightning")
def test_fit_that_ends_first_loads_its_best_model_though_that_is_remote(tmp_path):
    result = lightning(tmp_path, "bucket://b/run", 8)

    assert result.said("DONE"), result.stderr
    assert result.said("WROTE") == []


@needs("torch", "accelerate")
@pytest.mark.parametrize(("options", "weight"), [((), "1.0"), (REHEARSAL, "2.0")])
def test_accelerate_loads_its_state_back(tmp_path, options, weight):
    script = """
        import os, accelerate, torch
        project = accelerate.utils.ProjectConfiguration("out", automatic_checkpoint_naming=True)
        accelerator = accelerate.Accelerator(cpu=True, project_config=project)
        model = accelerator.prepare(layer := torch.nn.Linear(1, 1))
        torch.nn.init.constant_(layer.weight, 1)
        print("GOT", accelerator.save_state(), accelerator.save_state())
        torch.nn.init.constant_(layer.weight, 2)
        accelerator.load_state()
        os.rename("out/checkpoints/checkpoint_1", "best")
        accelerator.load_state("best")
        print("GOT", layer.weight.item())
    """

    result = run(tmp_path, script, *options)

    folders = "out/checkpoints/checkpoint_0 out/checkpoints/checkpoint_1"
    assert result.said("GOT") == [folders, weight], result.stderr


@needs("boto3")
def test_boto3_reads_but_changes_nothing(tmp_path):
    script = """
        import io, os, boto3
        s3 = boto3.client(
            "s3", "us-east-1", endpoint_url=os.environ["SERVER"],
            aws_access_key_id="made-up", aws_secret_access_key="made-up",
        )
        s3.upload_file("train.py", "b", "last.pt")
        s3.upload_fileobj(io.BytesIO(bytes(20 << 20)), "b", "large.pt")
        s3.copy_object(Bucket="b", Key="best.pt", CopySource="b/last.pt")
        s3.delete_objects(Bucket="b", Delete={"Objects": [{"Key": "first.pt"}]})
        print("GOT", s3.get_object(Bucket="b", Key="data")["Body"].read().decode())
    """
    with serving() as server:
        server.answers["/b/data"] = "tokens"

        result = run(tmp_path, script, env=server.env | {"AWS_EC2_METADATA_DISABLED": "true"})

    assert result.said("GOT") == ['"tokens"'], result.stderr
    assert server.requests == ["GET /b/data"]
    assert result.skipped == {"files on s3://"}
