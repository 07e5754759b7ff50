"""Ordinary Lightning code and Lightning's own callbacks, stopped at every moment under `samestep.fit`."""

import collections
import inspect
import pickle

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from harness import on_ranks
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import callbacks as shipped
from toy import stateful

from samestep.errors import UserError
from samestep.resume.state import TrainingState
from samestep.resume.values import Decoder, encode
from samestep.system.digests import digest
from samestep.system.redirection import throwing_writes_away

pytestmark = pytest.mark.filterwarnings("ignore")


class Thawing(shipped.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone, train_bn=False)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.backbone, optimizer)


def _shake(trainer, module):
    module.head.bias.data += torch.rand(3)


SAVING = {"enable_checkpointing": True, "logger": True}
# By class: how to make it, and any other model or options.
TOUCH_THE_RESULT = {
    "BackboneFinetuning": (lambda: shipped.BackboneFinetuning(1), {}),
    "BaseFinetuning": (Thawing, {}),
    "EMAWeightAveraging": (lambda: shipped.EMAWeightAveraging(decay=0.8), {}),
    "WeightAveraging": (shipped.WeightAveraging, {"accumulate_grad_batches": 2, "val_check_interval": 1}),
    "EarlyStopping": (
        lambda: shipped.EarlyStopping("val", mode="max", patience=2, min_delta=9),
        {"max_epochs": 9},
    ),
    "GradientAccumulationScheduler": (lambda: shipped.GradientAccumulationScheduler({1: 2}), {}),
    "LambdaCallback": (
        lambda: shipped.LambdaCallback(on_train_epoch_start=_shake, on_validation_start=_shake),
        {},
    ),
    "ModelCheckpoint": (lambda: shipped.ModelCheckpoint(monitor="val", mode="max"), SAVING),
    "ModelPruning": (lambda: shipped.ModelPruning("random_unstructured", amount=0.2), {}),
    "OnExceptionCheckpoint": (lambda: shipped.OnExceptionCheckpoint("."), {"enable_checkpointing": True}),
    "SpikeDetection": (lambda: shipped.SpikeDetection(rtol=99), {}),
    "StochasticWeightAveraging": (
        lambda: shipped.StochasticWeightAveraging(0.02, 2, 2),
        {"kind": stateful.Scheduled},
    ),
    "Timer": (lambda: shipped.Timer("01:00:00:00"), {}),
}
REFUSED = {"BatchSizeFinder", "LearningRateFinder"}
ONLY_SHOW = {
    "DeviceStatsMonitor": shipped.DeviceStatsMonitor,
    "LearningRateMonitor": shipped.LearningRateMonitor,
    "ModelSummary": shipped.ModelSummary,
    "RichModelSummary": shipped.RichModelSummary,
    "RichProgressBar": shipped.RichProgressBar,
    "TQDMProgressBar": shipped.TQDMProgressBar,
    "ThroughputMonitor": lambda: shipped.ThroughputMonitor(lambda batch: len(batch[0])),
}
NOT_FOR_A_FIT = {"Callback", "Checkpoint", "ProgressBar", "BasePredictionWriter"}  # bases, and for prediction


def test_every_shipped_callback_is_classified():
    found = {
        name for name, each in inspect.getmembers(shipped, inspect.isclass) if issubclass(each, pl.Callback)
    }
    assert found == TOUCH_THE_RESULT.keys() | REFUSED | ONLY_SHOW.keys() | NOT_FOR_A_FIT


def assert_any_stop_changes_nothing(kind, tmp_path, notes, one_by_one, **options):
    reference = stateful.fit(kind, tmp_path / "reference", **options)
    moments = list(dict.fromkeys(notes("events")))
    assert len(moments) > 8
    assert stateful.fit(kind, tmp_path / "reference", **options) == reference  # a finished run
    if not one_by_one:  # one run is stopped again and again. A stop may pass the next three moments
        for moment in moments[1:-3:5]:
            assert stateful.fit(kind, tmp_path / "chain", moment, **options) == 143, moment
        assert stateful.fit(kind, tmp_path / "chain", **options) == reference
        return
    for number, moment in enumerate(moments):
        assert stateful.fit(kind, tmp_path / str(number), moment, **options) == 143
        assert stateful.fit(kind, tmp_path / str(number), **options) == reference, moment


STOPS = [pytest.param(False, id="chain"), pytest.param(True, id="one by one", marks=pytest.mark.slow)]


