"""Frozen weights are stored once. The answer to compare with is a run whose checkpoints are single files."""

import os
import shutil
import signal
from dataclasses import replace
from unittest import mock

import pytest
import torch
import toy
from buckets import Folder, new_machine
from harness import TOY_CONF, Run, assert_identical, evaluate, execute, export, job
from pytorch_lightning import Callback
from torch.utils.data import DataLoader
from toy import scripts
from toy.frozen import TASK, Plain, Tuned

import samestep
from samestep.errors import Crash, UserError
from samestep.resume import archives, frozen, shards, store

KEEPING = (*TASK, "resume.every_n_steps=2", "resume.keep_every_n_steps=4", "best.keep=2")
MODEL = "model._target_=toy.frozen.Tuned"
SMALL = 200_000  # bytes


def in_single_files(train, *settings, **options):
    with mock.patch.object(frozen, "LEAST_BYTES", 2**60):
        run = train(*settings, **options)
    assert not folders(run)
    return run


@pytest.fixture(scope="module")
def expected(uninterrupted):
    return in_single_files(uninterrupted, *KEEPING)


@pytest.fixture(scope="module")
def finished(uninterrupted):
    return uninterrupted(*KEEPING, "resume.background=false")


@pytest.fixture
def run(finished, tmp_path):
    return Run(shutil.copytree(finished.dir, tmp_path / "run"))


def folders(run):
    return sorted(run.dir.glob("checkpoints/frozen-*"))


def sizes(run):
    return {path.stem: path.stat().st_size for path in run.dir.glob("checkpoints/*.ckpt")}


