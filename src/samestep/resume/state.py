"""The training state: all that a checkpoint holds beyond Lightning's own entries.

Central runs, `samestep.fit` and federated studies all save this one class. Its field names are the checkpoint
format, so read "Changing the checkpoint format" in docs/contributing.md before you change one.
"""

from dataclasses import dataclass, field, is_dataclass
from typing import Any

from samestep.resume import migrations
from samestep.resume.best import Best
from samestep.resume.position import Position
from samestep.resume.structure import Structure
from samestep.strategy.record import DeviceRecord

FORMAT = 2
SHARDED_FORMAT = 3  # format 2 with its large tensors in other files: see `shards.py`
FROZEN_FORMAT = 4  # likewise, with its frozen weights: see `frozen.py`
READABLE = (1, 2, 3, 4)  # `migrations.py` has what the earlier ones need
KEY = "samestep"  # the entry of a Lightning checkpoint that is ours

Checkpoint = dict[str, Any]


@dataclass
class TrainingState:
    run: dict[str, Any] = field(default_factory=dict)
    """What was trained: a run's `Description`, or under `samestep.fit` the model's hyperparameters."""
    seed: int | None = None
    """A script's, from `seed_everything`."""
    given: dict[str, Any] = field(default_factory=dict)
    """What else a script has chosen, and a resume would override: torch's seed, and the optimisers' options."""
    resumable: bool = False
    """Whether a fit can continue from `position`. Other checkpoints hold only a model."""
    position: Position | None = None
    batches: int | None = 0
    """An epoch's length. A resume checks it, to notice other data or another batch size. A stream's is known last."""
    pads_epochs: bool = True
    """Whether a script's epoch has the steps that `DistributedSampler` would add. Only a migration unsets it."""
    cuts_parts_again: bool = False
    """Whether a sampler that gives each rank its part is cut once more, as by Lightning. Only a migration sets it."""
    sets_up_by_ranks: bool = False
    """Whether a script's `setup` and loader hooks see the real ranks, and not the virtual devices. Likewise."""
    reads_in_place: bool = True
    """Whether a stream that depends on the model is read as it is, and not from copies. Only a migration unsets it."""
    streams_as_earlier: bool = False
    """Whether streams mix in large chunks, and each epoch has a pristine data set. Only a migration sets it."""
    checksum: int | None = None
    """Of the order of the samples in this epoch, to notice a changed sampler."""
    limits: list[int | None] = field(default_factory=list)
    """`max_epochs` and `max_steps`, to notice that a run was made longer."""
    stopping: bool = False
    """Whether early stopping has ended the run."""
    best: Best | None = None
    kept_best: list[dict[str, Any]] = field(default_factory=list)
    """Under `best.keep`, the step and the score of each `best-<step>.ckpt`, the best first."""
    replaced: list[dict[str, Any]] = field(default_factory=list)
    """Each bad sample once, with its first substitute."""
    logged: list[dict[str, Any]] = field(default_factory=list)
    """What `self.log` has gathered, by rank. If all have the same, it stands once."""
    devices: DeviceRecord = field(default_factory=DeviceRecord)
    structure: Structure | None = None
    weights: dict[str, Any] = field(default_factory=dict)
    """Those that training goes on from, if a hook has put others in Lightning's `state_dict`."""
    epoch_began: dict[str, int] = field(default_factory=dict)
    """The counters at the start of this epoch, whose start hooks a resume runs again."""
    world_size: int = 1
    by_rank: dict[str, list[Any]] = field(default_factory=dict)
    """What each rank has of its own: see `FitState.take`. A part that is the same on all stands once."""
    history: dict[str, Any] = field(default_factory=dict)
    """What metrics.csv is still to get. A row is written only once its validation is done."""
    machine: dict[str, str] = field(default_factory=dict)
    """The hardware and libraries of the latest start, to notice others."""
    code: dict[str, str] = field(default_factory=dict)
    """A checksum of each of the user's classes and functions, to notice an edit."""
    rounding: dict[str, str] = field(default_factory=dict)
    """`machine`, and all else whose change may change the bits through no fault. See `trainer/conditions.py`."""
    resumes: list[dict[str, Any]] = field(default_factory=list)
    """Those that have led here, with what was checked, changed and accepted. `result.json` shows them."""
    cursors: Any = None
    """Where the streams stand, if there are any: `Step.cursors` of the last batch trained on."""
    samples: int = 0
    seconds: float = 0.0
    """With `samples`, the speed of training over all starts."""
    study: dict[str, Any] | None = None
    """A federated server's `Study`."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "TrainingState":
        """The state in a checkpoint. A file from another code base has an empty one."""
        saved = migrations.training_state(checkpoint.get(KEY) or {})
        state = cls(**{name: saved[name] for name in vars(cls()) if saved.get(name) is not None})
        state.position = Position(**saved["position"]) if state.position else None
        state.best = Best(**saved["best"]) if state.best else None
        state.structure = Structure(**saved["structure"]) if state.structure else None
        state.devices = DeviceRecord(**saved["devices"])
        return state

    def added_to(self, checkpoint: Checkpoint) -> Checkpoint:
        """`checkpoint` with this state in it, as plain data."""
        entries = {name: vars(value) if is_dataclass(value) else value for name, value in vars(self).items()}
        return checkpoint | {KEY: {"format": FORMAT} | entries}
