"""Other people's constructors, from the config."""

import pytest
import timm
import torch
import torchvision
import toy
from harness import evaluate
from hydra.utils import instantiate as hydras
from torch import nn

from samestep.config.instantiate import Instantiate, instantiate

RESNET = {"_target_": "timm.create_model", "model_name": "test_resnet"}
FACTS = {"num_classes": 5, "vocabulary": ["a"]}


@pytest.mark.parametrize(("given", "classes"), [({}, 5), ({"num_classes": None}, 5), ({"num_classes": 3}, 3)])
def test_facts_reach_a_factory_with_kwargs(given, classes):
    make = Instantiate(FACTS, to_kwargs=True)
    torch.manual_seed(0)
    ours = make("model", RESNET | given)
    torch.manual_seed(0)
    expected = timm.create_model("test_resnet", num_classes=classes)
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert make.taken == ({"num_classes": 5} if classes == 5 else {})


def test_a_constructor_whose_kwargs_refuse_them_is_built_without():
    layers = [{"_target_": "torch.nn.LSTM", "input_size": 2, "hidden_size": 3}, {"_target_": "torch.nn.Tanh"}]
    made = Instantiate(FACTS, to_kwargs=True)("model", {"_target_": "torch.nn.Sequential", "_args_": layers})
    assert str(made) == str(nn.Sequential(nn.LSTM(2, 3), nn.Tanh()))
    with pytest.raises(TypeError, match="hiden_size"):
        Instantiate(FACTS, to_kwargs=True)("model", layers[0] | {"hiden_size": 3})


class Block(nn.Module):
    """It has drawn weights by the time that it refuses a fact."""

    def __init__(self, **kwargs):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2, **kwargs)


def test_a_refusal_leaves_the_initial_weights_as_they_were(monkeypatch, caplog):
    monkeypatch.setattr(toy, "Block", Block, raising=False)
    layers = [{"_target_": "toy.Block"}, {"_target_": "torchmetrics.MeanSquaredError"}]
    torch.manual_seed(0)
    ours = Instantiate(FACTS, to_kwargs=True)("model", {"_target_": "torch.nn.Sequential", "_args_": layers})
    torch.manual_seed(0)
    torch.testing.assert_close(ours.state_dict(), nn.Sequential(Block()).state_dict(), rtol=0, atol=0)
    assert not caplog.messages


def test_a_pretrained_network_keeps_its_classes_with_a_warning(monkeypatch, caplog):
    weights = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: weights)
    node = {"_target_": "torchvision.models.resnet18", "weights": "DEFAULT"}
    assert Instantiate(FACTS, to_kwargs=True)("model.body", node).fc.out_features == 1000
    assert "model.body is built without the data set's num_classes" in caplog.text


class Wrapper(toy.Net):
    """Only its nested factory takes the number of classes."""

    def __init__(self, width, head):
        super().__init__(1, width)
        self.head = head


def make_head(width, **kwargs):
    return nn.Linear(width, kwargs.get("num_classes", 1000))


@pytest.mark.slow
def test_a_checkpoint_keeps_the_facts_that_a_nested_factory_took(train, monkeypatch):
    monkeypatch.setattr(toy, "Net", Wrapper)
    monkeypatch.setattr(toy, "make_head", make_head, raising=False)
    head = "model.head._target_=toy.make_head"
    run = train("dataset=toy", f"+{head}", "+model.head.width=8")
    assert run.weights["head.weight"].shape == (5, 8)
    assert (
        evaluate(f"checkpoint={run.path()}", head)["metrics"]["test/loss"]
        == run.result["metrics"]["test/loss"]
    )


@pytest.mark.parametrize("recursive", [True, False])
def test_recursive_means_what_it_does_in_hydra(recursive):
    inner = {"_target_": "fractions.Fraction", "_args_": [1, 2]}
    node = {
        "_target_": "argparse.Namespace",
        "_recursive_": recursive,
        "_convert_": "all",
        "a": inner,
        "b": [inner],
    }
    assert instantiate("model", node) == hydras(node)
