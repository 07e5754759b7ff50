"""What a run's folder says of one of its steps: the settings that it had, and the checkpoint from which to reach it."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from samestep.config.build.model import Description
from samestep.config.job import Job
from samestep.config.settings import ReplaySettings
from samestep.errors import UserError
from samestep.remote.storage import fetch
from samestep.resume import archives, loading
from samestep.resume.position import Position
from samestep.resume.state import TrainingState
from samestep.runs.finding import store_of
from samestep.runs.folder import RunFolder
from samestep.runs.identity import placeless
from samestep.system.checksums import short_digest
from samestep.system.nodes import Config
from samestep.system.urls import local_path, shown

log = logging.getLogger(__name__)


def output_folder(job: Job, run: RunFolder, settings: ReplaySettings) -> Path:
    return settings.output or job.settings.paths.outputs / f"replay-{run.path.resolve().name}-{settings.step}"


def require_its_own(run: RunFolder, step: int) -> None:
    if (parent := run.read("run.json").get("parent")) and step < parent["step"]:
        raise UserError(
            f"The fork began at step {parent['step']}. For an earlier one, name {parent['checkpoint']}."
        )


@dataclass
class _Saved:
    path: Path
    description: Description
    state: TrainingState
    step: int  # the first that it has not begun
    end: float  # the steps that the run was then to have


class Past:
    """It only reads the run."""

    def __init__(self, run: RunFolder, step: int) -> None:
        for name in ("run.json", "result.json", "config.yaml", "trace.jsonl"):
            fetch(run.path / name)
        self.run, self.step = run, step
        self.about, self.result = run.read("run.json"), run.read("result.json")
        if not (self.about and (run.path / "config.yaml").is_file()):
            raise UserError(
                f"{shown(run.path)} lacks a whole run.json or config.yaml. train=true needs the folder of a run of "
                "train.py. Name that, or a checkpoint in it."
            )
        self._config = self._latest_config()
        if self._config.get("federation"):
            raise UserError(
                f"{shown(run.path)} is a federated study, whose steps cannot be trained again alone."
            )
        if self.result.get("status") == "finished" and step >= self.result["step"]:
            raise UserError(f"step={step} is beyond the run, whose last step is {self.result['step'] - 1}.")
        require_its_own(run, step)
        self._saved = sorted(filter(None, map(self._opened, self._files())), key=lambda each: each.step)
        self.description, self.state = self._at_the_step()

    def start(self, latest: int) -> Path | None:
        """The nearest whole checkpoint at or before that step. None stands for the run's very start."""
        parent = self.about.get("parent")
        latest = max(latest, parent["step"]) if parent else latest
        own = [
            each for each in self._saved if each.description.id == self.about["id"] and each.step <= latest
        ]
        for saved in reversed(own):
            with suppress(archives.Damaged):
                loading.verify(saved.path)
                return saved.path
            log.warning(f"{shown(saved.path)} is damaged, and is passed over.")
        if not parent:
            return None
        for saved in filter(None, (*self._saved, self._opened(local_path(parent["checkpoint"])))):
            if (saved.description.id, saved.step) == (parent["id"], parent["step"]):
                loading.verify(saved.path)
                return saved.path
        raise UserError(
            f"The fork has no checkpoint from step {latest} or before, and {parent['checkpoint']} is no longer the "
            f"one of step {parent['step']} that it began with. Restore that, or name a later step."
        )

    def checkpoints_at(self, position: Position | None) -> list[Path]:
        own = [each for each in self._saved if each.description.id == self.about["id"]]
        return [each.path for each in own if each.state.position == position]

    @property
    def is_last_step(self) -> bool:
        return self.result.get("status") == "finished" and self.step == self.result["step"] - 1

    def _latest_config(self) -> Config:
        path = self.run.path / "config.yaml"
        with suppress(yaml.YAMLError):
            if isinstance(config := yaml.safe_load(path.read_bytes()), dict) and "trainer" in config:
                return config
        raise UserError(f"{shown(path)} is damaged. Restore it.")

    @property
    def was_made_longer(self) -> bool:
        now = short_digest(placeless(self.about["settings"]))
        return self.about.get("began_with", now) != now

    def _at_the_step(self) -> tuple[Description, TrainingState]:
        """The next checkpoint knows how the run was then. But a run is mostly made longer once it has ended."""
        own = [each for each in self._saved if each.description.id == self.about["id"]]
        earlier = [each for each in own if each.step <= self.step < each.end]
        if earlier and earlier[-1].state.limits != own[-1].state.limits:
            return earlier[-1].description, earlier[-1].state
        if later := [each for each in own if each.step > self.step]:
            return later[0].description, later[0].state
        if not own:
            return Description(self._config, settings=self.about["settings"]), TrainingState()
        places = {key: own[-1].description.config[key] for key in ("dataset", "paths")}  # which are absolute
        return replace(own[-1].description, config=self._config | places), own[-1].state

    def _files(self) -> list[Path]:
        """Of a bucket, only those that may be the nearest."""
        store, every = store_of(self.run.path), self._config.get("resume", {}).get("keep_every_n_steps")
        named = [store.last, store.previous, store.best]
        named += [store.kept("best", entry["step"]) for entry in self.result.get("kept_best", [])]
        named += [store.kept("step", self.step - self.step % every)] if every else []
        return list(dict.fromkeys([*named, *sorted(store.folder.glob("*.ckpt"))]))

    def _opened(self, path: Path) -> _Saved | None:
        """Without its tensors. None unless training can go on from it."""
        fetch(path)
        if not path.is_file():
            return None
        try:
            checkpoint = archives.load(path, mmap=True)
        except (UserError, OSError):
            log.warning(f"{shown(path)} cannot be read, and is passed over.")
            return None
        state, description = TrainingState.of(checkpoint), Description.of(checkpoint)
        if not (state.resumable and (at := state.position) and description.config):
            return None
        accumulate = description.config["trainer"]["accumulate_grad_batches"]
        is_within_a_step = at.batch % accumulate != 0 and at.batch != state.batches
        epochs, steps = (
            math.inf if limit is None or limit < 0 else limit for limit in state.limits or (None, None)
        )
        end = min(steps, epochs * math.ceil(state.batches / accumulate)) if state.batches else steps
        return _Saved(path, description, state, at.step + is_within_a_step, end)
