"""Virtual devices against independent answers, at precision 64."""

from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_equivalent, on_ranks
from toy import scripts

from samestep.strategy import recompute

EXACT = {"precision": 64, "shuffle": False}


def assert_same_weights(ours, theirs, about=""):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=1e-10, err_msg=f"{about} {name}")


@pytest.mark.parametrize("kind", [scripts.Normalised, pytest.param(scripts.Taught, marks=pytest.mark.slow)])
def test_four_on_one_device_are_stock_ddp_on_four(kind):
    ours = scripts.fit(kind, 4, size=36, **EXACT)["weights"]
    assert_same_weights(ours, on_ranks(4, scripts.fit_stock, kind, 3, 36))


@pytest.mark.parametrize(
    "name",
    [
        "Quiet",
        "OneMean",
        "UsedMean",
        "SometimesUsedMean",
        "GlobalContrast",
        "LocalContrast",
        "Chained",
        "Aliased",
    ],
)
@pytest.mark.parametrize("size", [38, 43], ids=["fewer rows than devices", "uneven"])
def test_with_mean_and_gather_they_are_the_whole_batch(name, size):
    """Here the loss is called outside any step, where `mean` and `gather` do nothing, in a plain loop."""
    ours = scripts.fit(getattr(scripts, name), 4, size=size, **EXACT)
    scripts.pl.seed_everything(0, verbose=False)
    model, losses = getattr(scripts, name)().double(), []
    model.log = lambda *_: None
    optimizer, (inputs, labels) = model.configure_optimizers(), scripts.points(size).tensors
    for x, y in 2 * list(zip(inputs.double().split(12), labels.split(12), strict=True)):
        optimizer.zero_grad()
        losses.append(model.loss(x, y))
        losses[-1].backward()
        optimizer.step()
    assert_same_weights(ours["weights"], {key: value.tolist() for key, value in model.state_dict().items()})
    steps = [each for each in ours["metrics"] if "returned" in each]
    expected = pytest.approx([loss.item() for loss in losses], abs=1e-10)
    assert [each["returned"] for each in steps] == expected
    logged = [
        after
        for before, after in zip(ours["metrics"], ours["metrics"][1:], strict=False)
        if "returned" in before
    ]
    assert [float(each["loss_step"]) for each in logged] == expected
    if name == "UsedMean":
        assert [np.log(float(each["perplexity"])) for each in logged] == expected


@pytest.mark.parametrize("kind", [scripts.Quiet, scripts.Reading])
def test_what_validation_logs_covers_each_row_once(kind):
    result = scripts.fit(kind, 5, **EXACT)
    model, (inputs, labels) = scripts.Quiet().double(), scripts.points(17, 1).tensors
    model.load_state_dict(
        {name: torch.tensor(value, dtype=torch.float64) for name, value in result["weights"].items()}
    )
    logged = {name: float(value) for name, value in result["metrics"][-1].items()}
    assert logged["val"] == pytest.approx(F.cross_entropy(model(inputs.double()), labels).item(), abs=1e-10)
    expected = (
        {"seen": 17, "one": 1, "largest": inputs.max().item()} if kind is scripts.Quiet else {"count": 17}
    )
    assert logged.items() >= expected.items()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["max_size", "max_size_cycle"])
def test_each_sources_plain_mean_is_that_of_its_whole_batch(mode, train):
    settings = (
        "dataset=toys",
        f"combine={mode}",
        "trainer.precision=64",
        "model._target_=toy.broken.Noiseless",
    )
    assert_equivalent(train(*settings, "virtual_devices=4"), train(*settings))


@pytest.mark.slow
def test_another_callback_changes_no_hooks_random_numbers():
    assert scripts.fit(scripts.Mixing, 2, callbacks=[scripts.pl.Callback()]) == scripts.fit(scripts.Mixing, 2)


@pytest.mark.parametrize("name", ["Quiet", "OneMean", "GlobalContrast", "LocalContrast"])
def test_each_turn_runs_once(name):
    calls = []

    class Counted(getattr(scripts, name)):
        def training_step(self, batch, batch_idx):
            calls.append(len(batch[0]))
            return super().training_step(batch, batch_idx)

    scripts.fit(Counted, 4, size=10, max_epochs=1)
    assert calls == [3, 2, 3, 2]


@pytest.mark.slow
def test_a_turn_that_is_run_again_leaves_nothing_behind(monkeypatch):
    class Collecting(scripts.StatefulGathering):
        def __init__(self):
            super().__init__()
            self.seen, self.by_name = [], defaultdict(list)

        def loss(self, x, y):
            self.seen.append(len(x))
            self.by_name["rows"].append(len(x))
            return super().loss(x, y)

        def on_train_batch_end(self, *_):
            assert self.by_name == {"rows": self.seen}
            found.append(
                (self.steps, len(self.queue), sum(self.seen), int(self.accuracy.tp + self.accuracy.fn))
            )

    found = []
    monkeypatch.setattr(recompute, "is_short", lambda *_: True)
    scripts.fit(Collecting, 4, size=24, max_epochs=1)
    assert found == [(1, 2, 12, 12), (2, 3, 24, 24)]


def test_hooks_run_once_per_step_and_a_change_to_the_batch_reaches_every_turn():
    calls, sums = [], []
    hooks = "on_train_batch_start on_before_zero_grad on_before_backward on_after_backward on_before_optimizer_step"
    hooks += " on_train_batch_end on_validation_batch_start on_validation_batch_end"
    counter = type(
        "Counter",
        (scripts.pl.Callback,),
        {name: lambda *_, name=name: calls.append(name) for name in hooks.split()},
    )

    class Blanked(scripts.Quiet):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0] = torch.zeros_like(batch[0])

        def loss(self, x, y):
            sums.append(x.abs().sum().item())
            return super().loss(x, y)

    scripts.fit(Blanked, 6, size=18, callbacks=[counter()], max_epochs=1, num_sanity_val_steps=0)
    assert calls == hooks.split() and sums == [0] * 6
