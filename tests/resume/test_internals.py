"""Alarms for a Lightning that has changed what `resume/internals.py` replaces.

Assigning over a method that no longer exists fails silently. What that module only reads fails loudly, and the
every-step tests check what it does with the loops.
"""

import inspect
import signal

import pytest
import toy
from pytorch_lightning import Trainer
from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.strategies import DDPStrategy

from samestep.resume import signals


@pytest.mark.parametrize(
    ("caller", "use"),
    [
        (Trainer._run, "self._signal_connector.register_signal_handlers()"),
        (_TrainingEpochLoop.advance, "self._broadcast_sigterm_tensor()"),
        (_TrainingEpochLoop.run, "self.on_run_start(data_fetcher)"),
        (_TrainingEpochLoop.on_advance_end, "self._skip_next_val"),
        (DDPStrategy._setup_model, "**self._ddp_kwargs"),
    ],
)
def test_lightning_still_uses_what_is_replaced(caller, use):
    assert use in inspect.getsource(caller)


def test_lightning_installs_no_signal_handler(train, monkeypatch):
    handlers = set()
    monkeypatch.setattr(
        toy.Net, "on_train_batch_start", lambda *_: handlers.add(signal.getsignal(signal.SIGTERM))
    )
    train("dataset=toy")
    assert handlers == {signals._note}
