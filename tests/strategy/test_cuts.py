"""How a batch is cut changes only rounding. 22 rows in batches of 5: no count here divides them, and 2 come last."""

import shutil
from dataclasses import replace

import pytest
from harness import assert_equivalent, execute, job
from toy import predicting

from samestep.data.combine import MODES

EXACT = ("dataset=toy", "trainer.precision=64", "model._target_=toy.broken.WithoutDropout")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "trainer.devices=2 loader.num_workers=2",
        "trainer.devices=3",
        "trainer.devices=4 loader.num_workers=1",
        "trainer.devices=2 trainer.use_distributed_sampler=false",
    ],
)
def test_any_device_count_gives_the_same_model(settings, train, tmp_path):
    run = train(*EXACT, *settings.split(), dir=tmp_path / "several")
    assert run.result["world_size"] == int(settings[16])
    assert_equivalent(run, train(*EXACT))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_so_does_every_combination(mode, train, tmp_path):
    settings = (
        "dataset=toys",
        "model._target_=toy.broken.WithoutDropout",
        "trainer.precision=64",
        f"combine={mode}",
        "trainer.accumulate_grad_batches=2",
    )
    run = train(*settings)
    assert_equivalent(train(*settings, "trainer.devices=3", dir=tmp_path / "three"), run)
    assert (
        len(run.trace) == 2 * {"min_size": 2, "max_size": 4, "max_size_cycle": 4, "concat": 5, "mix": 5}[mode]
    )
    by_set = [run.result["metrics"][f"test/{name}/loss"] for name in ("a", "b.0", "b.1")]
    assert len(set(by_set)) == 3 and run.result["metrics"]["test/loss"] == pytest.approx(sum(by_set) / 3)


@pytest.mark.slow
def test_a_batch_size_per_device_is_the_larger_global_one(train):
    run = train(*EXACT, "loader.per_device=true", "loader.batch_size=3", "trainer.devices=2")
    assert len(run.trace[0]["samples"]["train"]) == 6
    assert train(*EXACT, "loader.batch_size=6") == run


@pytest.mark.slow
def test_a_users_batch_sampler_keeps_its_batches(train, tmp_path):
    settings = (*EXACT, "sampler._target_=toy.Growing")
    run = train(*settings)
    assert [len(line["samples"]["train"]) for line in run.trace] == [1, 2, 3, 4] * 2
    train(*settings, "trainer.devices=3", dir=tmp_path / "run", stop_at="train after 6")
    assert_equivalent(train(*settings, "trainer.devices=2", dir=tmp_path / "run"), run)


@pytest.mark.slow
def test_an_unseeded_sampler_is_caught_across_ranks_and_goes_on_after_a_stop(train, tmp_path):
    settings = ("dataset=toy", "sampler._target_=toy.Growing", "+sampler.seeded=false")
    with pytest.raises(ValueError, match="ranks planned different batches"):
        train(*settings, "trainer.devices=2")
    train(*settings, dir=tmp_path / "run", stop_at="train after 2")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    first, second = (train(*settings, "trainer.max_epochs=3", dir=each) for each in (tmp_path / "run", copy))
    assert first.trace == second.trace


@pytest.mark.slow
def test_ranks_that_read_different_data_are_refused(train):
    with pytest.raises(ValueError, match=r"ranks read different data \(copy 0, copy 1\)"):
        train("dataset=toy", "dataset._target_=toy.broken.stale_copy", "trainer.devices=2")


@pytest.mark.slow
def test_data_is_prepared_once_and_each_sample_is_scored_once(train, notes):
    run = train(
        *EXACT[:2],
        "trainer.devices=3",
        "model._target_=toy.Counting",
        "best.metric=rows",
        "best.mode=min",
        "trainer.limit_val_batches=1",
    )
    assert sorted(notes("prepared")) == ["test on rank 0", "train on rank 0", "val on rank 0"]
    assert run.result["metrics"] == {"val/rows": 5, "val/in_order": 1, "test/rows": 7, "test/in_order": 1}


@pytest.mark.slow
def test_prediction_has_no_repeats():
    assert execute(replace(job("dataset=toy", "trainer.devices=3"), work=predicting.run)) == [[*range(7)]] * 3
