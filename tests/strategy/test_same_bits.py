"""With `virtual_devices=N`, no number of ranks changes a bit."""

from functools import cache

import pytest
from harness import assert_identical, evaluate, on_ranks
from toy import scripts

from samestep.data.combine import MODES

HABITS = (
    "Quiet Noisy Accumulating Brain16 Scaled Choosy Checkpointed Reentrant Stateful StatefulGathering Mixing"
)
HABITS += " OneMean UsedMean SometimesUsedMean GlobalContrast LocalContrast Chained"
HABITS += " Aliased Remembering MixingOnTheWay Reading"
CASES = {name: (getattr(scripts, name), {"virtual_devices": 5}) for name in HABITS.split()}
CASES["Normalised"] = (scripts.Normalised, {"virtual_devices": 5, "size": 35})
CASES["one virtual device"] = (scripts.Noisy, {"virtual_devices": 1, "batch_size": 12})
CASES["two, live on three ranks"] = (scripts.Chained, {"virtual_devices": 2, "batch_size": 9, "size": 37})
CASES["unsplit"] = (scripts.Noisy, {"virtual_devices": 5, "use_distributed_sampler": False})


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@cache
def habits_on(ranks):
    return on_ranks(ranks, scripts.fit_each, CASES)


@pytest.mark.slow
def test_a_plain_lightning_module_gives_the_same_bits_on_three_ranks():
    names = (
        "Accumulating",
        "Choosy",
        "Reentrant",
        "Remembering",
        "LocalContrast",
        "two, live on three ranks",
    )
    cases = {name: (CASES[name][0], CASES[name][1] | {"max_epochs": 1}) for name in names}
    assert on_ranks(3, scripts.fit_each, cases) == scripts.fit_each(cases)


@pytest.mark.parametrize("ranks", slow(2, 3, 4, 6))
def test_a_plain_lightning_module_follows_no_rule(ranks):
    for name in CASES:
        assert habits_on(ranks)[name] == habits_on(1)[name], name
    assert (
        len({habits_on(1)[name]["hash"] for name in ("Quiet", "Mixing", "Scaled", "Noisy", "Brain16")}) == 5
    )
    assert float(habits_on(1)["Scaled"]["metrics"][-1]["scale"]) < 2**22  # some steps were skipped


RUNS = {
    "timm": "dataset=timm",
    "bert": "dataset=bert",
    "toy": "dataset=toy scheduler=plateau scheduler.patience=0",
    "retrieval": "dataset=pedestrians dataset.identities=[8,3,3] loader.batch_size=16 trainer.max_epochs=3 "
    "model.width=8 model.image_width=8 model.head_width=4 model.layers=1 model.vocabulary_size=64 "
    + " ".join(f"model.losses.{name}=1" for name in ("sdm", "itc", "cmpm", "tal", "id", "mlm")),
    "stid": "dataset=roads trainer.max_epochs=2 trainer.limit_train_batches=4 trainer.limit_val_batches=2 "
    "trainer.limit_test_batches=2 loader.batch_size=18",
    "gpt": "dataset=python_docs dataset.context=16 model.layers=1 model.width=16 model.dropout=0.1 "
    "scheduler.warmup=1 trainer.max_steps=8 trainer.val_check_interval=4 trainer.limit_val_batches=2",
}
PACKAGES = {"retrieval": "retrieval", "gpt": "language"} | dict.fromkeys(
    ("stid", "agcrn", "ddgcrn"), "traffic"
)


def settings_of(name):
    if package := PACKAGES.get(name):
        pytest.importorskip(f"samestep.tasks.{package}")
    return (*RUNS[name].split(), "virtual_devices=4")


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_one_result_on_any_devices_and_after_moves(name, train, tmp_path):
    settings = settings_of(name)
    reference = train(*settings)
    for devices in (2, 3, 4):
        run = train(*settings, f"trainer.devices={devices}", dir=tmp_path / str(devices))
        assert_identical(run, reference)
    moved = (*settings, "resume.every_n_steps=1")
    for devices, step in ((4, 2), (1, 4), (3, 5)):
        how = "SIGTERM" if devices == 1 else "SIGKILL"  # one device is this very process
        train(
            *moved,
            f"trainer.devices={devices}",
            dir=tmp_path / "moved",
            stop_at=f"train after {step}",
            how=how,
        )
    assert_identical(train(*moved, "trainer.devices=2", dir=tmp_path / "moved"), reference)
    assert reference.result["virtual_devices"] == 4 and reference.result["device_changes"] == []


def test_a_stopped_run_moves_to_two_devices(train, tmp_path):
    settings = settings_of("toy")
    train(*settings, dir=tmp_path / "run", stop_at="validating after 5")
    assert_identical(train(*settings, "trainer.devices=2", dir=tmp_path / "run"), train(*settings))


@pytest.mark.slow
def test_500_steps(train, tmp_path):
    settings = (*settings_of("timm"), "dataset.size=800", "trainer.max_epochs=10")
    train(*settings, "trainer.devices=4", dir=tmp_path / "run", stop_at="train after 110", how="SIGKILL")
    train(*settings, dir=tmp_path / "run", stop_at="train after 260")
    train(*settings, "trainer.devices=3", dir=tmp_path / "run", stop_at="train after 370", how="SIGKILL")
    run = train(*settings, "trainer.devices=2", dir=tmp_path / "run")
    assert run.result["step"] == 500
    assert_identical(run, train(*settings))


@pytest.mark.slow
def test_a_script_that_is_stopped_and_moved(tmp_path):
    for ranks, moment in ((4, "train after 2"), (1, "validating after 4"), (3, "train after 6")):
        assert on_ranks(ranks, scripts.fit_until, tmp_path, moment) == 143
    moved, reference = on_ranks(2, scripts.fit_until, tmp_path, None), scripts.fit_until(None, None)
    assert (
        moved["hash"] == reference["hash"]
        and moved["metrics"] == reference["metrics"][-len(moved["metrics"]) :]
    )


@pytest.mark.parametrize(
    "settings",
    slow(
        *(f"dataset=toys combine={mode} trainer.accumulate_grad_batches=2" for mode in MODES),
        *(
            f"dataset=toy sampler={name}"
            for name in ("sequential", "weighted", "identity loader.batch_size=8")
        ),
        "dataset=toy sampler._target_=toy.Growing",
        "dataset=toy loader.per_device=true loader.batch_size=2 loader.num_workers=2",
        "dataset=toy trainer.precision=bf16-mixed trainer.gradient_clip_val=0.1",
        "dataset=toy compile=true loader.batch_size=11",  # 3, 3, 3 and 2 rows, so the ranks see other shapes
    ),
)
def test_so_do_all_samplers_combinations_and_options(settings, train, tmp_path):
    settings = (*settings.split(), "virtual_devices=4")
    train(*settings, "trainer.devices=3", dir=tmp_path / "run", stop_at="train after 2")
    assert_identical(train(*settings, "trainer.devices=2", dir=tmp_path / "run"), train(*settings))


@pytest.mark.slow
def test_evaluation_takes_the_runs_virtual_devices(train):
    run = train(*settings_of("bert"), "loader.per_device=true", "loader.batch_size=2")
    own = {name: value for name, value in run.result["metrics"].items() if name.startswith("test/")}
    trusted = ("model._target_=toy.third_party.Bert", "dataset._target_=toy.third_party.sentences")
    for devices in (1, 3):
        assert evaluate(f"checkpoint={run.path()}", *trusted, f"trainer.devices={devices}")["metrics"] == own
