"""Runs in a bucket, against runs on a disk."""

import csv
import io
import json
import os
import signal

import pytest
import torch
from buckets import new_machine
from harness import Command, assert_identical, evaluate, execute, job
from pytorch_lightning import Callback, Trainer, seed_everything
from pytorch_lightning.demos.boring_classes import BoringModel
from toy import large

import samestep
from samestep.errors import UserError
from samestep.runs import listing
from samestep.system.urls import local_path

TOY = ("dataset=toy", "resume.every_n_steps=2")
SHARDED = (*large.TASK, "virtual_devices=4", "loader.batch_size=9", "optimizer.fused=false")


def test_a_new_machine_continues_the_run_and_only_old_checkpoints_are_removed(bucket, train, caplog):
    theirs = {"notes.txt": b"a", "run/notes.txt": b"b", "run/store/parts/notes.txt": b"c"}
    for name, data in theirs.items():
        bucket.put(name, data)
    train(*TOY, dir=f"{bucket.url}/run", stop_at="train after 3")
    assert bucket.run().result["status"] == "interrupted"
    new_machine()
    train(*TOY, dir=f"{bucket.url}/run")
    assert f"Resuming from {bucket.url}/run/checkpoints/last.ckpt at step 3" in caplog.text
    run, objects = bucket.run(), bucket.objects()
    assert_identical(run, train(*TOY))
    assert (
        json.loads(objects["run/result.json"]) == run.result and run.result["folder"] == f"{bucket.url}/run"
    )
    assert theirs.items() <= objects.items()
    parts = {data for name, data in objects.items() if "/parts/" in name and name not in theirs}
    assert parts == {
        path.read_bytes() for path in run.dir.rglob("*") if path.is_file() and path.name[0] != "."
    } - {b""}


@pytest.mark.slow
def test_the_command_finds_its_run_among_others_and_they_are_listed(bucket, train, caplog):
    settings = (*TOY, f"paths.outputs={bucket.url}", "trainer.max_epochs=1")
    first = execute(job(*settings))
    new_machine()
    assert execute(job(*settings)) == first and "finished already" in caplog.text
    new_machine()
    assert execute(job(*settings, "resume=never"))["folder"] == first["folder"] + "~2"
    new_machine()
    assert [row[1] for row in listing.rows(local_path(bucket.url))] == ["finished"] * 2


@pytest.mark.slow
def test_a_new_machine_trains_a_step_again_and_leaves_the_bucket_alone(bucket, train, capsys):
    train(*TOY, "resume.keep_every_n_steps=2", dir=f"{bucket.url}/run")
    new_machine()
    before = bucket.objects()
    execute(job(f"checkpoint={bucket.url}/run", "step=3", "train=true", script="replay"))
    assert "the same samples and losses in steps 2 to 3." in capsys.readouterr().out
    assert bucket.objects() == before


@pytest.mark.slow
def test_a_machine_with_an_older_copy_goes_by_the_bucket(bucket, train, tmp_path, caplog, monkeypatch):
    for machine, step in [("a", 2), ("b", 7), ("a", None)]:
        monkeypatch.setenv("SAMESTEP_LOCAL", str(tmp_path / machine))
        train(*TOY, dir=f"{bucket.url}/run", stop_at=step and f"train after {step}")
    assert "at step 7" in caplog.text
    assert_identical(bucket.run(), train(*TOY))


@pytest.mark.slow
def test_a_run_that_was_deleted_from_its_bucket_starts_anew(bucket, train, caplog):
    train(*TOY, dir=f"{bucket.url}/run", stop_at="train after 3")
    bucket.remove("run")
    train(*TOY, dir=f"{bucket.url}/run", stop_at="train after 1")
    assert "is gone from its bucket" in caplog.text and bucket.run().result["step"] == 1


@pytest.mark.slow
def test_a_damaged_upload_falls_back_to_the_previous_checkpoint(bucket, train, caplog):
    last = train(*TOY, dir=f"{bucket.url}/run", stop_at="train after 3").path("last").read_bytes()
    (name,) = [name for name, data in bucket.objects().items() if data == last]
    bucket.put(name, last[::-1])
    new_machine()
    train(*TOY, dir=f"{bucket.url}/run")
    assert "last.ckpt is damaged in the bucket" in caplog.text and "at step 2" in caplog.text
    assert_identical(bucket.run(), train(*TOY))


