"""A class keeps its state in the same way wherever its code lies."""

import importlib
import logging
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from toy import stateful
from tqdm import tqdm

import samestep.callbacks
from samestep.resume.state import TrainingState
from samestep.resume.values import Decoder, NotPlain, encode
from samestep.state.attributes import restore_model
from samestep.state.slots import Slots
from samestep.strategy.parts import Parts

pytestmark = pytest.mark.filterwarnings("ignore")

CODE = """
import torch

class Tally:
    def __init__(self):
        self.count = 0

class Slowing(torch.optim.SGD):
    count = 0

    def step(self, closure):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        return super().step(closure)
"""


@pytest.fixture(params=["project", "site-packages", "samestep.callbacks"])
def lab(request, tmp_path, monkeypatch):
    """The module that holds `CODE`."""
    if request.param == "samestep.callbacks":
        added = {"__name__": request.param}
        exec(CODE, added)
        for name in ("Tally", "Slowing"):
            monkeypatch.setattr(samestep.callbacks, name, added[name], raising=False)
        yield samestep.callbacks
        return
    package = tmp_path / request.param / "mylab"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(CODE)
    monkeypatch.syspath_prepend(package.parent)
    yield importlib.import_module("mylab")
    del sys.modules["mylab"]


def counting(lab):
    class Counting(stateful.Plain):
        def __init__(self):
            super().__init__()
            self.tally, self.earlier = lab.Tally(), []

        def training_step(self, batch, batch_idx):
            self.tally.count += 1
            return self.loss(*batch) / (self.tally.count + sum(each.count for each in self.earlier))

        def on_train_epoch_end(self):
            self.earlier.append(lab.Tally())
            self.earlier[-1].count = self.tally.count

        def configure_optimizers(self):
            return lab.Slowing(self.parameters())

    return Counting


@pytest.mark.slow
def test_a_checkpoint_keeps_it(lab, tmp_path):
    assert stateful.fit(counting(lab), tmp_path / "run", "train after 5") == 143
    (path,) = (tmp_path / "run").rglob("last.ckpt")
    (saved,) = TrainingState.of(torch.load(path, weights_only=True)).by_rank["attributes"]
    assert saved["model.tally.count"]["value"] == saved["optimizer 0.count"]["value"] == 5
    assert stateful.fit(counting(lab), tmp_path / "run") == stateful.fit(counting(lab))


def test_each_virtual_device_has_its_own(lab):
    seen = []

    class Watching(counting(lab)):
        def training_step(self, batch, batch_idx):
            seen.append(self.tally.count)
            return super().training_step(batch, batch_idx)

    stateful.fit(Watching, virtual_devices=2, size=16, max_epochs=1)
    assert seen == [0, 0, 1, 1]


def test_a_checkpoint_may_name_an_object_by_any_of_its_paths(lab):
    model = stateful.Plain()
    model.outer, model.listed = lab.Tally(), {"a": [lab.Tally()]}
    model.outer.inner = model.inner = lab.Tally()
    paths = {"model.inner.count": 3, "model.listed['a'][0].count": 4, "model.listed['b'][0].count": 5}
    restore_model(model, {path: {"value": value, "in place": False} for path, value in paths.items()})
    assert (model.outer.count, model.inner.count, model.listed["a"][0].count) == (0, 3, 4)


def test_tables_configs_and_loggers_are_not_searched():
    model = stateful.Plain()
    bare = Slots(model).owners.keys(), Parts(model).owners.keys()
    model.table, model.picture = pd.DataFrame({"a": np.arange(3)}), Image.new("L", (2, 2))
    model.config, model.bar = OmegaConf.create({"a": {"b": 1}}), tqdm(disable=True)
    model.text_log, model.stream = logging.getLogger("mine"), samestep.Stream.__new__(samestep.Stream)
    assert (Slots(model).owners.keys(), Parts(model).owners.keys()) == bare


class Closing:
    closed = 0

    def __del__(self):
        Closing.closed += 1


class Slotted(stateful.Meter):
    __slots__ = ("hidden",)


def test_an_object_that_is_more_than_its_attributes_is_neither_saved_nor_made():
    with pytest.raises(NotPlain):
        encode(Slotted())
    record = ["record", __name__, "Closing", encode({"a": 1})]
    assert Decoder(torch.device("cpu")).decode(record) == {"a": 1} and Closing.closed == 0
