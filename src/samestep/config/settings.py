"""The core's settings. Code reads them as `job.settings.loader.batch_size`; their values are in conf/.

To add one, add a field here and its line in the YAML file that the group's docstring names. `setting` explains
the two arguments:

    warn_after: Count = setting(identity="never", default=100)
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from samestep.config.fields import setting
from samestep.system.earlier_defaults import VERSION
from samestep.system.nodes import Config
from samestep.system.types import (
    Count,
    Devices,
    Index,
    OptionalPath,
    Positive,
    Seconds,
    Share,
    StepRanges,
    VirtualCount,
    WorkerCount,
)
from samestep.system.watchdog import STALL_TIMEOUT, STOP_TIMEOUT

Switch = bool | Literal[0, 1] | None  # as Lightning takes them


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """`run.*`, in conf/train.yaml."""

    dir: OptionalPath = setting(identity="never")
    """The run's folder. By default `<paths.outputs>/<name>-<hash of the settings>`."""
    name: str | None = setting(identity="never")
    """Its label, in folders and trackers. By default the experiment, or the data set and the model."""
    trace: bool = setting(identity="never")
    """Whether to write trace.jsonl."""
    report: bool = setting(identity="never")
    """Whether to write report.html."""
    validation_pictures: bool = setting(identity="never", default=False)
    """Whether each validation makes the task's pictures and texts, so that the report shows how they develop."""
    stall_timeout: Seconds | None = setting(identity="never", default=STALL_TIMEOUT)
    """End the job after this long without a batch. Start-up, data preparation and a debugger do not count."""
    max_restarts: Index = setting(identity="never", default=0)
    """How often the command continues by itself after a rank or a loader worker has died or stalled."""


@dataclass(frozen=True, kw_only=True)
class PathSettings:
    """`paths.*`, in conf/train.yaml. Users may add their own."""

    extra_keys: ClassVar[bool] = True

    data: Path = setting(identity="never")
    """Where data sets lie."""
    outputs: Path = setting(identity="never")
    """Where runs go. This may be a URL, and so may `run.dir` and any checkpoint: see docs/clusters.md."""
    cache: Path = setting(identity="never")
    """For files that can be made again."""


@dataclass(frozen=True, kw_only=True)
class LoaderSettings:
    """`loader.*`, in conf/train.yaml."""

    batch_size: Count = setting(identity="always")
    """The samples in a batch, over all devices together."""
    per_device: bool = setting(identity="never")
    """Whether `batch_size` counts per virtual device. The identity holds the global size either way."""
    num_workers: WorkerCount | None = setting(identity="never")
    """Loader processes per device. By default one less than its share of the cores, at most 8, or 0 if in memory."""
    lanes_per_device: Count = setting(identity="if changed", default=1)
    """The parts of a stream that fill one virtual device's batch. Each can keep one worker busy."""
    pin_memory: bool = setting(identity="never", default=True)
    """Whether batches for a CUDA GPU go to page-locked memory, from which they are copied without a wait."""
    on_bad_sample: Literal["error", "replace"] = setting(identity="never")
    """Whether a training sample that fails to load stops the run, or another takes its place."""
    max_bad_share: Share = setting(identity="never")
    """The share of a source's samples that may be replaced before the run stops."""


@dataclass(frozen=True, kw_only=True)
class BestSettings:
    """`best.*`, in conf/train.yaml: how best.ckpt is chosen."""

    metric: str | None = setting(identity="always")
    """The name of a validation metric, without `val/`. It may be null if `split` is."""
    mode: Literal["min", "max"] = setting(identity="always")
    """Whether a lower or a higher score is better. A usual name, such as `accuracy` or `mae`, tells by itself."""
    split: Literal["val", "test"] | None = setting(identity="always")
    """The split that is scored during training. Null validates nothing, and takes the last weights."""
    patience: Count | None = setting(identity="always")
    """Stop early after this many validations without a better score."""
    keep: Count = setting(identity="never", default=1)
    """Above 1, keep the checkpoints of so many best validations, as `checkpoints/best-<step>.ckpt`."""
    pruner: Config | None = setting(identity="never", default=None)
    """Under `sweep=optuna`, one of Optuna's pruners. It ends a trial that validates worse than the earlier ones."""

    @property
    def monitor(self) -> str:
        """The metric's name as it is logged."""
        return f"val/{self.metric}"


