"""A task that scores text, boxes, and tensors whose width varies."""

import hashlib

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.nn.utils.rnn import pad_sequence

import toy


def about(image, label):
    """Of one sample. Some have no box."""
    boxes = image.flatten()[:8].view(2, 4)[: label % 3]
    return {"text": f"é{label}\n", "found": {"boxes": boxes, "names": ["a"] * len(boxes)}, "size": label / 2}


def checksum(*values):
    return int(hashlib.sha256(repr(values).encode()).hexdigest()[:8], 16)


class Describing(toy.Net):
    def evaluate(self, batch):
        samples = list(map(about, batch["image"], batch["label"].tolist()))
        tokens = pad_sequence([torch.ones(1 + each) for each in batch["label"]], batch_first=True)
        outputs = {name: [each[name] for each in samples] for name in samples[0]}
        return super().evaluate(batch) | outputs | {"tokens": tokens, "label": batch["label"].numpy()}

    def score(self, outputs, dataset):
        lengths = [int(row.sum()) for row in outputs["tokens"]]
        seen = checksum(outputs["text"], outputs["found"], lengths, outputs["label"].tolist())
        return super().score(outputs, dataset) | {"seen": seen}


class Drawing(toy.Net):
    """Its pictures and texts change all that its loss depends on, but for the weights."""

    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.register_buffer("shift", torch.zeros(()))
        self.own, self.calls, self.seen = torch.Generator().manual_seed(0), 0, []

    def loss(self, batch):
        noise = self.shift + self.calls + len(self.seen)
        return super().loss(batch | {"image": batch["image"] + noise})

    def on_train_epoch_end(self):
        self.head.bias.data += torch.rand(()) + torch.rand((), generator=self.own)

    def pictures(self, outputs, dataset):
        (figure := Figure(figsize=(3, 2))).add_subplot().plot(outputs["loss"])
        return {"<b>Losses": figure, "Mean": f"{outputs['loss'].double().mean().item()} of {len(dataset)}"}

    def texts(self):
        self.shift += torch.rand((), generator=self.own) + torch.rand(())
        self.calls += 1
        self.seen.append(1)
        return {"Bias": f"<i>{self.head.bias.sum().item()}"}


class Wrong(toy.Net):
    def __init__(self, num_classes, width, how):
        super().__init__(num_classes, width)
        self.how = how

    def evaluate(self, batch):
        loss = super().evaluate(batch)["loss"]
        return {
            "bare": loss,
            "mean": {"loss": loss.mean()},
            "short": {"loss": loss, "text": ["a"] * (len(loss) - 1)},
            "letters": {"loss": loss, "text": "a" * len(loss)},
            "object": {"loss": loss, "seen": [np.random.default_rng()] * len(loss)},
            "sometimes": {"loss": loss} | ({"more": loss} if len(loss) == 5 else {}),
            "squeezed": {"loss": loss, "more": loss[:, None] if len(loss) == 5 else loss},
        }[self.how]
