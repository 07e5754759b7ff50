"""Alarms for a torch that has changed what `data/internals.py` uses."""

import multiprocessing
from collections import OrderedDict

import pytest
from torch import nn
from torch.utils.data import DataLoader

from samestep.data import internals


def test_persistent_workers_are_ended():
    before = set(multiprocessing.active_children())
    loader = DataLoader(range(3), num_workers=1, persistent_workers=True)
    internals.shut_down_workers(loader)  # before it has any
    list(loader)
    (worker,) = set(multiprocessing.active_children()) - before
    internals.shut_down_workers(loader)
    assert not worker.is_alive()


def test_layers_get_their_versions_from_the_copy():
    class Versioned(nn.Module):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *_):
            self.loaded = metadata.get("version")

    layer, copy = Versioned(), OrderedDict()
    internals.copy_layer_versions(layer.state_dict(), copy)
    layer.load_state_dict(copy)
    assert layer.loaded == 7


def test_a_workers_death_raises_in_the_next_wait_and_not_before():
    before = set(multiprocessing.active_children())
    # A batch is larger than a pipe holds, so the worker is killed while it sends one.
    loader = DataLoader(["x" * 2**20] * 9, num_workers=1, persistent_workers=True)
    internals.supervise_waits(batches := iter(loader), lambda: None)
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - before
    worker.kill()
    worker.join()
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        next(batches)
    internals.shut_down_workers(loader, at_once=True)
