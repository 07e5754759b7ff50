"""A sharded run against one that is not, on real ranks."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from harness import Run, assert_equivalent, assert_identical, evaluate, execute, job
from toy.large import TASK

from samestep.errors import Crash, UserError
from samestep.resume import shards, store

slow = pytest.mark.slow
FIXED = (*TASK, "virtual_devices=4", "loader.batch_size=9", "optimizer.fused=false")
EXACT = (*TASK, "trainer.precision=64")


def fsdp(devices):
    return "trainer=fsdp", f"trainer.devices={devices}"


def scores_of(run, *more):
    return evaluate(f"checkpoint={run.path()}", "+model._target_=toy.large.Deep", *more)["metrics"]


def shard_folders(run):
    return sorted(path.name for path in run.dir.glob("checkpoints/shards-*"))


def test_virtual_devices_give_one_devices_bits_wherever_the_run_moves(train, tmp_path, notes):
    folder, shares = tmp_path / "run", "+callbacks.shares._target_=toy.large.Shares"
    train(*FIXED, shares, dir=folder, stop_at="train after 1")
    train(*FIXED, shares, *fsdp(3), dir=folder, stop_at="train after 4")
    run = train(*FIXED, shares, *fsdp(2), dir=folder)
    assert all(0.35 < float(share) < 0.65 for share in notes("shares"))
    assert_identical(run, train(*FIXED, shares))
    named = {
        torch.load(run.path(name))["samestep"]["shards"]["folder"] for name in ("last", "previous", "best")
    }
    assert shard_folders(run) == sorted(named)
    scores = scores_of(run)
    assert scores == {name: value for name, value in run.result["metrics"].items() if name.startswith("test")}


@slow
@pytest.mark.parametrize(
    "changes",
    [
        "model._target_=toy.large.Gathering",
        "model._target_=toy.large.Halving",
        "model._target_=toy.large.Stateful trainer.activation_checkpointing=true",
        "trainer.accumulate_grad_batches=2 best.split=null",
        "trainer.precision=bf16-mixed",
        "dataset=bert model._target_=toy.third_party.Bert",
        "dataset=bert model._target_=toy.third_party.Llama trainer.activation_checkpointing=true",
        "dataset=timm ~callbacks.ema loader.batch_size=16 dataset.size=48",
        "dataset=stream model._target_=toy.streams.Noting dataset.kind=Uneven",
    ],
)
def test_so_they_do_for_other_code(changes, train, tmp_path):
    settings = (*(FIXED[3:] if "dataset=" in changes else FIXED), *changes.split())
    stop = "validating after 3" if changes.startswith(("model", "trainer.precision")) else "train after 2"
    train(*settings, *fsdp(3), dir=tmp_path / "run", stop_at=stop)
    plain = [each for each in settings if "activation" not in each]
    assert_identical(train(*settings, *fsdp(2), dir=tmp_path / "run"), train(*plain))


@slow
def test_hooks_and_pictures_use_the_model(train, tmp_path):
    settings = (
        *FIXED,
        "model._target_=toy.large.Distilling",
        "run.report=true",
        "run.validation_pictures=true",
    )
    runs = [train(*settings, *fsdp(count), dir=tmp_path / str(count)) for count in (1, 3)]
    assert_identical(*runs)
    plain, sharded = (re.findall(r"\[\[.*\]\] of \d+", (run.dir / "report.html").read_text()) for run in runs)
    assert len(plain) > 1 and sharded == plain


@slow
@pytest.mark.parametrize(
    "task",
    [
        "dataset=pedestrians dataset.identities=[20,5,5] loader.batch_size=8",
        "dataset=roads trainer.limit_val_batches=1 trainer.limit_test_batches=1",
        "dataset=roads trainer.limit_val_batches=1 trainer.limit_test_batches=1 model=agcrn",
    ],
)
def test_the_shipped_tasks_train_and_draw_under_it(task, train, tmp_path):
    settings = (
        *task.split(),
        "trainer.max_epochs=1",
        "trainer.limit_train_batches=2",
        "trainer.precision=64",
    )
    settings += ("virtual_devices=2", "run.report=true")
    runs = [train(*settings, *fsdp(count), dir=tmp_path / str(count)) for count in (1, 2)]
    assert_equivalent(*runs)
    plain, sharded = ((run.dir / "report.html").read_text().count("<img") for run in runs)
    assert sharded == plain > 2


@slow
def test_it_is_compiled(train):
    settings = (*EXACT, "virtual_devices=2", "trainer.max_epochs=1", "resume=never")
    assert_equivalent(train(*settings, *fsdp(2), "compile=true"), train(*settings))


@slow
def test_a_block_that_is_called_twice_has_the_same_bits_on_any_number_of_shards(train):
    settings = (*FIXED, "model._target_=toy.large.Contrastive", "trainer.precision=64", "resume=never")
    run = train(*settings, *fsdp(2))
    assert_identical(train(*settings, *fsdp(4)), run)
    assert_equivalent(run, train(*settings))


@slow
def test_with_nothing_set_it_moves_between_shards_and_plain_devices(train, tmp_path):
    folder = tmp_path / "run"
    train(*EXACT, "trainer.devices=2", dir=folder, stop_at="train after 2")
    train(*EXACT, *fsdp(3), dir=folder, stop_at="train after 4")
    train(*EXACT, "trainer.devices=3", dir=folder, stop_at="train after 7")
    assert_equivalent(train(*EXACT, *fsdp(2), dir=folder), train(*EXACT, "virtual_devices=2"))


@slow
def test_its_checkpoint_is_scored_and_starts_other_runs(train, tmp_path):
    sharded, plain = train(*FIXED, *fsdp(2), dir=tmp_path / "a"), train(*FIXED, dir=tmp_path / "b")
    for run in (sharded, plain):
        assert scores_of(run, *fsdp(3)) == scores_of(plain)
    expected = train(*FIXED, f"init_from={plain.path()}").result["weights_sha256"]
    for number, (run, devices) in enumerate([(sharded, 1), (sharded, 3), (plain, 2)]):
        started = train(*FIXED, *fsdp(devices), f"init_from={run.path()}", dir=tmp_path / str(number))
        assert started.result["weights_sha256"] == expected
    copy = train(*FIXED, f"resume.path={sharded.path('previous')}", dir=tmp_path / "copy")
    assert_identical(copy, plain)


@slow
@pytest.mark.parametrize("damage", ["a flipped bit", "a missing file", "a missing folder"])
def test_a_damaged_shard_falls_back_to_the_previous_checkpoint(damage, train, tmp_path, capsys):
    run = train(*FIXED, *fsdp(2), dir=tmp_path / "run", stop_at="train after 4")
    (file,) = run.dir.glob("checkpoints/shards-4-*/rank-00001-*")
    if damage == "a flipped bit":
        file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))
    else:
        file.unlink() if "file" in damage else shutil.rmtree(file.parent)
    assert_identical(train(*FIXED, *fsdp(2), dir=run.dir), train(*FIXED))
    assert "Continuing from previous.ckpt" in capsys.readouterr().out


@slow
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ("model._target_=toy.large.DroppingLayers", UserError, "different blocks"),
        ("model._target_=toy.large.Clamping", UserError, "changes head.weight"),
        ("model._target_=toy.large.Averaging", UserError, "holds a sharded tensor"),
        ("model._target_=toy.large.Reaching", Crash, "whole only within its forward"),
        ("model._target_=toy.large.Late", UserError, "extra.weight was not in the model"),
        ("model._target_=toy.large.Assigning", UserError, "would have no effect"),
        ("model._target_=toy.large.Summing", UserError, "only of one rank's rows"),
        ("model._target_=toy.large.Mixing", Crash, "a hook sees each weight"),
        ("model._target_=toy.large.Scoring", UserError, r"score\(\) cannot call them"),
        ("callbacks=ema", UserError, "needs the whole model"),
        ("trainer.precision=16-mixed", UserError, "Use bf16-mixed"),
        ("trainer.use_distributed_sampler=false", UserError, "does not go with trainer.use_distributed"),
    ],
)
def test_what_cannot_be_sharded_is_refused(change, kind, message, train):
    with pytest.raises(kind, match=message):
        train(*TASK, *fsdp(2), change)


@slow
def test_it_is_verified():
    assert (
        execute(job(*FIXED, "trainer=fsdp", "debug=verify", "trainer.max_epochs=3"))["status"] == "finished"
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Deep", "Stateful"])
def test_activation_checkpointing_changes_no_bit(model, train):
    settings = (*TASK, f"model._target_=toy.large.{model}", "resume=never")
    assert_identical(train(*settings, "trainer.activation_checkpointing=true"), train(*settings))


KEPT = Path(__file__).parents[1] / "resume/formats/3"


def test_a_run_of_format_3_continues_on_the_same_batches(train, tmp_path, caplog):
    """It was stopped after step 7, on two ranks."""
    shutil.copytree(KEPT / "stopped", tmp_path / "run")
    run = train(*EXACT, dir=tmp_path / "run")
    assert "at step 7" in caplog.text and run.result["status"] == "finished"
    assert [line["samples"] for line in run.trace] == [line["samples"] for line in train(*EXACT).trace]


def test_torchs_own_reader_takes_the_shards():
    import torch.distributed.checkpoint as dcp

    run = Run(KEPT / "stopped")
    (folder,) = run.dir.glob("checkpoints/shards-7-*")
    assert all(name == "files.json" or name.endswith(".safetensors") for name in os.listdir(folder))
    tensors = {"/state_dict/stem.weight": torch.empty(7, 9, dtype=torch.float64)}
    dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    assert torch.equal(tensors["/state_dict/stem.weight"], run.weights["stem.weight"])


def test_an_index_leads_nowhere_but_to_its_own_shards(tmp_path):
    run = Run(shutil.copytree(KEPT / "stopped", tmp_path / "run"))
    (listing,) = run.dir.glob("checkpoints/shards-7-*/files.json")
    listing.write_text(json.dumps({"../last.ckpt": {"size": run.path("last").stat().st_size, "parts": []}}))
    with pytest.raises(UserError, match="is not whole"):
        store.read(run.path("last"))
    index = torch.load(run.path("last"))
    index["samestep"]["shards"]["folder"] = "../.."
    torch.save(index, run.path("last"))
    with pytest.raises(UserError, match="no folder of shards"):
        store.read(run.path("last"))


@slow
@pytest.mark.parametrize(
    "changes",
    [
        "optimizer._target_=torch.optim.Muon model._target_=toy.large.Matrices",
        "optimizer._target_=timm.optim.Muon",
        "optimizer._target_=timm.optim.MADGRAD",
        "optimizer._target_=toy.large.Viewing",
        "optimizer._target_=toy.large.Signs",
        "+optimizers.blocks._target_=torch.optim.Adafactor",
    ],
)
def test_any_optimiser_has_one_devices_bits(changes, train, tmp_path):
    settings = (*TASK, "virtual_devices=3", "optimizer=sgd", "~optimizer.momentum", *changes.split())
    train(*settings, *fsdp(3), dir=tmp_path / "run", stop_at="train after 3")
    run = train(*settings, *fsdp(2), dir=tmp_path / "run")
    assert run.result["weights_sha256"] == train(*settings).result["weights_sha256"]


@slow
@pytest.mark.parametrize(
    ("name", "problem"), [("Measuring", "has computed its 'norm'"), ("Keeping", "keeps a")]
)
def test_an_optimiser_that_has_used_the_shards_in_its_constructor_is_refused(name, problem, train):
    with pytest.raises(UserError, match=f"The optimiser {name} {problem}"):
        train(*TASK, *fsdp(2), "optimizer=sgd", "~optimizer.momentum", f"optimizer._target_=toy.large.{name}")


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("AskingForMeta", "model.scale was made on the meta device, and nothing has filled it"),
        ("Tying", "ties model.blocks.2.inner.0.weight to model.blocks.0"),
        ("Untying", "unties model.blocks.1.inner.0.weight from model.blocks.0"),
        ("WithAttribute", "model.table is on the meta device"),
    ],
)
def test_a_task_on_meta_that_could_not_train_or_resume_is_refused(task, message, train):
    with pytest.raises(UserError, match=message):
        train(*TASK, f"model._target_=toy.large.{task}")


@pytest.mark.parametrize(("task", "devices"), [("Assigned", 1), pytest.param("OnMeta", 2, marks=slow)])
def test_a_task_that_is_built_on_meta_is_resumed_and_scored(task, devices, train, tmp_path):
    settings = (*FIXED, f"model._target_=toy.large.{task}")
    train(*settings, *fsdp(devices), dir=tmp_path / "run", stop_at="train after 2")
    run = train(*settings, *fsdp(devices), dir=tmp_path / "run")
    assert_identical(run, train(*settings))
    scores = evaluate(f"checkpoint={run.path()}", f"+model._target_=toy.large.{task}")["metrics"]
    assert scores["test/loss"] == run.result["metrics"]["test/loss"]


@slow
def test_a_save_reads_no_kept_index_again(train, tmp_path, monkeypatch):
    run = train(*FIXED, *fsdp(2), "resume.keep_every_n_steps=1")
    folder, read = run.dir / "checkpoints", []
    monkeypatch.setattr(shards.archives, "load", lambda path, **_: read.append(path) or torch.load(path))
    assert sorted(set(shards.in_use(folder))) == shard_folders(run) and len(read) > 6
    read.clear()
    shutil.copy(run.path("best"), run.path("last"))
    shards.in_use(folder)
    assert read == [run.path("last")]
