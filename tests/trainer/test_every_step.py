"""Stop a short run at every moment, run it again, and compare with the run that was never stopped."""

import pytest
from harness import assert_identical

from samestep.data.combine import MODES

STEP_SCHEDULE = "scheduler=cosine scheduler.interval=step scheduler.warmup=0.5"
PLATEAU = "scheduler=plateau scheduler.patience=0 +scheduler.threshold=0.5"
CASES = {
    "epoch schedule": "scheduler=cosine",
    "accumulation": f"trainer.accumulate_grad_batches=2 {STEP_SCHEDULE}",
    "mid-epoch validation and plateau": f"trainer.val_check_interval=2 trainer.max_epochs=3 {PLATEAU}",
    "validation within an accumulation": f"trainer.accumulate_grad_batches=3 trainer.val_check_interval=2 {PLATEAU}",
    "validation across epochs": "trainer.check_val_every_n_epoch=null trainer.val_check_interval=3 optimizer=sgd",
    "max_steps mid-epoch": f"trainer.max_steps=7 trainer.max_epochs=null trainer.val_check_interval=2 {STEP_SCHEDULE}",
    "max_steps on an epoch's last batch": "trainer.max_steps=5 scheduler=multistep",
    "limit_train_batches": "trainer.limit_train_batches=2 trainer.max_epochs=4 trainer.check_val_every_n_epoch=2",
    "early stopping": "best.patience=2 best.mode=max trainer.val_check_interval=2 trainer.max_epochs=9",
    "overfit_batches": "trainer.overfit_batches=2",
    "epoch boundaries only": f"resume=epoch trainer.limit_train_batches=3 {PLATEAU}",
    "sequential": "sampler=sequential loader.batch_size=8",
    "weighted": "sampler=weighted loader.batch_size=8",
    "identity": "sampler=identity loader.batch_size=6 sampler.num_instances=2",
    "torch sampler": "sampler._target_=torch.utils.data.RandomSampler loader.batch_size=8",
    **{mode: f"dataset=toys combine={mode} trainer.limit_train_batches=4 best.split=null" for mode in MODES},
}


def overrides(case):
    return CASES[case].split() + ([] if "dataset=" in CASES[case] else ["dataset=toy"])


QUICK = ("epoch schedule", "validation within an accumulation", "max_steps mid-epoch", "mix")


@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in CASES]
)
def test_resuming_from_any_moment_changes_nothing(case, train, notes, tmp_path):
    reference = train(*overrides(case))
    moments = notes("events")
    validations = [moment for moment in moments if moment.startswith("validated")]
    assert len(moments) >= 5
    for number, moment in enumerate(moments):
        stopped = train(*overrides(case), dir=tmp_path / str(number), stop_at=moment)
        assert stopped.result["status"] == "interrupted"
        assert_identical(train(*overrides(case), dir=stopped.dir), reference)
        both = notes("events")
        assert list(dict.fromkeys(each for each in both if each.startswith("validated"))) == validations, (
            moment
        )
        if "accumulate" not in CASES[case] and "resume=epoch" not in CASES[case]:
            done = [each for each in both if each.startswith(("train", "validated"))]
            assert len(done) == len(set(done)), f"work was repeated after {moment}"


@pytest.mark.slow
@pytest.mark.parametrize("case", ["accumulation", "mid-epoch validation and plateau", "early stopping"])
def test_a_crash_at_any_moment_changes_nothing(case, train, notes, tmp_path):
    settings = [*overrides(case), "resume.every_n_steps=3"]
    reference = train(*settings)
    for moment in notes("events"):  # one run, which crashes again and again
        assert (
            train(*settings, dir=tmp_path / "run", stop_at=moment, how="crash").result["status"] == "failed"
        )
    assert_identical(train(*settings, dir=tmp_path / "run"), reference)


