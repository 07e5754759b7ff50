"""The runs that each release leaves behind in its folder here. Edit none: add new ones."""

import numpy as np
import pytorch_lightning as pl
import torch
import toy
from torch import nn
from torch.utils.data import DataLoader

import samestep

# At precision 64, another processor's rounding stays far below the tests' tolerance.
EXACT = "trainer.precision=64"
PEOPLE = (
    "dataset=pedestrians dataset.identities=[6,3,3] loader.batch_size=16 trainer.max_epochs=3 "
    "model.losses.mlm=1 model.losses.id=1 model.width=4 model.image_width=4 model.head_width=4 model.layers=1 "
    "model.vocabulary_size=32"
)
FLOW = "dataset=traffic_file dataset.path=flow.csv model.width=2 model.layers=1 loader.batch_size=16"
RUNS = {
    "retrieval": PEOPLE,
    "traffic": f"{FLOW} trainer.max_epochs=4",
    "sources": "dataset=toys combine=mix trainer.accumulate_grad_batches=2 trainer.max_epochs=9 best.mode=max "
    "best.patience=3 scheduler=plateau scheduler.patience=0",
    "federated": f"{FLOW} federation=fedprox federation.clients=3 federation.fraction=0.7 federation.rounds=5 "
    "scheduler=cosine_by_step",
    "probe": "dataset=toy trainer.max_epochs=3 +callbacks.probe._target_=toy.Noise",
    "factory": "dataset=toy trainer.max_epochs=3 model._target_=released.cases.Stacked "
    "+model.body._target_=released.cases.create_body",
}
# eval.py runs only the targets that a config or its command line names.
TRUSTED = {
    "factory": ("model._target_=released.cases.Stacked", "model.body._target_=released.cases.create_body")
}
QUESTIONS = {"retrieval": ("query=a man in a red coat, blue jeans", "top=3"), "traffic": ()}


def write_flow(path):
    counts = np.random.default_rng(0).integers(20, 90, size=(100, 5))
    times = np.datetime64("2024-03-01T00:00") + np.arange(100) * np.timedelta64(1, "h")
    rows = [",".join(map(str, [time, *row])) for time, row in zip(times, counts, strict=True)]
    path.write_text("\n".join(["time,a,b,c,d,e", *rows]) + "\n")


def create_body(**options):
    """Like timm's factory, whose signature does not name `num_classes`."""
    return nn.Sequential(nn.Flatten(), nn.Linear(9, options.get("num_classes", 12)))


class Stacked(toy.Net):
    def __init__(self, num_classes, width, body):
        super().__init__(num_classes, body[-1].out_features)
        self.body = body


class Plain(pl.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Flatten(), nn.Linear(9, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 5)
        )

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])
        self.log("loss", loss, on_epoch=True, batch_size=len(batch["label"]))
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss_epoch"}}


def plain_script(folder, stop_at=None):
    pl.seed_everything(3, verbose=False)
    model = Plain()
    off = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = pl.Trainer(
        accelerator="cpu", precision=64, max_epochs=4, callbacks=[toy.Events(stop_at)], **off
    )
    samestep.fit(trainer, model, DataLoader(toy.read(size=18).train, 6, shuffle=True), folder=folder)
    return model
