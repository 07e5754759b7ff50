import os
import resource
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from harness import Run, assert_identical
from omegaconf import OmegaConf

from samestep.errors import RunError, UserError
from samestep.resume import store

OFTEN = ("dataset=toy", "resume.every_n_steps=1")


@pytest.fixture
def stopped(train, tmp_path):
    return train(*OFTEN, dir=tmp_path / "run", stop_at="train after 7")


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    weight = torch.load(path)["state_dict"]["head.weight"].numpy().tobytes()
    data[data.index(weight) + 5] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [truncate, flip_a_weight, Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_damaged_checkpoint_falls_back_to_the_previous(damage, stopped, train, caplog):
    damage(stopped.path("last"))
    train(*OFTEN, dir=stopped.dir, stop_at="train after 7")
    assert "Continuing from previous.ckpt" in caplog.text and "at step 6" in caplog.text
    assert stopped.checkpoint("previous")["global_step"] == 6
    assert_identical(train(*OFTEN, dir=stopped.dir), train("dataset=toy"))


@pytest.mark.parametrize(("damage", "message"), [(truncate, "No good checkpoint"), (Path.unlink, "are gone")])
def test_no_good_checkpoint_is_an_error_not_a_restart(damage, message, stopped, train):
    for name in ("last", "previous"):
        damage(stopped.path(name))
    with pytest.raises(UserError, match=message):
        train(*OFTEN, dir=stopped.dir)
    assert len(stopped.trace) == 7


def test_disk_use_is_bounded(train):
    assert sorted(os.listdir(train(*OFTEN).dir / "checkpoints")) == [
        "best.ckpt",
        "check.json",
        "last.ckpt",
        "previous.ckpt",
    ]


@pytest.mark.slow
def test_cadence_by_steps_and_by_seconds(train, tmp_path):
    for number, (cadence, saved) in enumerate(
        [("every_n_steps=4", 8), ("every_n_seconds=1e-9", 9), ("every_n_seconds=null", 5)]
    ):
        run = train(
            "dataset=toy",
            f"resume.{cadence}",
            dir=tmp_path / str(number),
            stop_at="train after 10",
            how="crash",
        )
        assert run.checkpoint("last")["global_step"] == saved


def test_a_full_disk_leaves_the_checkpoints_whole(train, tmp_path):
    wide = (*OFTEN, "model.width=40000")
    run = train(*wide, dir=tmp_path / "run", stop_at="train after 2")
    before = {path.name: path.read_bytes() for path in run.dir.glob("checkpoints/*.ckpt")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["last.ckpt"]) // 2, limits[1]))
    try:
        with pytest.raises(RunError, match=r"Cannot write .*last\.ckpt.*too large"):
            train(*wide, dir=run.dir)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    left = [path for path in (run.dir / "checkpoints").iterdir() if path.name != "check.json"]
    assert {path.name: path.read_bytes() for path in left} == before
    assert run.result["status"] == "failed"
    assert_identical(train(*wide, dir=run.dir), train(*wide))


@pytest.mark.slow
def test_an_unwritable_folder_is_an_error(stopped, train, monkeypatch):
    monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=0))  # for the lease's token
    (stopped.dir / "checkpoints/.last.ckpt.00000000.partial").mkdir()  # permissions would not stop root
    with pytest.raises(RunError, match="Cannot write"):
        train(*OFTEN, dir=stopped.dir)
    assert stopped.checkpoint("last")["global_step"] == 7


@pytest.mark.slow
def test_a_newer_format_is_refused_by_name(stopped, train):
    checkpoint = stopped.checkpoint("last")
    checkpoint["samestep"]["format"] = 5
    torch.save(checkpoint, stopped.path("last"))
    with pytest.raises(UserError, match="format 5, and this samestep reads up to 4"):
        train(*OFTEN, dir=stopped.dir)


def test_state_that_would_not_load_is_converted_or_refused_at_once(tmp_path):
    awkward = {"path": Path("a"), "number": np.float64(2), "config": OmegaConf.create({"a": [1, {"b": 2}]})}
    store.write(tmp_path / "a.ckpt", store.plain(awkward))
    assert store.read(tmp_path / "a.ckpt") == {"path": "a", "number": 2, "config": {"a": [1, {"b": 2}]}}
    with pytest.raises(UserError, match=r"toy\.Events"):
        store.write(tmp_path / "a.ckpt", {"object": toy.Events()})
    assert "path" in store.read(tmp_path / "a.ckpt")


def test_lightning_reads_the_checkpoints(stopped):
    model = toy.Net.load_from_checkpoint(stopped.path("last"), num_classes=5, weights_only=True)
    torch.testing.assert_close(model.state_dict(), stopped.weights, rtol=0, atol=0)


FORMAT_1 = (
    "dataset=toy",
    "trainer.precision=64",
    "scheduler=cosine",
    "sampler=identity",
    "loader.batch_size=8",
)


def test_a_run_of_format_1_is_found_and_continues_on_the_same_batches(train, tmp_path, caplog):
    """`formats/1` was stopped within its second epoch's validation, and `finished` is where it led. Keep both."""
    kept = Path(__file__).with_name("formats") / "1"
    shutil.copytree(kept / "stopped", tmp_path / "outputs")
    (config,) = tmp_path.glob("outputs/*/config.yaml")
    config.write_text(
        config.read_text().replace("at: validating after 4", "at: null")
    )  # which has stopped it
    probe = ("+callbacks.probe._target_=toy.Events", "+callbacks.probe.at=null")
    run = train(*FORMAT_1, "trainer.max_epochs=3", *probe)
    assert [run.dir] == list((tmp_path / "outputs").iterdir()) and "Resuming from" in caplog.text
    finished = Run(kept / "finished").trace
    assert [line | {"loss": 0} for line in run.trace] == [line | {"loss": 0} for line in finished]
    assert run.trace[:4] == finished[:4] and "other random numbers" in caplog.text


def test_a_damaged_best_checkpoint_is_set_aside(stopped, train, caplog):
    truncate(stopped.path("best"))
    assert train(*OFTEN, dir=stopped.dir).result["best"]["step"] == 10
    assert (
        "best.ckpt is missing or damaged" in caplog.text and stopped.path().with_suffix(".damaged").exists()
    )


@pytest.mark.slow
def test_a_rank_that_cannot_write_is_heard_over_its_peers(train):
    with pytest.raises(RunError, match=r"^\[Errno 28\] No space left"):
        train("dataset=toy", "model._target_=toy.broken.FullDisk", "trainer.devices=2")
