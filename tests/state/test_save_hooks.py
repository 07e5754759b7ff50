"""An `on_save_checkpoint` that changes the weights in place."""

import pytest
import torch
from harness import on_ranks
from torch.nn.utils import prune
from toy import optimizers, stateful

from samestep.resume.state import TrainingState

pytestmark = pytest.mark.filterwarnings("ignore")

MOMENTS = ["train after 1", "validating after 3", "train after 5", "epoch after 6", "train after 8"]


def last(folder):
    return torch.load(next(folder.rglob("last.ckpt")))


@pytest.mark.slow
@pytest.mark.parametrize("virtual_devices", [None, 2])
@pytest.mark.parametrize("kind", [optimizers.SavingInEval, optimizers.SavingAndBack])
def test_a_save_leaves_no_trace(kind, virtual_devices, tmp_path):
    options = {"virtual_devices": virtual_devices, "size": 12 * (virtual_devices or 1)}
    reference, resumed = stateful.stopped_again_and_again(kind, tmp_path, MOMENTS, options)
    assert resumed == reference == stateful.fit(optimizers.NeverSaving, **options)


@pytest.mark.slow
def test_nor_does_it_in_a_callback(tmp_path):
    options = {"callbacks": lambda: [optimizers.SwappingAverage()]}
    reference, resumed = stateful.stopped_again_and_again(stateful.Plain, tmp_path, MOMENTS, options)
    assert resumed == reference == stateful.fit(stateful.Plain)
    assert last(tmp_path)["state_dict"]["head.bias"].tolist() != resumed["weights"]["head.bias"]


@pytest.mark.parametrize("kind", [optimizers.SavingInEval, optimizers.SavingAndBack])
def test_the_checkpoint_has_the_weights_that_the_hook_wanted(kind, tmp_path):
    assert stateful.fit(kind, tmp_path, "train after 5") == 143
    checkpoint = last(tmp_path)
    trained = TrainingState.of(checkpoint).weights["head.bias"]
    z = checkpoint["optimizer_states"][0]["state"][5]["z"]
    assert not torch.equal(z, trained)
    assert torch.equal(checkpoint["state_dict"]["head.bias"], trained.lerp(z, 1 - 1 / 0.9))


@pytest.mark.slow
def test_a_hook_may_make_its_pruning_permanent_and_clear_the_gradients(tmp_path):
    class Pruned(stateful.Plain):
        def __init__(self):
            super().__init__()
            prune.l1_unstructured(self.head, "weight", 0.5)

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            if batch_idx == 1:
                optimizer.zero_grad()

    class Tidying(Pruned):
        def on_save_checkpoint(self, checkpoint):
            self.zero_grad()
            prune.remove(self.head, "weight")
            checkpoint["state_dict"] = self.state_dict()

    reference, resumed = stateful.stopped_again_and_again(Tidying, tmp_path, MOMENTS[:3], {})
    assert resumed == reference == stateful.fit(Pruned)
    assert "head.weight" in last(tmp_path)["state_dict"]


def test_a_hook_that_only_reads_costs_no_second_weights_and_keeps_its_entries(tmp_path):
    class Reading(stateful.Plain):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["optimizer_states"][0]["norm"] = float(self.head.weight.detach().cpu().numpy().sum())

    assert stateful.fit(Reading, tmp_path) == stateful.fit(stateful.Plain)
    assert not TrainingState.of(last(tmp_path)).weights and "norm" in last(tmp_path)["optimizer_states"][0]


@pytest.mark.slow
def test_nor_does_it_on_two_ranks(tmp_path):
    reference, resumed = on_ranks(
        2, stateful.stopped_again_and_again, optimizers.SavingInEval, tmp_path, MOMENTS, {"size": 24}
    )
    assert (
        resumed
        == reference
        == on_ranks(2, stateful.fit_with, optimizers.NeverSaving, None, None, {"size": 24})
    )