@pytest.mark.slow
def test_the_worker_count_may_change_at_every_step(train, tmp_path):
    for step in range(1, 11):
        train(
            "dataset=toy",
            f"loader.num_workers={step % 3}",
            dir=tmp_path / "run",
            stop_at=f"train after {step}",
        )
    assert_identical(train("dataset=toy", dir=tmp_path / "run"), train("dataset=toy"))


@pytest.mark.slow
def test_the_cases_do_what_they_say(train):
    assert train(*overrides("early stopping")).result["step"] < 20
    assert len({row["lr"] for row in train(*overrides("mid-epoch validation and plateau")).rows}) == 2
    rows = train(*overrides("accumulation")).rows
    assert [row["step"] for row in rows] == list("012345") and len({row["lr"] for row in rows}) == 6
    assert [row["step"] for row in rows if "val/loss" in row] == ["2", "5"]
    overfitted = [line["samples"] for line in train(*overrides("overfit_batches")).trace]
    assert overfitted[:2] == overfitted[2:] and overfitted[0] != overfitted[1]


@pytest.mark.slow
def test_three_ranks_resume_bit_for_bit(train, tmp_path):
    settings = ("dataset=toy", "trainer.devices=3", "model.width=512", "trainer.accumulate_grad_batches=2")
    for moment in ("train after 1", "validating after 5"):
        train(*settings, dir=tmp_path / "run", stop_at=moment)
    assert_identical(train(*settings, dir=tmp_path / "run"), train(*settings))


def test_a_run_moves_from_two_devices_to_three_to_one(train, tmp_path):
    settings = ("dataset=toy",)
    assert (
        train(*settings, "trainer.devices=2", dir=tmp_path / "run", stop_at="train after 3").result["step"]
        == 3
    )
    assert (
        train(*settings, "trainer.devices=3", dir=tmp_path / "run", stop_at="train after 7").result["step"]
        == 7
    )
    assert_identical(train(*settings, dir=tmp_path / "run"), train(*settings, "virtual_devices=2"))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_at_99_percent_reads_no_skipped_sample(workers, train, notes, tmp_path):
    settings = ("dataset=toy", "dataset.size=200", "loader.batch_size=2", "trainer.max_epochs=1")
    train(*settings, dir=tmp_path / "run", stop_at="train after 99")
    notes("reads")
    resumed = train(*settings, f"loader.num_workers={workers}", dir=tmp_path / "run")
    reads = [int(line.split()[1]) for line in notes("reads") if line.startswith("train")]
    assert reads == resumed.trace[-1]["samples"]["train"] and len(reads) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "short", "long"), [("max_epochs", 1, 3), ("max_steps", 3, 8), ("max_steps", 5, 8)]
)
def test_a_finished_run_can_be_made_longer(key, short, long, train, tmp_path):
    train("dataset=toy", *PLATEAU.split(), f"trainer.{key}={short}", dir=tmp_path / "run")
    longer = ("dataset=toy", *PLATEAU.split(), f"trainer.{key}={long}")
    assert_identical(train(*longer, dir=tmp_path / "run"), train(*longer))


@pytest.mark.slow
def test_a_longer_run_follows_the_longer_schedule(train, tmp_path):
    settings = ("dataset=toy", "scheduler=cosine")
    train(*settings, "trainer.max_epochs=1", dir=tmp_path / "run")
    assert train(*settings, dir=tmp_path / "run").rows == train(*settings).rows


@pytest.mark.slow
def test_hooks_that_draw_and_data_that_follows_the_epoch(train, tmp_path):
    settings = ("dataset=toy", "+callbacks.noise._target_=toy.Noise", "dataset._target_=toy.curriculum")
    for moment in ("train after 3", "train after 5", "train after 7"):
        train(*settings, "loader.num_workers=1", dir=tmp_path / "run", stop_at=moment)
    reference = train(*settings)
    assert_identical(train(*settings, "loader.num_workers=1", dir=tmp_path / "run"), reference)
    without = train(*settings[:2]).trace
    assert reference.trace[:5] == without[:5] and reference.trace[5:] != without[5:]
