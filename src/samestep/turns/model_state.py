"""What a forward pass may change in a model, kept so that the next turn can start from the same state."""

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from samestep.elastic import messages
from samestep.elastic.ranks import Ranks
from samestep.turns import internals


class ModelState:
    """The buffers and attributes that each device would have for itself under DDP, as they are now."""

    def __init__(self, layers: list[nn.Module], frozen: list[Tensor]) -> None:
        layers = [layer for layer in layers if not isinstance(layer, Metric)]
        buffers = [internals.buffers_of(layer) for layer in layers]
        self._dicts = [(live, dict(live)) for live in (*map(vars, layers), *buffers)]
        tensors = {id(each): each for own in buffers for each in own.values() if each is not None}
        self._tensors = [each for each in (*tensors.values(), *frozen) if _writable(each)]
        self._values = [torch.empty_like(each) for each in self._tensors]
        internals.copy_all(self._values, self._tensors)

    def restore(self) -> None:
        for live, kept in self._dicts:
            live.update(kept)
            for name in live.keys() - kept.keys():
                del live[name]
        internals.copy_all(self._tensors, self._values)


class Collected:
    """What a model collects over all turns: its torchmetrics objects, and the lists to which it appends."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._metrics = [(each, dict(vars(each))) for each in layers if isinstance(each, Metric)]
        for metric, kept in self._metrics:
            kept |= {
                name: value.clone() for name, value in metric.metric_state.items() if torch.is_tensor(value)
            }
        self._lists = [
            (layer, value, len(value))
            for layer in layers
            for value in vars(layer).values()
            if type(value) is list
        ]

    def restore(self, metrics_only: bool = False) -> None:
        for metric, kept in self._metrics:
            vars(metric).update(
                {name: each.clone() if torch.is_tensor(each) else each for name, each in kept.items()}
            )
        for layer, values, length in self._lists:
            if isinstance(layer, Metric) or not metrics_only:
                del values[length:]


class MetricSums:
    """torchmetrics' sums of floats, which would round by how the turns are dealt.

    Each turn adds to zero. Rank zero then adds up all virtual devices' in order, and the others keep their zero.
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        self.layers = layers
        self._before = self.take()

    def take(self) -> dict[tuple[int, str], Tensor]:
        """The sums so far, which start again from zero."""
        sums = {}
        for number, layer in enumerate(self.layers):
            for name in internals.float_sums(layer) if isinstance(layer, Metric) else ():
                sums[number, name] = getattr(layer, name)
                setattr(layer, name, torch.zeros_like(sums[number, name]))
        return sums

    def finish(self, by_device: list[dict[tuple[int, str], Tensor]], rank: int) -> None:
        totals = dict(self._before)
        for sums in by_device if rank == 0 else ():
            totals |= {key: totals[key] + value if key in totals else value for key, value in sums.items()}
        for (number, name), total in totals.items():
            setattr(self.layers[number], name, total)


def teacher_of(model: nn.Module) -> list[Tensor]:
    """The frozen parameters, if they might be a moving average that the step updates, as in MoCo and BYOL.

    Far more of them than are trained are a backbone, which is not worth a copy.
    """
    frozen: list[Tensor] = [each for each in model.parameters() if not each.requires_grad]
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    return frozen if sum(each.numel() for each in frozen) <= 2 * trained else []


def broadcast_buffers(layers: list[nn.Module], ranks: Ranks, device: torch.device) -> None:
    """Give all ranks the saved buffers of rank zero, which are those of the first virtual device."""
    buffers = {
        (number, name): getattr(layer, name)
        for number, layer in enumerate(layers)
        for name in internals.saved_buffers(layer)
        if _writable(getattr(layer, name))
    }
    theirs = messages.broadcast(ranks, buffers, device)
    fitting = [key for key in theirs if key in buffers and buffers[key].shape == theirs[key].shape]
    internals.copy_all([buffers[key] for key in fitting], [theirs[key] for key in fitting])
    for number, name in theirs.keys() - fitting:
        setattr(layers[number], name, theirs[number, name].clone())


def _writable(tensor: Tensor) -> bool:
    """Sparse and expanded tensors are not, and so the model does not change them in place either."""
    if tensor.layout != torch.strided or tensor.is_inference():
        return False
    return all(stride or size <= 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
