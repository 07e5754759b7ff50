"""Checkpoints that are written while training goes on."""

import errno
import threading
from dataclasses import replace

import pytest
import torch
from harness import Run, assert_identical, execute, job, on_ranks
from pytorch_lightning import Callback
from toy import collectives

from samestep.errors import RunError
from samestep.resume import store
from samestep.resume.background import Copies
from samestep.system import memory
from samestep.system.redirection import throwing_writes_away

SETTINGS = ("dataset=toy", "trainer.max_epochs=1", "dataset.size=40", "resume.every_n_steps=4")


class AtEachStep(Callback):
    def __init__(self, act):
        self.act = act

    def on_train_batch_end(self, trainer, *_):
        self.act(trainer.global_step)


def train_with(act, run, *more):
    return execute(replace(job(*SETTINGS, f"run.dir={run.dir}", *more), probes=[AtEachStep(act)]))


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


@pytest.fixture
def at_step_4(monkeypatch):
    """Has a function called just before the checkpoint of that step is written."""
    write = store.write

    def arrange(before):
        def changed(path, checkpoint, **options):
            if checkpoint["global_step"] == 4:
                before()
            write(path, checkpoint, **options)

        monkeypatch.setattr(store, "write", changed)

    return arrange


@pytest.mark.slow
def test_training_goes_on_and_nothing_claims_the_checkpoint_before_it_is_whole(run, train, at_step_4):
    may_write, seen = threading.Event(), {}
    expected = train(*SETTINGS, "resume.background=false")
    at_step_4(lambda: may_write.wait(60))

    def act(step):
        if step == 7:
            seen.update(result=run.result["step"], last=run.checkpoint("last")["global_step"])
            may_write.set()

    train_with(act, run)
    assert seen == {"result": 0, "last": 0}
    assert_identical(run, expected)
    torch.testing.assert_close(
        run.checkpoint("previous")["state_dict"],
        expected.checkpoint("previous")["state_dict"],
        rtol=0,
        atol=0,
    )


@pytest.mark.slow
def test_an_epochs_checkpoint_neither_waits_for_the_best_nor_overtakes_it(run, train, monkeypatch):
    settings = ("trainer.max_epochs=2", "resume.every_n_steps=null", "dataset.size=32", "loader.batch_size=8")
    expected, write = train(*SETTINGS, *settings, "resume.background=false"), store.write
    may_write, written, seen = threading.Event(), [], []

    def slowly(path, checkpoint, **options):
        if path.name == "best.ckpt":
            may_write.wait(20)
        write(path, checkpoint, **options)
        written.append((path.stem, checkpoint["global_step"]))

    def act(step):
        if step == 7:
            seen.extend(written)
            may_write.set()

    monkeypatch.setattr(store, "write", slowly)
    train_with(act, run, *settings)
    assert seen == [("last", 0)] and written[1:3] == [("best", 4), ("last", 4)]
    assert_identical(run, expected)


def test_a_failed_write_is_an_error_at_the_next_step(run, at_step_4, monkeypatch):
    writers, steps = [], []

    def fill_the_disk():
        writers.append(threading.current_thread())
        monkeypatch.setattr(torch, "save", fail)
        begun.set()

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def act(step):
        steps.append(step)
        if step == 5 and begun.wait(60):
            writers[0].join()

    begun = threading.Event()
    at_step_4(fill_the_disk)
    with pytest.raises(RunError, match=r"Cannot write .*last\.ckpt.*No space"):
        train_with(act, run)
    assert (steps[-1], run.result["status"], run.result["step"]) == (5, "failed", 0)
    assert run.checkpoint("last")["global_step"] == 0


@pytest.mark.parametrize(("setting", "in_a_thread"), [("auto", False), ("true", True), ("false", False)])
def test_without_room_for_a_copy_training_waits(setting, in_a_thread, run, at_step_4, monkeypatch, caplog):
    threads = []
    monkeypatch.setattr(memory, "available", lambda: 100)
    at_step_4(lambda: threads.append(threading.current_thread()))
    train_with(lambda step: None, run, f"resume.background={setting}")
    assert (threads[0] is not threading.main_thread()) == in_a_thread
    assert caplog.text.count("Training waits for each save") == (setting == "auto")


def test_a_copy_keeps_ties_and_layouts_and_uses_its_memory_again():
    copies, weight = Copies(), torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    state = {"a": weight, "b": [weight.detach(), {1}], "sparse": torch.eye(2).to_sparse()}
    first = copies.of(state, True)
    weight += 1
    state["b"][1].add(2)
    assert torch.equal(first["a"] + 1, weight) and first["b"][0] is first["a"] and first["b"][1] == {1}
    assert copies.of(state, True)["a"] is first["a"] and torch.equal(first["a"], weight)
    assert first["a"].stride() == weight.stride()


def test_a_hook_whose_writes_are_thrown_away_does_not_take_a_checkpoint_with_it(tmp_path):
    with throwing_writes_away():
        (thread := threading.Thread(target=store.write, args=(tmp_path / "a.ckpt", {"a": 1}))).start()
        thread.join()
    assert store.read(tmp_path / "a.ckpt") == {"a": 1}


def test_rank_zero_sends_a_checkpoint_to_the_others():
    assert on_ranks(2, collectives.compare_a_broadcast) == [0, 1]
