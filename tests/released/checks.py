"""What must hold of a run that a release has left behind."""

import re
from dataclasses import replace

import pytest
import torch
import toy
from harness import ROOT, execute, job
from pytorch_lightning import Callback

from samestep.resume import store
from samestep.system import dtensors
from samestep.system.digests import digest

OTHER_NOISE = "other random numbers than before"


def need_packages_in(text):
    for package in re.findall(r"samestep\.(?:tasks\.\w+|federated)", text):
        if not (ROOT / "src" / package.replace(".", "/")).exists():
            pytest.skip(f"{package} has been deleted")


def continued(overrides, path, notes):
    """Runs the command. Before its first batch, it must have all that the checkpoint at `path` holds."""
    is_study = "federation=" in " ".join(overrides)
    result = execute(replace(job(*overrides), probes=[toy.Events(), witness(store.read(path), is_study)]))
    assert notes("witnessed")
    return result


def witness(checkpoint, is_study):
    return (_StudyWitness if is_study else _Witness)(checkpoint)


class _Witness(Callback):
    def __init__(self, checkpoint):
        self._waiting = iter([checkpoint])  # a checkpoint keeps no iterator

    def __reduce__(self):
        return type(self), (next(self._waiting),)

    def on_train_batch_start(self, trainer, module, *_):
        if not trainer.sanity_checking and (saved := next(self._waiting, None)):
            self.compare(trainer, module, saved)
            toy.note("witnessed", trainer.global_step)

    on_validation_start = on_train_batch_start

    def compare(self, trainer, module, saved):
        def assert_equal(ours, theirs):
            ours = {name: dtensors.whole(value) for name, value in ours.items()}
            torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=0)

        assert trainer.global_step == saved["global_step"]
        assert_equal(module.state_dict(), saved["samestep"].get("weights") or saved["state_dict"])
        for optimizer, state in zip(trainer.optimizers, saved["optimizer_states"], strict=True):
            assert optimizer.state_dict()["state"].keys() == state["state"].keys()
            for number, own in optimizer.state_dict()["state"].items():
                assert_equal(own, state["state"][number])
        schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        assert schedulers == saved["lr_schedulers"]
        callbacks = {each.state_key: each.state_dict() for each in trainer.callbacks if each.state_dict()}
        assert digest(callbacks, whole=True) == digest(saved["callbacks"], whole=True)
        assert getattr(module, "steps", trainer.global_step) == trainer.global_step


class _StudyWitness(_Witness):
    def compare(self, trainer, module, saved):
        """The round's first client has the server's weights."""
        shared = {name: module.state_dict()[name] for name in saved["state_dict"]}
        torch.testing.assert_close(shared, dict(saved["state_dict"]), rtol=0, atol=0)


def numbers(rows):
    return [{key: float(value) for key, value in row.items()} for row in rows]


def assert_same_course(run, trace, rows, steps=None):
    """The same batches throughout, and up to another processor's rounding the same losses for so many `steps`."""
    assert [line | {"loss": 0} for line in run.trace] == [line | {"loss": 0} for line in trace]
    losses = [line["loss"] for line in trace if steps is None or line["step"] < steps]
    assert [line["loss"] for line in run.trace[: len(losses)]] == pytest.approx(losses, abs=1e-8)
    count = sum(steps is None or int(row["step"]) < steps for row in rows)
    assert numbers(run.rows[:count]) == [pytest.approx(row, abs=1e-8) for row in numbers(rows[:count])]