@dataclass(frozen=True, kw_only=True)
class ResumeSettings:
    """`resume.*`, in conf/resume/auto.yaml."""

    policy: Literal["auto", "epoch", "must", "never"] = setting(identity="never")
    """Whether to continue a run or to start anew. Choose it as `resume=never`; see docs/resume.md."""
    path: OptionalPath = setting(identity="never")
    """A checkpoint to continue, in place of the run's own."""
    fork: OptionalPath = setting(identity="if changed", default=None)
    """A checkpoint from which to start a new run, with its optimiser's state and its place in the data."""
    skip_steps: StepRanges | None = setting(identity="if changed", default=None)
    """The first and the last of the steps whose batches are passed over, such as those of a loss spike."""
    accept_changes: bool = setting(identity="never", default=False)
    """Whether an unfinished run goes on with other data, or after its check has failed. `result.json` records it."""
    accept_edits: list[str] | None = setting(identity="never", default=None)
    """Modules whose edits leave training as it was, such as a new metric's. A finished run is then not trained anew."""
    every_n_steps: Count | None = setting(identity="never")
    """Also save after every so many optimiser steps."""
    every_n_seconds: Positive | None = setting(identity="never")
    """Also save once the last checkpoint is this old."""
    keep_every_n_steps: Count | None = setting(identity="never", default=None)
    """Keep a checkpoint for good after every so many steps, as `checkpoints/step-<step>.ckpt`."""
    stop_timeout: Seconds | None = setting(identity="never", default=STOP_TIMEOUT)
    """End the job this long after a stop signal, saved or not. A save that makes progress does not count."""
    background: bool | Literal["auto"] = setting(identity="never", default="auto")
    """Whether training goes on while a copy of the state is written. `auto` means where memory allows."""