def assert_equal(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


@pytest.mark.slow
def test_they_are_written_once_over_all_starts_and_device_counts(expected, train, tmp_path):
    run = train(*KEEPING, "trainer.devices=2", dir=tmp_path / "run", stop_at="train after 3")
    (file,) = run.dir.glob("checkpoints/frozen-*/*.pt")
    written = file.stat()
    assert_identical(train(*KEEPING, dir=run.dir), expected)
    assert folders(run) == [file.parent] and file.stat().st_mtime_ns == written.st_mtime_ns
    assert written.st_size < sizes(expected)["last"] < 2 * written.st_size
    assert sizes(run).keys() == sizes(expected).keys() and max(sizes(run).values()) < SMALL
    for name in sizes(run):
        assert_equal(run.checkpoint(name)["state_dict"], expected.checkpoint(name)["state_dict"])


@pytest.mark.slow
def test_so_is_the_copy_that_swa_has(train, tmp_path):
    settings = (*TASK, "callbacks=swa", "trainer.max_epochs=3", "callbacks.swa.swa_epoch_start=1")
    run = train(*settings, dir=tmp_path / "run", stop_at="train after 12")
    assert sizes(run)["last"] < SMALL
    assert_identical(train(*settings, dir=run.dir), in_single_files(train, *settings))


@pytest.mark.slow
def test_ties_and_strides_come_back_as_they_were(finished):
    weights = finished.weights
    assert weights["tied.weight"].data_ptr() == weights["table.weight"].data_ptr()
    assert weights["one.weight"].data_ptr() != weights["other.weight"].data_ptr()
    assert weights["turned"].stride() == (1, 64)


def test_other_runs_keep_their_single_files(finished):
    checkpoint = finished.checkpoint("last")
    assert "/state_dict/table.weight" in frozen.candidates(checkpoint)
    renamed = {f"net.{name}": each for name, each in checkpoint["state_dict"].items()}
    assert not frozen.candidates(checkpoint | {"state_dict": renamed})
    checkpoint["state_dict"]["head.weight"] = torch.zeros(5, 2**20)  # over a third is then trained
    assert not frozen.candidates(checkpoint)


@pytest.mark.slow
def test_a_frozen_weight_that_changes_all_the_same_is_saved(train, tmp_path):
    settings = ("dataset=toy", "model._target_=toy.frozen.Drifting", "dataset.size=20", "callbacks=ema")
    run = train(*settings, dir=tmp_path / "run", stop_at="train after 3")
    assert_identical(train(*settings, dir=run.dir), whole := in_single_files(train, *settings))
    assert_equal(*(each.checkpoint("last")["current_model_state"] for each in (run, whole)))
    assert not torch.equal(run.weights["one.weight"], run.weights["other.weight"])
    assert sizes(run)["last"] < 0.51 * sizes(whole)["last"]  # rounding still moves the table's average


@pytest.mark.slow
def test_weights_are_thawed_and_frozen_again_and_a_copy_keeps_its_folder(train, tmp_path):
    settings = ("dataset=toy", "model._target_=toy.frozen.InStages", "trainer.max_epochs=3", "optimizer=sgd")
    settings += ("optimizer.momentum=0", "resume.every_n_steps=1", "best.split=null")
    run = train(*settings, dir=tmp_path / "run", stop_at="train after 2")
    (first,), early = folders(run), run.weights
    shutil.copy(run.path("last"), run.path("mine"))
    train(*settings, dir=run.dir, stop_at="train after 8")
    assert "shards" not in torch.load(run.path("last"))["samestep"]
    assert_equal(store.read(run.path("mine"))["state_dict"], early)
    run.path("mine").unlink()
    assert_identical(train(*settings, dir=run.dir), in_single_files(train, *settings))
    assert len(folders(run)) == 1 and not first.exists() and sizes(run)["last"] < SMALL


@pytest.mark.slow
def test_all_that_opens_a_checkpoint_gets_every_weight(run, expected, train, tmp_path):
    best, link = expected.checkpoint("best")["state_dict"], tmp_path / "link.ckpt"
    link.symlink_to(run.path())
    for path in (run.path(), link):
        assert_equal(Tuned.load_from_checkpoint(path).state_dict(), best)
    assert_equal(samestep.load(export(f"checkpoint={run.dir}", MODEL), TOY_CONF).state_dict(), best)
    scores = evaluate(f"checkpoint={run.dir}", MODEL)["metrics"]
    assert scores["test/loss"] == expected.result["metrics"]["test/loss"]
    warm = train(*TASK, "seed=1", "trainer.max_steps=1", f"init_from={run.path()}")
    assert torch.equal(warm.weights["table.weight"], best["table.weight"])


@pytest.mark.slow
def test_a_fork_outlives_its_parent(run, expected, train, tmp_path):
    settings = (*KEEPING, f"resume.fork={run.path('step-000008')}")
    fork = train(*settings, dir=tmp_path / "fork", stop_at="train after 9")
    shutil.rmtree(run.dir)
    assert_equal(train(*settings, dir=fork.dir).weights, expected.weights)
    assert len(folders(fork)) == 1 and max(sizes(fork).values()) < SMALL


@pytest.mark.slow
def test_an_exported_checkpoint_needs_no_other_file(run, expected, train, tmp_path):
    export(f"checkpoint={run.path('step-000004')}", f"output={tmp_path}/one.ckpt")
    shutil.rmtree(run.dir)
    assert_equal(
        torch.load(tmp_path / "one.ckpt")["state_dict"], expected.checkpoint("step-000004")["state_dict"]
    )
    moved = train(*KEEPING, f"resume.path={tmp_path}/one.ckpt")
    assert_equal(moved.weights, expected.weights)
    assert sizes(moved)["last"] < SMALL
    with pytest.raises(UserError, match="export of another run"):
        export(f"checkpoint={expected.dir}", f"output={tmp_path}/one.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["flipped", "missing"])
def test_a_lost_file_is_named_and_another_run_has_it(harm, finished, expected, train, tmp_path):
    run = train(*KEEPING, dir=tmp_path / "run", stop_at="train after 3")
    (file,) = run.dir.glob("checkpoints/frozen-*/*.pt")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data) if harm == "flipped" else file.unlink()
    before = sizes(run)
    for use in (lambda: train(*KEEPING, dir=run.dir), lambda: samestep.load(run.path("last"))):
        with pytest.raises(UserError, match=f"Copy {file.parent.name}/ from .* a new one"):
            use()
    assert sizes(run) == before
    shutil.copytree(folders(finished)[0], file.parent, dirs_exist_ok=True)
    assert_identical(train(*KEEPING, dir=run.dir), expected)


@pytest.mark.slow
def test_a_folder_that_is_deleted_during_the_run_is_written_again(expected, tmp_path):
    run = Run(tmp_path / "run")

    class Deleting(Callback):
        only_observes = True

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                shutil.rmtree(folders(run)[0])

    settings = (*KEEPING, f"run.dir={run.dir}", "resume.background=false")
    execute(replace(job(*settings), probes=[Deleting()]))
    assert_equal(run.weights, expected.weights)
    assert sizes(run)["last"] < SMALL


class KilledBefore(Callback):
    """Before a file of this name comes into being."""

    def __init__(self, name):
        self.name = name

    def on_fit_start(self, *_):
        rename = os.replace

        def fatally(old, new):
            if os.path.basename(new) == self.name:
                os.kill(os.getpid(), signal.SIGKILL)
            rename(old, new)

        os.replace = fatally


@pytest.mark.slow
@pytest.mark.parametrize("name", ["frozen-000.pt", "files.json", "last.ckpt", "best.ckpt"])
def test_a_kill_in_a_save_leaves_only_whole_checkpoints(name, expected, tmp_path):
    run = Run(tmp_path / "run")
    training = job(*KEEPING, "trainer.devices=2", f"run.dir={run.dir}")
    with pytest.raises(Crash, match="SIGKILL"):
        execute(replace(training, probes=[KilledBefore(name)]))
    assert folders(run)
    for each in sizes(run):
        assert torch.equal(
            run.checkpoint(each)["state_dict"]["table.weight"], expected.weights["table.weight"]
        )
    execute(replace(training, probes=[KilledBefore("nothing")]))
    assert_identical(run, expected)


@pytest.mark.slow
def test_a_bucket_holds_them_once(expected, train, tmp_path):
    bucket = Folder(tmp_path / "bucket")
    for stop_at in ("train after 5", None):
        train(*KEEPING, dir=f"{bucket.url}/run", stop_at=stop_at)
        new_machine()
    assert_identical(bucket.run(), expected)
    assert sum(map(len, bucket.objects().values())) < 1.1 * sizes(expected)["last"]
    model = Tuned.load_from_checkpoint(f"{bucket.url}/run/checkpoints/step-000004.ckpt")
    assert_equal(model.state_dict(), expected.checkpoint("step-000004")["state_dict"])


@pytest.mark.slow
def test_under_fsdp_their_files_are_linked(expected, train, tmp_path):
    run = train(*KEEPING, dir=tmp_path / "run", stop_at="train after 3")
    train(*KEEPING, "trainer=fsdp", "trainer.devices=2", dir=run.dir)
    assert_equal(run.weights, expected.weights)
    files = [
        each.stat() for each in run.dir.glob("checkpoints/shards-*/rank-*") if each.stat().st_size > SMALL
    ]
    assert len(files) >= 6 and len({each.st_ino for each in files}) == 2


def test_a_shard_is_not_linked_once_a_weight_in_it_has_changed(tmp_path):
    links, weight, entries = frozen.ShardLinks(), torch.zeros(4), []
    for step in range(3):
        weight.data[0] = step // 2
        entries.append(links.write(tmp_path / str(step), {shards.FIRST_FROZEN: {"weight": weight}}, 0))
    files = [next(tmp_path.glob(f"{step}/*")) for step in range(3)]
    assert files[0].samefile(files[1]) and entries[0] == entries[1] != entries[2]
    assert archives.load(files[2])["state_dict"]["weight"].tolist() == [1, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("in_a_bucket", [False, True])
def test_a_script_ends_with_a_file_that_lightning_opens(in_a_bucket, tmp_path):
    def fit(folder, stop_at=None):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = samestep.Trainer(
            folder=folder, max_steps=6, accelerator="cpu", callbacks=[toy.Events(stop_at)], **quiet
        )
        trainer.fit(model := Plain(), DataLoader(scripts.points(16), batch_size=2))
        return model.state_dict()

    bucket, local = Folder(tmp_path / "bucket"), tmp_path / "run"
    folder = f"{bucket.url}/run" if in_a_bucket else local
    with pytest.raises(SystemExit):
        fit(folder, "train after 3")
    stopped = (bucket.run().dir if in_a_bucket else local) / "last.ckpt"
    with pytest.raises(RuntimeError, match=r"table\.weight"):
        Plain.load_from_checkpoint(stopped, strict=False)
    if not in_a_bucket:
        (model := Plain()).predict_step = lambda batch: model.table.weight.sum()
        model.table.weight.data.zero_()
        trainer = samestep.Trainer(folder=tmp_path / "unused", accelerator="cpu", logger=False)
        (total,) = trainer.predict(model, DataLoader([0]), ckpt_path=stopped)
        assert total == store.read(stopped)["state_dict"]["table.weight"].sum() != 0
    if in_a_bucket:
        new_machine()
    fit(folder)
    ended = (bucket.run().dir if in_a_bucket else local) / "last.ckpt"
    assert_equal(Plain.load_from_checkpoint(ended).state_dict(), fit(tmp_path / "whole"))


@pytest.mark.slow
def test_a_step_is_trained_again_from_an_index(run, capsys):
    execute(job(f"checkpoint={run.dir}", "step=9", "train=true", "from_step=4", MODEL, script="replay"))
    assert "The run is reproduced" in capsys.readouterr().out