@pytest.mark.slow
def test_any_checkpoint_may_be_a_url(bucket, train):
    local = train(*TOY)
    train(*TOY, dir=f"{bucket.url}/run")
    bucket.put("plain.ckpt", local.path().read_bytes())
    scores = evaluate(f"checkpoint={local.path()}")["metrics"]
    for url in (f"{bucket.url}/run/checkpoints/best.ckpt", f"{bucket.url}/plain.ckpt"):
        new_machine()
        assert evaluate(f"checkpoint={url}", f"run.dir={bucket.url}/scores")["metrics"] == scores
    assert json.loads(bucket.objects()["scores/result.json"])["metrics"] == scores
    new_machine()
    assert_identical(train(*TOY, f"init_from={url}"), train(*TOY, f"init_from={local.path()}"))
    new_machine()
    origin = f"resume.path={bucket.url}/run/checkpoints/previous.ckpt"
    assert_identical(train(*TOY, origin, dir=local.dir.with_name("copy")), local)
    with pytest.raises(UserError, match=f"no checkpoint file at {bucket.url}/run/absent.ckpt"):
        evaluate(f"checkpoint={bucket.url}/run/absent.ckpt")
    with pytest.raises(UserError, match=r"result\.json exists, and is not an unchanged output"):
        evaluate(f"checkpoint={url}", f"run.dir={bucket.url}/run")


@pytest.mark.filterwarnings("ignore")
def test_a_scripts_folder_may_be_a_url(bucket, tmp_path, caplog):
    def fit(folder, stop_at=None):
        class Stop(Callback):
            def on_train_batch_end(self, trainer, *_):
                if trainer.global_step == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)

        seed_everything(0)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(accelerator="cpu", max_steps=6, limit_val_batches=0, callbacks=[Stop()], **quiet)
        samestep.fit(trainer, model := BoringModel(), folder=folder)
        return model.state_dict()

    with pytest.raises(SystemExit):
        fit(f"{bucket.url}/script", stop_at=3)
    new_machine()
    torch.testing.assert_close(fit(f"{bucket.url}/script"), fit(tmp_path / "whole"), rtol=0, atol=0)
    assert f"Resuming from {bucket.url}/script/last.ckpt at step 3" in caplog.text


@pytest.mark.slow
def test_a_sweep_is_done_once(bucket):
    line = (*TOY, f"paths.outputs={bucket.url}", "--multirun", "seed=0,1")
    assert (first := Command(*line)).wait() == 0, first.output
    objects = bucket.objects()
    (summary,) = [name for name in objects if name.endswith("summary.csv")]
    assert [row["status"] for row in csv.DictReader(io.StringIO(objects[summary].decode()))] == [
        "finished"
    ] * 2
    new_machine()
    assert (again := Command(*line)).wait() == 0, again.output
    assert "Starting" not in again.output and bucket.objects()[summary] == objects[summary]
    assert [row[1] for row in listing.rows(local_path(bucket.url))] == ["finished"] * 2


@pytest.mark.slow
def test_shards_move_between_machines(bucket, train):
    folder = f"{bucket.url}/run"
    train(*SHARDED, "trainer=fsdp", "trainer.devices=2", dir=folder, stop_at="train after 2")
    new_machine()
    train(*SHARDED, "trainer=fsdp", "trainer.devices=3", dir=folder, stop_at="train after 4")
    new_machine()
    started = train(*SHARDED, f"init_from={folder}/checkpoints/last.ckpt")
    assert_identical(started, train(*SHARDED, f"init_from={bucket.run().path('last')}"))
    new_machine()
    train(*SHARDED, dir=folder)
    assert_identical(bucket.run(), train(*SHARDED))


@pytest.mark.slow
def test_a_federated_study_moves_between_machines(bucket, train):
    pytest.importorskip("samestep.federated")
    from federated.test_study import STUDY, assert_same_study

    train(*STUDY, "federation.rounds=2", dir=f"{bucket.url}/run")
    new_machine()
    train(*STUDY, dir=f"{bucket.url}/run")
    assert_same_study(bucket.run(), train(*STUDY))
