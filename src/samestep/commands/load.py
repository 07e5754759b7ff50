"""`samestep.load`: a trained model in one line."""

import sys
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule

from samestep.commands.launch.command_line import CONF
from samestep.config.build import exported
from samestep.config.build.model import Description, base_of, build_layers
from samestep.config.build.saved import checkpoint_in, fill, require_no_hidden, trusted_targets
from samestep.config.instantiate import Instantiate, blaming_config
from samestep.errors import UserError
from samestep.resume.loading import read_model
from samestep.system import urls
from samestep.system.devices.ranks import Ranks
from samestep.system.lightnings import is_a
from samestep.system.nodes import targets
from samestep.task import Task


def load(
    path: str | Path, config_dir: str | Path = "conf", strict: bool | None = None, **changes: Any
) -> LightningModule:
    """The model of a checkpoint, of a run's folder or of an export, on the CPU and in eval mode.

    A run's folder stands for its `best.ckpt`, and attributes are as training has left them. `changes` replace
    arguments of the model's constructor, and `strict` is that of `load_state_dict`.

    The file may be a stranger's, so it cannot choose what is run. Its model must be a `Task` that you have imported,
    or be named by a config of samestep's or in `config_dir`.

    >>> samestep.load("outputs/my-run")
    Traceback (most recent call last):
    samestep.errors.UserError: There is no checkpoint file at outputs/my-run. A run keeps its own in checkpoints/.
    """
    urls.check("The path", path)
    checkpoint, saved = _read(urls.local_path(path))
    weights = checkpoint["state_dict"]
    node = saved.config["model"] | changes
    trusted = trusted_targets([CONF, config_dir]) | targets(changes)
    for name in targets(node) - trusted:
        if not _is_an_imported_task(name):
            raise UserError(
                f"{path} asks to run {name!r}, which no config in {config_dir} names. If the code is yours, import "
                "the Task first. Or put its module on the path, and pass the folder of its configs as config_dir."
            )
    require_no_hidden(node, path)
    with torch.random.fork_rng(devices=[]), blaming_config("model", node):  # the caller's random numbers stay
        model = Instantiate(saved.facts, saved.facts_in_kwargs)("model", node)
    if not is_a(model, "LightningModule"):
        raise UserError(f"{path} names {node['_target_']}, which gives no LightningModule.")
    build_layers(model, weights)
    weights |= base_of(model, checkpoint, path)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if torch.is_tensor(tensor) and name in weights and not torch.nn.parameter.is_lazy(tensor):
            tensor.data = tensor.data.to(weights[name].dtype)  # as after training at precision 64
    fill(model, checkpoint, path, strict)
    return model.eval()


def _read(path: Path) -> tuple[dict[str, Any], Description]:
    if exported.is_export(folder := path.parent if path.name == exported.WEIGHTS else path):
        return exported.read(folder)
    checkpoint = read_model(Ranks(), checkpoint_in(path, "best"))
    saved = Description.of(checkpoint)
    if saved.clients or not saved.config:
        raise UserError(
            f"{urls.shown(path)} does not say how to build a whole model. Of a federated study, name a client's, such "
            "as clients/0/best.ckpt. Open any other file with samestep.resume.store.read, for load_state_dict."
        )
    return checkpoint, saved


def _is_an_imported_task(name: str) -> bool:
    module, _, attribute = name.rpartition(".")
    found = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    return isinstance(found, type) and issubclass(found, Task)
