"""The runs that each release leaves behind in its folder here. Edit none: add new ones."""

from contextlib import suppress

import harness
import numpy as np
import pytorch_lightning as pl
import torch
import toy
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler
from toy.scripts import trainer_for

import samestep

# At precision 64, another processor's rounding stays far below the tests' tolerance.
EXACT = "trainer.precision=64"
PEOPLE = (
    "dataset=pedestrians dataset.identities=[6,3,3] loader.batch_size=16 trainer.max_epochs=3 "
    "model.losses.mlm=1 model.losses.id=1 model.width=4 model.image_width=4 model.head_width=4 model.layers=1 "
    "model.vocabulary_size=32"
)
FLOW = "dataset=traffic_file dataset.path=flow.csv model.width=2 model.layers=1 loader.batch_size=16"
FORMAT_1 = {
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

# Format 2, and under FSDP format 3. Each is stopped at STOP, or a study after its first round.
STOP, TWO = "train after 7", "trainer.devices=2"
STATEFUL = (
    "dataset=toy dataset.size=36 loader.batch_size=8 model._target_=released.cases.Stateful callbacks=ema "
    "scheduler=cosine trainer.max_epochs=3 best.patience=5"
)
FORMAT_2 = {
    "default": f"dataset=toy {TWO}",
    "fixed": f"{STATEFUL} {TWO} virtual_devices=3",
    "false": f"{STATEFUL} {TWO} virtual_devices=false",
    "stream": "dataset=stream dataset.path=numbers.jsonl virtual_devices=2 trainer.max_epochs=3",
    "mix": "dataset=streams combine=mix trainer.limit_train_batches=5",
    "fsdp": f"dataset=toy model._target_=toy.large.Deep model.width=3 trainer=fsdp {TWO} virtual_devices=2",
    "fork": "dataset=toy resume.fork=parent.ckpt optimizer.lr=0.01",
    "bucket": "dataset=toy paths.outputs=file://outputs/runs",
    "study": f"{FLOW} federation=fedprox federation.clients=2 federation.rounds=3",
    "study-false": f"{FLOW} federation=fedavg federation.clients=2 federation.rounds=2 virtual_devices=false",
}
# Format 4. It was written with `frozen.LEAST_BYTES` lowered, so that it is small.
FORMAT_4 = "dataset=toy model._target_=released.cases.Probed model.width=24"
# Its first job is finished when TOY_MISHAP stops the second.
SWEEP = "--multirun dataset=toy model._target_=toy.mishaps.Net trainer.max_epochs=1,2"
# `virtual_devices`, and whether the script has a sampler of its own.
SCRIPTS = {
    "fit": (None, False),
    "fit-fixed": (3, False),
    "fit-false": (False, False),
    "fit-false-sampler": (False, True),
}


def sweep(**options):
    """A `--config-dir` would be part of its name, so it finds the configs in the working directory."""
    return harness.Python(
        harness.ROOT / "src/train.py", *harness.with_defaults([*SWEEP.split(), EXACT]), **options
    )


def write_inputs(folder):
    (folder / "conf").symlink_to(harness.TOY_CONF)
    write_flow(folder / "flow.csv")
    (folder / "numbers.jsonl").write_text("".join(f'{{"text": "{number}"}}\n' for number in range(29)))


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


class Stateful(toy.Net):
    """With buffers, an attribute and a mean over the epoch."""

    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.body.insert(2, nn.BatchNorm1d(width))
        self.steps = 0

    def loss(self, batch):
        self.steps += 1
        loss = super().loss(batch)["loss"] * (1 + 1 / self.steps)
        self.log("mean", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=1)
        return loss


class Probed(toy.Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.body.requires_grad_(False)


class Plain(pl.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Flatten(), nn.Linear(9, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 5)
        )

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])
        self.log("loss", loss, on_epoch=True, batch_size=len(batch["label"]), sync_dist=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss_epoch"}}


def plain_script(folder, callbacks):
    pl.seed_everything(3, verbose=False)
    model = Plain()
    off = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = pl.Trainer(
        accelerator="cpu", precision=64, max_epochs=4, callbacks=[toy.Events(), *callbacks], **off
    )
    samestep.fit(trainer, model, DataLoader(toy.read(size=18).train, 6, shuffle=True), folder=folder)
    return model


def script_on_ranks(folder, virtual_devices, has_sampler, stop_at=None):
    """The weights, and rank zero's labels by step. Of 23 samples, DDP would repeat one to fill a last batch."""
    pl.seed_everything(3, verbose=False)
    model, data, labels = Plain(), toy.read(size=23).train, {}

    def note(trainer, module, batch, batch_idx):
        labels[str(trainer.global_step)] = batch["label"].tolist()

    callbacks = [toy.Events(stop_at), pl.callbacks.LambdaCallback(on_train_batch_start=note)]
    model.options = {"precision": 64, "max_epochs": 4}
    sampler = SubsetRandomSampler(range(23)) if has_sampler else None
    loader = DataLoader(data, 3, shuffle=not has_sampler, sampler=sampler, drop_last=True)
    with suppress(SystemExit):
        samestep.fit(
            trainer_for(model, callbacks), model, loader, folder=folder, virtual_devices=virtual_devices
        )
    return {"weights": {name: value.tolist() for name, value in model.state_dict().items()}, "labels": labels}
