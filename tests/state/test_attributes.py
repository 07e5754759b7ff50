"""Long attributes."""

import collections

import numpy as np
import pytest
import torch
from toy import stateful

from samestep.resume.values import Decoder, encode
from samestep.system.digests import mark

pytestmark = pytest.mark.filterwarnings("ignore")

LONG = 30_000


class Tables(stateful.Plain):
    """Steps change one entry of each of its tables, and a hook one of its data set's."""

    def __init__(self):
        super().__init__()
        self.scales, self.seen = [1.0] * LONG, set(range(LONG))
        self.counts = collections.Counter({("a", number): 0 for number in range(LONG)})
        self.rows = [["hits", 0] for _ in range(LONG)]
        self.points = stateful.points(12)
        self.points.flags = [False] * LONG

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.points, 4)

    def training_step(self, batch, batch_idx):
        self.scales[1] *= 0.9
        self.counts["a", 1] += 1
        self.rows[1][1] += 1
        self.seen ^= {max(self.seen), max(self.seen) + 1}
        extra = self.counts["a", 1] + self.rows[1][1] + max(self.seen) - LONG + self.points.flags[1]
        return self.loss(*batch) * self.scales[1] * extra

    def on_train_epoch_end(self):
        self.points.flags[1] = True


@pytest.mark.slow
def test_one_changed_entry_is_kept(tmp_path):
    assert stateful.fit(Tables, tmp_path, "train after 4", max_epochs=2) == 143
    assert stateful.fit(Tables, tmp_path, max_epochs=2) == stateful.fit(Tables, max_epochs=2)


def test_so_is_one_of_a_large_tensor():
    table = torch.zeros(2**24 + 1, dtype=torch.uint8)
    before = mark({"table": table})
    table[1] = 1
    assert mark({"table": table}) != before


def test_equal_values_have_one_mark_also_if_they_hold_themselves():
    circle, meter = [1], stateful.Meter()
    circle.append(circle)
    meter.own = meter
    assert mark(circle) == mark(circle) and mark([meter]) == mark([meter])
    assert mark(["ab", "ab"]) == mark(["ab", "".join("ab")]) != mark(["a", "bab"])


@pytest.mark.parametrize(
    "some",
    [
        [1, -2],
        [2**70, 1],
        [np.float32(0.1)],
        [-0.0, float("nan"), 1e-320],
        [1, 1.0, True, None, "ß\0", float("inf")],
        ["\ud83d\ude00"],
        [(1, "a"), (2, "b")],
        [[1, (2.0, 3)]],
        [(), (1,)],
        [b"a"],
    ],
    ids=ascii,
)
def test_a_long_container_comes_back_as_it_was(some, tmp_path):
    value = [some * 10_001, dict(enumerate(some * 10_001))]
    torch.save(encode(value), tmp_path / "value")
    back = Decoder(torch.device("cpu")).decode(torch.load(tmp_path / "value", weights_only=True))
    assert mark(back) == mark(value)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_transformer_gives_its_hidden_states_after_a_resume(devices, train, tmp_path, caplog):
    settings = ("dataset=bert", "model._target_=toy.third_party.Distilled", f"virtual_devices={devices}")
    train(*settings, dir=tmp_path / "run", stop_at="train after 2")
    resumed = train(*settings, dir=tmp_path / "run")
    assert resumed.result["weights_sha256"] == train(*settings).result["weights_sha256"]
    if devices > 1:
        assert (
            resumed.result["weights_sha256"] == train(*settings, "trainer.devices=2").result["weights_sha256"]
        )
    assert "A step has added" not in caplog.text
