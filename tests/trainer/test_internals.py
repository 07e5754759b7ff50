"""Alarms for a Lightning that has changed what `resume/internals/` replaces.

Assigning over a method that no longer exists fails silently. What that module only reads fails loudly, and the
every-step tests check what it does with the loops.
"""

import inspect
import signal

import pytest
import torch
import toy
from pytorch_lightning import Trainer
from pytorch_lightning.loops import (
    _AutomaticOptimization,
    _EvaluationLoop,
    _ManualOptimization,
    _PredictionLoop,
)
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector
from pytorch_lightning.trainer.connectors.data_connector import (
    _get_distributed_sampler,
    _process_dataloader,
    _request_dataloader,
)
from pytorch_lightning.trainer.states import RunningStage
from pytorch_lightning.utilities import CombinedLoader, rank_zero_only
from torch.utils.data import DataLoader
from toy import scripts

from samestep.data.internals import is_for_prediction
from samestep.state.internals import checkpoints
from samestep.system import signals
from samestep.trainer import internals


@pytest.mark.parametrize(
    ("caller", "use"),
    [
        (Trainer._run, "self._signal_connector.register_signal_handlers()"),
        (Trainer._run, "self._checkpoint_connector._restore_modules_and_callbacks("),
        (Trainer._run_stage, "self.fit_loop.run()"),
        (Trainer._fit_impl, "_checkpoint_connector._select_ckpt_path("),
        (_CheckpointConnector._select_ckpt_path, "self._parse_ckpt_path("),
        (_CheckpointConnector._restore_modules_and_callbacks, "self.resume_start("),
        (_request_dataloader, "data_source.dataloader()"),
        (_process_dataloader, "_data_connector._prepare_dataloader("),
        (_AutomaticOptimization._make_step_fn, "self._training_step"),
        (_ManualOptimization.on_run_start, "= self._on_after_step"),
        (_EvaluationLoop.on_run_end, "self._on_evaluation_end()"),
        (_PredictionLoop._predict_step, "self._store_data_for_prediction_writer("),
        (DDPStrategy._setup_model, "**self._ddp_kwargs"),
    ],
)
def test_lightning_still_uses_what_is_replaced(caller, use):
    assert use in inspect.getsource(caller)


def test_lightning_still_reads_the_rank_that_is_set():
    calls = []
    for rank in (1, 0):
        internals.set_rank(rank)
        rank_zero_only(calls.append)(rank)
    assert calls == [0]


def test_lightning_still_marks_prediction_by_its_sampler():
    modes = (RunningStage.PREDICTING, RunningStage.TESTING)
    samplers = [
        _get_distributed_sampler(DataLoader(range(4)), False, 0, mode, num_replicas=2, rank=0)
        for mode in modes
    ]
    assert list(map(is_for_prediction, samplers)) == [True, False]


def test_what_is_only_read_is_still_there():
    assert internals.mode_of(CombinedLoader([[0]], "max_size")) == "max_size"
    both = [Trainer(use_distributed_sampler=split, logger=False) for split in (True, False)]
    assert list(map(internals.splits_batches, both)) == [True, False]


def test_lightning_installs_no_signal_handler(train, monkeypatch):
    handlers = set()
    monkeypatch.setattr(
        toy.Net, "on_train_batch_start", lambda *_: handlers.add(signal.getsignal(signal.SIGTERM))
    )
    train("dataset=toy")
    assert handlers == {signals._note}


def test_lightnings_own_entry_restores_an_optimiser():
    def trained(steps):
        trainer = scripts.trainer_for(model := scripts.Quiet(), max_steps=steps, limit_val_batches=0)
        trainer.fit(model, DataLoader(scripts.points(8), 2))
        return trainer

    saved, trainer = checkpoints.dump(trained(3)), trained(1)
    checkpoints.restore_optimizers(trainer, saved)
    restored = checkpoints.dump(trainer)
    torch.testing.assert_close(
        *(each["optimizer_states"][0]["state"] for each in (restored, saved)), rtol=0, atol=0
    )