@dataclass(frozen=True, kw_only=True)
class CombineSettings:
    """`combine.*`, in conf/combine/: how several sources make one epoch."""

    mode: str = setting(identity="always")
    """Which sources a step takes its batch from. Choose it as `combine=mix`; see docs/data.md."""
    inner: str = setting(identity="always", default="min_size")
    """Under `concat` and `mix`, the mode for sources that are nested in one entry."""


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """`optimizer.*`, in conf/optimizer/. These and all other keys are arguments of its `_target_`."""

    extra_keys: ClassVar[bool] = True

    lr: float = setting(identity="always", default=0)
    """The learning rate, which `Task.parameter_groups` receives too."""
    weight_decay: Any = setting(identity="always", default=0)
    """The weight decay, which `Task.parameter_groups` receives too."""
    fused: bool | Literal["auto"] | None = setting(identity="never", default=None)
    """Whether one kernel does the whole update. `auto` means wherever that is possible."""


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """`trainer.*`, in conf/trainer/default.yaml. Any other key goes to Lightning's Trainer as it is."""

    extra_keys: ClassVar[bool] = True

    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = setting(identity="never")
    """`auto` is CUDA if there is such a GPU, and else the CPU."""
    devices: Devices = setting(identity="never")
    """The GPUs on each machine. With no GPU, the number of training processes."""
    num_nodes: Count = setting(identity="never")
    """The number of machines. Leave it out under torchrun or SLURM, which decide it."""
    precision: int | str | None = setting(identity="always")
    """May also be `mixed`: the best mixed precision on a GPU, and 32 on the CPU."""
    max_epochs: Index | Literal[-1] | None = setting(identity="always")
    """End after so many epochs. Null or -1 leaves the end to `max_steps`."""
    max_steps: Index | Literal[-1] = setting(identity="always")
    """End after so many optimiser steps. -1 is no limit."""
    max_time: Seconds | None = setting(identity="never")
    """Stop as on SIGTERM after this long. Each start counts anew."""
    accumulate_grad_batches: Count = setting(identity="always")
    """The batches in one optimiser step."""
    gradient_clip_val: Positive | Literal[0] | None = setting(identity="always")
    """Scale the gradients down to at most this norm."""
    val_check_interval: Positive = setting(identity="always")
    """A number of batches or a share of an epoch, never a time."""
    check_val_every_n_epoch: Count | None = setting(identity="always")
    """Validate only in every so many epochs. With null, `val_check_interval` counts batches across epochs."""
    limit_train_batches: Positive | None = setting(identity="always")
    """End each epoch after this number or share of its batches."""
    limit_val_batches: float | None = setting(identity="always")
    """Validate on only this number or share of the batches. 0 switches validation off."""
    limit_test_batches: float | None = setting(identity="always")
    """Likewise for the test, and for eval.py."""
    overfit_batches: float | None = setting(identity="always")
    """Train on this number or share of the batches again and again, to see whether the model can learn them."""
    use_distributed_sampler: bool = setting(identity="never")
    """False gives every virtual device every row. A run keeps the value that it began with."""
    sync_batchnorm: Switch = setting(identity="always", default=False)
    """Whether BatchNorm's statistics cover the whole batch, and not each virtual device's rows."""
    find_unused_parameters: bool = setting(identity="never", default=True)
    """DDP's option. It has no effect, as a step may leave any parameter unused."""
    fsdp: bool = setting(identity="never", default=False)
    """Whether the ranks shard the model between them. See docs/devices.md."""
    activation_checkpointing: bool = setting(identity="never", default=False)
    """Whether backward runs each of the model's blocks again, in place of keeping its activations."""
    tf32: bool | None = setting(identity="if changed", default=None)
    """Whether a GPU may multiply float32 with 10 bits of mantissa. Null is torch's default: in convolutions only."""
    reload_dataloaders_every_n_epochs: Index = setting(identity="if changed", default=0)
    """How often the samplers are built anew. A reader that names `epoch` as a parameter is then run again too."""
    log_every_n_steps: Count = setting(identity="never")
    """How often trackers such as wandb get the loss. metrics.csv has every step."""
    enable_progress_bar: Switch = setting(identity="never")
    """Whether the console shows the progress."""
    num_sanity_val_steps: int | None = setting(identity="never", default=None)
    """Validation batches to try before training. Their scores are thrown away."""
    deterministic: Switch | Literal["warn"] = setting(identity="never", default=True)
    """False gives up the same bits, for the fastest kernels and the back end's own all-reduce."""
    benchmark: Switch = setting(identity="never", default=None)
    """Whether cuDNN times its kernels and takes the fastest. That choice may differ between starts."""
    detect_anomaly: Switch = setting(identity="never", default=False)
    """Whether autograd names the operation that gives a NaN gradient. It is slow."""
    profiler: str | None = setting(identity="never", default=None)
    """One of Lightning's profilers: `simple`, `advanced` or `pytorch`."""

    @property
    def is_deterministic(self) -> bool:
        return self.deterministic is None or bool(self.deterministic)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The whole config, conf/train.yaml. Keys that users add at the top are part of a run's identity."""

    extra_keys: ClassVar[bool] = True

    seed: Index = setting(identity="always")
    """Every random choice follows from it."""
    virtual_devices: VirtualCount = setting(identity="if changed", default=None)
    """Compute what this many devices would. By default, those of the first start. See docs/devices.md."""
    init_from: OptionalPath = setting(identity="always")
    """A file of weights to start from. A run's own checkpoint takes precedence."""
    compile: bool = setting(identity="never")
    """Whether to pass the loss through `torch.compile`."""
    verify: Switch = setting(identity="never")
    """Test whether this config keeps the promise, instead of training it."""
    earlier_defaults: bool = setting(identity="never", default=False)
    """Whether data is split as in the releases that CHANGELOG.md names. A run that they began sets it by itself."""
    defaults_version: Count = setting(identity="never", default=VERSION)
    """Likewise for the defaults that have changed since. CHANGELOG.md says what each number has brought."""
    tags: list[Any] = setting(identity="never")
    """Labels for wandb."""
    variant: str | None = setting(identity="never", default=None)
    """A job's name in the file of `variants=`. Give one or several to run only those. See docs/runs.md."""

    run: RunSettings = setting(identity="never")
    paths: PathSettings = setting(identity="never")
    resume: ResumeSettings = setting(identity="always")
    loader: LoaderSettings = setting(identity="always")
    best: BestSettings = setting(identity="always")
    combine: CombineSettings = setting(identity="always")
    optimizer: OptimizerSettings = setting(identity="always")
    trainer: TrainerSettings = setting(identity="always")

    # Users' own values: a `_target_` with its arguments, or for `callbacks` and `logger` a dict of such nodes.
    dataset: Config | None = setting(identity="always", default=None)
    model: Config | None = setting(identity="always", default=None)
    sampler: Config | None = setting(identity="always", default=None)
    scheduler: Config | None = setting(identity="always", default=None)
    optimizers: Config | None = setting(identity="always", default=None)
    """By name, changes to `optimizer` that make further optimisers for parts of the model."""
    callbacks: Config | None = setting(identity="always", default=None)
    logger: Config | None = setting(identity="never", default=None)

    federation: Config | None = setting(identity="always", default=None)
    """Choose it as `federation=fedavg`. Its keys are declared in federated/settings.py."""


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    """What conf/eval.yaml adds, for eval.py and the other commands that take a checkpoint."""

    extra_keys: ClassVar[bool] = True

    checkpoint: OptionalPath = setting(identity="never")
    """A checkpoint, or a run's folder. The model and all settings that the command leaves out come from it.
    eval.py also takes a sweep's folder, or a list such as `[RUN,RUN]`. Without one, eval.py and predict.py take the
    pretrained weights of `model=`."""
    split: Literal["val", "test"] = setting(identity="never")
    """The split to score."""
    allow_overlap: bool = setting(identity="never", default=False)
    """Whether eval.py scores a split that may hold training samples. The result then says so."""
    rescore: bool | None = setting(identity="never", default=None)
    """Whether eval.py scores a run whose scores are up to date. By default it does so only if it is given one."""
    output: OptionalPath = setting(identity="never", default=None)
    """A `.parquet` or `.jsonl` file, to which eval.py writes each sample's outputs in place of scoring them."""


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    """What conf/replay.yaml adds, for replay.py."""

    extra_keys: ClassVar[bool] = True

    step: Index = setting(identity="never")
    """The optimiser step whose batch to rebuild, counted from 0 as in metrics.csv."""
    train: bool = setting(identity="never", default=False)
    """Whether to train that step again instead, check the way there against the trace, and report each layer."""
    from_step: Index | None = setting(identity="never", default=None)
    """With `train`, start no later than this step. 0 checks the whole run. By default from the nearest checkpoint."""
    output: OptionalPath = setting(identity="never")
    """The folder to write. By default `<paths.outputs>/replay-<run>-<step>`."""


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """What conf/export.yaml adds, for export.py."""

    extra_keys: ClassVar[bool] = True

    output: OptionalPath = setting(identity="never")
    """The folder to write, by default `<paths.outputs>/export-<hash>`. A FILE.ckpt gets the whole checkpoint."""
    averaged: bool = setting(identity="never")
    """Whether to take the average of EMA or SWA, if the run has kept one."""
    with_base: bool = setting(identity="never", default=False)
    """Whether a peft adapter's export also holds the frozen weights that the model's constructor loads."""


LOCATIONS = ("root", "path", "cache")
"""A data set's keys for where it lies. The same data in another place is the same run."""


def is_location(key: str) -> bool:
    return key.startswith("dataset.") and key.rpartition(".")[2] in LOCATIONS