@pytest.mark.parametrize("one_by_one", STOPS)
@pytest.mark.parametrize("name", TOUCH_THE_RESULT)
def test_lightnings_callbacks_resume_from_any_moment(name, one_by_one, tmp_path, notes, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make, options = TOUCH_THE_RESULT[name]
    options = {"kind": stateful.Plain, "callbacks": lambda: [make()]} | options
    assert_any_stop_changes_nothing(tmp_path=tmp_path, notes=notes, one_by_one=one_by_one, **options)


@pytest.mark.parametrize("one_by_one", STOPS)
@pytest.mark.parametrize("kind", stateful.HABITS, ids=lambda kind: kind.__name__)
def test_ordinary_code_resumes_from_any_moment(kind, one_by_one, tmp_path, notes):
    assert_any_stop_changes_nothing(kind, tmp_path, notes, one_by_one)


@pytest.mark.parametrize("name", ONLY_SHOW)
def test_displays_change_nothing(name, tmp_path):
    options = {"callbacks": lambda: [ONLY_SHOW[name]()], "logger": True, "enable_progress_bar": "Bar" in name}
    assert stateful.fit(stateful.Plain, tmp_path, "validating after 6", **options) == 143
    assert (
        stateful.fit(stateful.Plain, tmp_path, **options)["weights"]
        == stateful.fit(stateful.Plain)["weights"]
    )


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_searches_are_refused(name):
    with pytest.raises(UserError, match=f"{name} would search again"):
        stateful.fit(stateful.Plain, callbacks=lambda: [getattr(shipped, name)()])


@pytest.mark.slow
def test_a_finished_average_trains_on_from_the_training_weights(tmp_path):
    def fit(folder, epochs):
        return stateful.fit(
            stateful.Plain, folder, None, lambda: [shipped.EMAWeightAveraging(decay=0.8)], max_epochs=epochs
        )

    fit(tmp_path, 2)
    assert fit(tmp_path, 4) == fit(None, 4)


@pytest.mark.slow
def test_a_sampler_follows_its_hook_and_an_epoch_its_data_set():
    class Excluding(stateful.Mining):
        def training_step(self, batch, batch_idx):
            assert self.current_epoch == 0 or batch[0].unique(dim=0).shape == (1, 6)
            return self.head.bias.sum()

        def on_train_epoch_end(self):
            self.sampler.weights[1:] = 0

    assert stateful.fit(Excluding)["step"] == 9
    lengthening = stateful.fit(stateful.Lengthening)
    assert lengthening["step"] == 2 + 4 + 3 and len(lengthening["metrics"]) == 1 + 3 * 2 + 1


def test_only_loaders_that_read_the_weights_add_a_copy_of_them(tmp_path):
    class Asking(stateful.Reloading):
        def train_dataloader(self):
            assert self.head.weight.device.type == "cpu" and self.head.weight.numel() == 24
            return super().train_dataloader()

    def kept(kind):
        stateful.fit(kind, tmp_path / kind.__name__)
        (path,) = (tmp_path / kind.__name__).rglob("last.ckpt")
        return TrainingState.of(torch.load(path)).by_rank["loaders' weights"][0]

    assert kept(Asking) == {"first": {}, "train": {}, "val": {}}
    assert kept(stateful.Relabelling)["train"].keys() == stateful.Plain().state_dict().keys()


@pytest.mark.slow
def test_a_layer_that_a_step_adds_is_warned_of_and_can_be_rebuilt(tmp_path, caplog):
    class Adding(stateful.Plain):
        def loss(self, x, y):
            if self.global_step == 1 and self.training:
                self.backbone.append(torch.nn.Linear(8, 8))
            return super().loss(x, y)

    class Rebuilding(Adding):
        def on_load_checkpoint(self, checkpoint):
            if "backbone.4.weight" in checkpoint["state_dict"] and len(self.backbone) == 4:
                self.backbone.append(torch.nn.Linear(8, 8))

    assert stateful.fit(Adding, tmp_path, "train after 4") == 143
    assert "A step has added, replaced or removed model.backbone.4" in caplog.text
    with pytest.raises(UserError, match=r"has no backbone.4.*on_load_checkpoint"):
        stateful.fit(Adding, tmp_path)
    assert stateful.fit(Rebuilding, tmp_path) == stateful.fit(Adding)


def test_a_hook_that_is_called_again_overwrites_no_file(tmp_path):
    assert stateful.fit(stateful.Exporting, tmp_path, "train after 5") == 143
    written = {path: path.read_bytes() for path in tmp_path.glob("head.*")}
    assert stateful.fit(stateful.Exporting, tmp_path) == stateful.fit(stateful.Exporting)
    assert len(written) == 2 and written == {path: path.read_bytes() for path in written}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_sanity_check_fills_a_cache_on_disk_and_overwrites_no_best_model(tmp_path, workers):
    class Cached(torch.utils.data.Dataset):
        def __init__(self):
            self.points, self.files = stateful.points(4, 1), {}

        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index not in self.files:
                self.files[index] = tmp_path / f"{id(self)} {index}.pt"
                torch.save(self.points[index], self.files[index])
            return torch.load(self.files[index])

    class Keeping(stateful.Plain):
        options = {"num_sanity_val_steps": 1}  # noqa: RUF012

        def val_dataloader(self):
            return torch.utils.data.DataLoader(
                Cached(), 4, num_workers=workers, persistent_workers=workers > 0
            )

        def on_validation_end(self):
            if self.trainer.sanity_checking:
                (tmp_path / "best").write_text(f"of model {id(self)}")

    assert stateful.fit(Keeping, tmp_path / "fit", "train after 4") == 143
    best = (tmp_path / "best").read_text()
    resumed = stateful.fit(Keeping, tmp_path / "fit")
    assert (tmp_path / "best").read_text() == best
    assert resumed == stateful.fit(Keeping)


def test_a_reference_to_a_redirected_function_writes_in_earnest_after_the_block(tmp_path):
    with throwing_writes_away():
        kept = open
        (tmp_path / "within").write_text("")
    kept(tmp_path / "after", "w").close()
    assert [path.name for path in tmp_path.iterdir()] == ["after"]


def test_state_that_cannot_be_saved_is_warned_of(caplog):
    class Keeping(stateful.Plain):
        def on_train_batch_end(self, *_):
            self.kept = [*getattr(self, "kept", []), iter(())]

    stateful.fit(Keeping)
    assert caplog.text.count("model.kept changes during training") == 1


def test_a_hook_can_pickle_its_model():
    class Pickling(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.size = len(pickle.loads(pickle.dumps(module)).backbone)

    pickling = Pickling()
    stateful.fit(stateful.Measuring, callbacks=lambda: [pickling])
    assert pickling.size == 4


MOMENTS = ["train after 1", "validating after 2", "epoch after 4", "train after 5"]
ON_RANKS = [
    (stateful.Gathering, 2, {}),
    (stateful.Measuring, 2, {}),
    (stateful.Swapping, 3, {}),
    (stateful.Mining, 2, {}),
]
ON_RANKS += [(stateful.Exporting, 2, {}), (stateful.Gan, 2, {"strategy": "ddp_find_unused_parameters_true"})]
ON_RANKS += [
    (stateful.Plain, 3, {"callbacks": stateful.backbone_finetuning}),
    (stateful.Plain, 2, {"virtual_devices": 3}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ranks", "options"), ON_RANKS)
def test_so_it_does_on_several_ranks(kind, ranks, options, tmp_path):
    options = options | {"size": 8 * max(ranks, options.get("virtual_devices", 0))}
    reference, resumed = on_ranks(ranks, stateful.stopped_again_and_again, kind, tmp_path, MOMENTS, options)
    assert resumed == reference


@pytest.mark.slow
def test_thawed_layers_are_averaged_over_the_ranks():
    first, second = on_ranks(
        2, stateful.on_every_rank, stateful.Plain, {"callbacks": stateful.backbone_finetuning}
    )
    assert (
        first["frozen"] == []
        and first["weights"]["backbone.0.weight"] == second["weights"]["backbone.0.weight"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [stateful.Counting, stateful.CountingAlike])
def test_metrics_keep_every_sample_over_a_move(kind, tmp_path):
    options = {"size": 24, "precision": 64}
    assert on_ranks(2, stateful.fit_with, kind, tmp_path, "train after 2", options) == 143
    moved = stateful.fit(kind, tmp_path, **options)
    assert {(each["summed"], each["listed"]) for each in moved["metrics"] if "summed" in each} == {
        ("24.0", "24.0")
    }


leaves = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3), st.binary(max_size=3)
)
leaves |= st.lists(st.floats(width=32), max_size=3).flatmap(
    lambda each: st.sampled_from(
        [torch.tensor(each), np.array(each), np.array(each).astype(str), np.float32(len(each))]
    )
)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3).flatmap(
            lambda each: st.sampled_from([each, tuple(each), collections.deque(each, 5)])
        )
        | st.dictionaries(st.integers() | st.tuples(st.text(max_size=2)), inner, max_size=3)
        | st.builds(stateful.Transition, inner, inner)
        | st.builds(stateful.Prediction, inner, inner)
    ),
    max_leaves=6,
)


@pytest.mark.slow
@given(values)
def test_a_value_comes_back_from_a_file_as_it_was(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "value.ckpt"
    torch.save({"value": encode(value)}, path)
    back = Decoder(torch.device("cpu")).decode(torch.load(path, weights_only=True)["value"])
    assert repr(back) == repr(value) and digest(back) == digest(value)
