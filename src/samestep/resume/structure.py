"""What a `state_dict` takes for granted and a hook may change: layers, frozen parameters and parameter groups."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from samestep.resume import internals
from samestep.system import dtensors


@dataclass
class Structure:
    """Part of the training state, so its field names are part of the checkpoint format."""

    layers: dict[str, str] = field(default_factory=dict)
    """The type of each."""
    buffers: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    groups: list[list[list[str]]] = field(default_factory=list)
    """For each optimiser, the parameters of its groups. One that is not the model's has no name."""

    @classmethod
    def of(cls, trainer: Trainer) -> "Structure":
        model = trainer.lightning_module
        names = {parameter: name for name, parameter in model.named_parameters()}
        return cls(
            {name: _type_of(layer) for name, layer in model.named_modules()},
            [name for name, _ in model.named_buffers()],
            [name for parameter, name in names.items() if not parameter.requires_grad],
            [
                [
                    [names.get(parameter, "") for parameter in group["params"]]
                    for group in optimizer.param_groups
                ]
                for optimizer in trainer.optimizers
            ],
        )

    def shape_model(self, model: nn.Module, weights: dict[str, Any]) -> None:
        """Freeze what was frozen, and give each tensor the shape that it has in `weights`."""
        layers = dict(model.named_modules())
        for name in self.buffers:
            prefix, _, own = name.rpartition(".")
            if name in weights and prefix in layers and getattr(layers[prefix], own, None) is None:
                vars(layers[prefix]).pop(own, None)
                layers[prefix].register_buffer(own, weights[name].to(model.device, copy=True))
        for name, buffer in model.named_buffers():
            if name in weights and not nn.parameter.is_lazy(buffer) and buffer.shape != weights[name].shape:
                prefix, _, own = name.rpartition(".")
                setattr(layers[prefix], own, weights[name].to(buffer.device, copy=True))
        frozen = set(self.frozen)
        for name, parameter in model.named_parameters():
            if name.rpartition(".")[0] in self.layers and not nn.parameter.is_lazy(parameter):
                parameter.requires_grad_(name not in frozen)

    def shape_optimizers(self, trainer: Trainer) -> None:
        """Give them their groups. The groups' options come with the optimisers' states."""
        parameters, now = dict(trainer.lightning_module.named_parameters()), Structure.of(trainer).groups
        for optimizer, saved, current in zip(trainer.optimizers, self.groups, now, strict=False):
            if saved != current and all(name in parameters for group in saved for name in group):
                optimizer.param_groups[:] = [
                    optimizer.defaults | {"params": [parameters[name] for name in group]} for group in saved
                ]


def parameters(fit: Trainer | nn.Module) -> dict[str, Tensor]:
    """By name: the model's, and any others that an optimiser steps."""
    if isinstance(fit, nn.Module):
        return dict(fit.named_parameters())
    named = parameters(fit.lightning_module)
    known = set(named.values())
    groups = [group for optimizer in fit.optimizers for group in optimizer.param_groups]
    others = [parameter for group in groups for parameter in group["params"] if parameter not in known]
    return named | {f"other {number}": parameter for number, parameter in enumerate(others)}


def parts(trainer: Trainer) -> dict[str, object]:
    """The objects of which the model and its optimisers are made. A hook that swaps one changes this."""
    model, found = trainer.lightning_module, dict[str, object]()
    for name, layer in model.named_modules():
        found[f"model.{name}"] = layer
        found |= {f"model.{name} {key}": hook for key, hook in internals.hooks_of(layer).items()}
    found |= {f"model.{name}": parameter for name, parameter in model.named_parameters()}
    for number, optimizer in enumerate(trainer.optimizers):
        found[f"optimizer {number}"] = optimizer
        found[f"optimizer {number}'s groups"] = str(
            [len(group["params"]) for group in optimizer.param_groups]
        )
    for number, config in enumerate(trainer.lr_scheduler_configs):
        found[f"scheduler {number}"] = config.scheduler
    return found


def differences(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    def same(old: object, new: object) -> bool:
        return old is new or (isinstance(old, str) and isinstance(new, str) and old == new)

    return [name for name in {**before, **after} if not same(before.get(name), after.get(name))]


def made(state_dict: dict[str, Tensor]) -> list[str]:
    """The names that have a value. A lazy layer's have none before its first batch."""
    return [name for name, value in state_dict.items() if not torch.nn.parameter.is_lazy(value)]


def load_what_fits(model: nn.Module, weights: dict[str, Tensor]) -> None:
    own = model.state_dict()
    shapes = {name: own[name].shape for name in made(own) if torch.is_tensor(own[name])}
    fitting = {name: each for name, each in weights.items() if name in shapes and each.shape == shapes[name]}
    if fitting:
        model.load_state_dict(fitting, strict=False)


def shares_memory(one: object, other: object) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)) or one.layout != torch.strided:
        return not isinstance(one, Tensor) or one.layout != torch.strided
    one, other = dtensors.local(one), dtensors.local(other)
    return (one.data_ptr(), one.shape, one.dtype) == (other.data_ptr(), other.shape, other.dtype)


def _type_of(layer: nn.Module) -> str:
    return (getattr(layer, "cls_to_become", None) or type(layer)).__name__.removeprefix("FSDP")
