"""Writing a checkpoint's model in the forms that other programs read."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep.config.build import exported
from samestep.config.build.model import Description
from samestep.config.build.saved import checkpoint_in, named_checkpoint, of_the_model, restore
from samestep.config.fields import parse
from samestep.config.instantiate import Instantiate
from samestep.config.job import Job, Result
from samestep.config.settings import ExportSettings
from samestep.errors import UserError
from samestep.resume import archives, averages, frozen, store
from samestep.resume.loading import read_model, read_outline
from samestep.resume.state import KEY, Checkpoint, TrainingState
from samestep.runs.contents import require_same_inputs
from samestep.runs.outputs import Output
from samestep.system.devices.ranks import Ranks
from samestep.system.lightnings import has_hook
from samestep.system.urls import shown
from samestep.task import Task

log = logging.getLogger(__name__)

_NOT_THE_MODELS = (KEY, "state_dict", "loops", "lr_schedulers", "averaging_state", "current_model_state")


def export(job: Job) -> Result:
    """Write safetensors with a config, and a Hugging Face folder for each such model within the task."""
    settings = parse(ExportSettings, job.cfg)
    if job.settings.trainer.devices != 1:
        raise UserError("One process exports a model, also a sharded one. Leave trainer.devices out.")
    if settings.output and settings.output.suffix == ".ckpt":
        changes = [each for each in job.overrides if each.lstrip("+").startswith(("model.", "averaged="))]
        if changes:
            raise UserError(
                f"output=FILE.ckpt gets the checkpoint as it is. Drop {changes[0]}, or name a folder."
            )
        return _write_whole(checkpoint_in(named_checkpoint(job), "best"), settings.output)
    job, model, saved, state = restore(job, reads_data=False)
    require_same_inputs(job, saved)
    path = named_checkpoint(job)
    if not saved.config:
        raise UserError(
            f"{shown(path)} was not written by a samestep run, so it does not say how to build its model."
        )
    kind = _choose_weights(model, path, settings.averaged)
    digest = store.weights_sha256(model.state_dict())
    folder = settings.output or job.settings.paths.outputs / f"export-{digest[:10]}"
    output, there = Output(folder / exported.CONFIG, "output"), exported.config_in(folder)
    output.require_free(exported.WEIGHTS)
    if there.get("run", saved.id) != saved.id and there.get("weights_sha256") != digest:
        raise UserError(
            f"{shown(folder)} holds the export of another run. Delete it, or name another output."
        )

    step, networks = read_outline(path).get("global_step"), _pretrained_within(model)
    places = {name: "huggingface" if len(networks) == 1 else f"huggingface-{name}" for name in networks}
    about = {"weights": kind, "run": saved.id, "step": step}
    adapted = [name for name, network in networks.items() if hasattr(network, "peft_config")]
    base = _base_of(model, adapted, job, saved) if adapted and not settings.with_base else set()
    with output.replaced() as new:
        described = replace(saved, config=job.shareable_cfg)
        exported.write(new, model.state_dict(), base, _other_state(model, path, state), described, about)
        for name, network in networks.items():
            for part in (network, *_preprocessors(model, network)):
                part.save_pretrained(str(new / places[name]))
            for file in (new / places[name]).glob("*.safetensors"):
                exported.make_readable(file, new)
    print(f"Exported the {kind} weights of {shown(path)}, after step {step}.")
    print(f"Open them with samestep.load({shown(folder)!r}).")
    for name, place in places.items():
        print(f"The model's {name} is in {shown(folder / place)}, for from_pretrained.")
    return {"status": "finished", "metrics": {}, "folder": shown(folder), "weights_sha256": digest}


def _write_whole(path: Path, file: Path) -> Result:
    """One checkpoint that needs no folder of shards or of frozen weights."""
    output, checkpoint = Output(file, "output"), store.read(path)
    output.require_free()
    run = Description.of(checkpoint).id  # a script's has none
    if file.exists() and not (run and run == Description.of(read_outline(file)).id):
        raise UserError(f"{shown(file)} may be the export of another run. Delete it, or name another output.")
    with output.replaced() as new:
        archives.write(new / file.name, checkpoint)
    print(f"{shown(file)} holds all of {shown(path)}, and needs no other file.")
    return {"status": "finished", "metrics": {}, "folder": shown(file.parent)}


def _base_of(model: Task, adapted: list[str], job: Job, saved: Description) -> set[str]:
    """The frozen weights of these networks that a new model has too. Random ones differ, as the generator moves on."""
    new = Instantiate(saved.facts, saved.facts_in_kwargs)("model", job.cfg["model"])
    new.configure_model()
    built, own = new.state_dict(), model.state_dict(keep_vars=True)
    within = tuple(f"{name}." for name in adapted)
    names = [name for name in own if name.startswith(within) and not own[name].requires_grad]
    base = {
        name
        for name in names
        if name in built
        and not built[name].is_meta
        and frozen.digest(built[name]) == frozen.digest(own[name])
    }
    if size := sum(own[name].nbytes for name in names if name not in base):
        log.warning(
            f"{size / 1e6:.1f} MB of frozen weights are not as the constructor gives them, so {exported.WEIGHTS} holds "
            "them too. If initialize loads them, do that in the constructor. If an EMA has rounded them, add "
            "averaged=false. If they are random or training has "
            "changed them, peft's own folder may not give the same model."
        )
    return base


def _other_state(model: Task, path: Path, state: TrainingState) -> Checkpoint:
    """The attributes that training has changed, and what `on_load_checkpoint` may read. Most models have neither."""
    attributes, entries = (
        of_the_model(state),
        read_model(Ranks(), path) if has_hook(model, "on_load_checkpoint") else {},
    )
    own = {key: value for key, value in entries.items() if key not in _NOT_THE_MODELS}
    return TrainingState(by_rank={"attributes": [attributes]}).added_to(own) if attributes or own else {}


def _choose_weights(model: Task, path: Path, averaged: bool) -> str:
    """The model has those that eval.py would score. Returns the kind that it has afterwards."""
    outline = read_outline(path)
    swa = averages.swa_state(outline) and averages.swa_state(store.read(path))  # an outline may lack tensors
    if not (swa or "averaging_state" in outline or TrainingState.of(outline).weights):
        return "trained"
    if averaged and outline.get("averaging_state", {}).get("n_averaged") == 0:
        log.warning(
            f"{shown(path)} is from before the average has begun, so the training weights are exported."
        )
        averaged = False
    if not averaged:
        model.load_state_dict(averages.training_weights(read_model(Ranks(), path)), strict=False)
        if swa and all(torch.equal(swa[name], each) for name, each in model.named_parameters()):
            raise UserError(
                f"In {shown(path)}, SWA's average has replaced the training weights. Drop averaged=false."
            )
        return "trained"
    if swa:  # it puts its average in the model only when the fit ends
        before = store.weights_sha256(model.state_dict())
        model.load_state_dict({name: swa[name] for name, _ in model.named_parameters()}, strict=False)
        normalises = any(hasattr(layer, "running_mean") for layer in model.modules())
        if normalises and store.weights_sha256(model.state_dict()) != before:
            raise UserError(
                f"{shown(path)} is from before SWA has renewed BatchNorm's statistics, so its average would predict "
                "badly. Finish the run and export its best.ckpt, or add averaged=false."
            )
    return "averaged"


def _pretrained_within(model: nn.Module) -> dict[str, Any]:
    """The outermost layers that can save themselves for Hugging Face, by name."""
    found: dict[str, Any] = {}
    for name, layer in model.named_modules():
        if (
            name
            and hasattr(layer, "save_pretrained")
            and not name.startswith(tuple(f"{each}." for each in found))
        ):
            found[name] = layer
    return found


def _preprocessors(model: Task, network: Any) -> list[Any]:
    """The task's own tokenizer or processor, or else those that were published with the network."""
    owners = [model, *([model.tokenizer] if hasattr(model, "tokenizer") else [])]
    values = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    kinds = ("Tokenizer", "Processor", "FeatureExtractor")
    own = [
        each
        for each in values
        if hasattr(each, "save_pretrained") and any(k in type(each).__name__ for k in kinds)
    ]
    if own or hasattr(model, "tokenizer") or not (name := getattr(network, "name_or_path", "")):
        return own
    with suppress(ImportError, OSError, ValueError):
        from transformers import AutoProcessor

        found = AutoProcessor.from_pretrained(name, trust_remote_code=False)
        log.info(f"The task holds no tokenizer or processor, so the folder gets that of {name}.")
        return [found]
    return []
