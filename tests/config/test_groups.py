"""A task's everyday needs: its data's forms, metrics, schedules, optimisers and Lightning's callbacks."""

import math

import pytest
import torch
from harness import assert_identical, evaluate

from samestep.data.lists import Samples, with_lists_as_sets
from samestep.errors import UserError

TOY = "dataset=toy"
GAN = ("model._target_=toy.tasks.Gan", "+optimizers.generator.lr=0.1", "+optimizers.critic.lr=0.01")
CASES = {
    "ema": "callbacks=ema callbacks.ema.decay=0.7",
    "swa": "callbacks=swa callbacks.swa.swa_epoch_start=2 model._target_=toy.broken.Normalised dataset.size=10",
    "finetune": "callbacks=finetune callbacks.finetune.frozen=[body] callbacks.finetune.until_epoch=1 scheduler=cosine",
    "gan": f"{' '.join(GAN)} scheduler=cosine",
    "two optimisers": "+optimizers.head._target_=torch.optim.SGD +optimizers.head.momentum=0.9"
    " scheduler=cosine_in_steps",
    "reloading": "dataset._target_=toy.tasks.by_epoch trainer.reload_dataloaders_every_n_epochs=1",
    "weights": "sampler=weighted +callbacks.weights._target_=toy.tasks.Reweighting",
    "an attribute": "model._target_=toy.tasks.Counting",
    "None": "dataset._target_=toy.tasks.patchy model._target_=toy.tasks.Captioned sampler=sequential",
    "skipping": "model._target_=toy.tasks.Skipping trainer.accumulate_grad_batches=2",
}


def of(case):
    return TOY, *CASES[case].split()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_resumes_exactly(case, train, notes, tmp_path):
    reference = train(*of(case))
    for moment in notes("events")[1:-2:4]:
        train(*of(case), dir=tmp_path / "run", stop_at=moment)
    assert_identical(train(*of(case), dir=tmp_path / "run"), reference)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["finetune", "None", "skipping", "two optimisers", "reloading", "ema"])
def test_and_is_the_same_on_two_devices(case, train, tmp_path):
    fixed = (*of(case), "virtual_devices=3")
    assert train(*fixed, "trainer.devices=2", dir=tmp_path / "a").rows == train(*fixed).rows


@pytest.mark.slow
def test_a_list_of_samples_is_a_data_set(train):
    assert (
        train(TOY, "dataset._target_=toy.tasks.listed").trace[0]["samples"] == train(TOY).trace[0]["samples"]
    )


def test_a_list_of_data_sets_is_not(caplog):
    for samples in (
        [(torch.ones(2), 1)],
        [{"text": "a"}],
        [torch.ones(2)] * 33,
        [torch.tensor(1.0)],
        ["a", "b"],
    ):
        assert isinstance(with_lists_as_sets({"a": samples})["a"], Samples)
    sets = [range(3), torch.utils.data.TensorDataset(torch.ones(2))]
    assert with_lists_as_sets(sets) == sets and not caplog.text
    assert (
        len(with_lists_as_sets([torch.ones(2), torch.ones(3)])) == 2
        and "each tensor counts as a source" in caplog.text
    )


def test_none_on_purpose_and_dropped_samples(train, notes, caplog):
    run = train(*of("None"))
    assert notes("trained")[:4] == ["4", "5", "5", "2"] and "train/loss" not in run.rows[1]
    assert "collate leaves 5 of 9 samples out of val" in caplog.text


@pytest.mark.slow
def test_a_skipped_step_changes_no_weight(train, tmp_path):
    settings = (TOY, "model._target_=toy.tasks.Skipping", "best.split=null")
    one, three = (train(*settings, f"trainer.max_steps={steps}") for steps in (1, 3))
    assert one.result["weights_sha256"] == three.result["weights_sha256"]


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_logged_metric_counts_each_sample_once_and_can_choose_the_best(devices, train):
    settings = ("model._target_=toy.tasks.Measured", "dataset.val=11", f"trainer.devices={devices}")
    result = train(TOY, *settings, "best.metric=f1", "best.mode=max", "best.patience=3").result
    assert (result["metrics"]["val/count"], result["metrics"]["test/count"]) == (11, 7)
    assert result["best"]["score"] == result["metrics"]["val/f1"]


def test_a_gan_counts_a_batch_as_one_step_and_logs_every_one(train):
    run = train(*of("gan"))
    assert run.result["step"] == run.result["total_steps"] == len(run.rows) == 10
    assert all("critic" in row for row in run.rows)
    assert [row["step"] for row in run.rows if "generator" in row] == ["1", "3", "6", "8"]
    assert [float(row["lr"]) for row in run.rows] == pytest.approx([0.1] * 5 + [0.05] * 5)
    assert train(TOY, *GAN, "trainer.max_steps=3").result["step"] == 3


@pytest.mark.slow
def test_optimisers_take_the_parts_that_they_name(train):
    checkpoint = train(*of("two optimisers")).checkpoint("last")
    assert checkpoint["samestep"]["structure"]["groups"] == [
        [["head.weight", "head.bias"], ["body.1.weight", "body.1.bias"]]
    ]
    state = checkpoint["optimizer_states"][0]["state"]
    assert "momentum_buffer" in state[0] and "exp_avg" in state[2]
    apart = train(TOY, "+optimizers.first.params=[head]")
    assert apart.result["weights_sha256"] == train(TOY).result["weights_sha256"]
    with pytest.raises(UserError, match=r"optimizers.tail finds no parameter.*body, head"):
        train(TOY, "+optimizers.tail.lr=1")


def test_a_schedule_in_steps_spans_max_steps(train, caplog):
    settings = ("scheduler=cosine_in_steps", "scheduler.warmup=2", "trainer.max_steps=6", "optimizer.lr=0.01")
    expected = [0.1, 0.55, *((1 + math.cos(math.pi * step / 4)) / 2 for step in range(4))]
    assert [100 * float(row["lr"]) for row in train(TOY, *settings).rows] == pytest.approx(expected)
    assert "scheduler" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ("scheduler=cosine trainer.max_steps=3", "scheduler=cosine never moves"),
        (
            "scheduler=cosine_by_step scheduler.warmup=2 trainer.max_steps=3",
            "lasts through the run's 0.6 epochs",
        ),
        ("scheduler=cosine_by_step scheduler.warmup=0 trainer.max_steps=3", "ends the run at 30% of it"),
        ("scheduler=cosine_by_step scheduler.warmup=1.5", "takes most of the run's 2 epochs"),
        ("scheduler=multistep scheduler.milestones=[100]", "comes after the run's 2 epochs"),
    ],
)
def test_one_that_does_not_fit_is_warned_of(settings, warning, train, caplog):
    train(TOY, *settings.split())
    assert warning in caplog.text and "cosine_in_steps" in caplog.text


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ("callbacks=swa trainer.max_steps=3", "only after trainer.max_epochs"),
        (f"{CASES['reloading']} scheduler=cosine_in_steps", "batches in each epoch, and epoch 1 has"),
    ],
)
def test_so_are_other_settings_that_cannot_do_what_they_say(settings, warning, train, caplog):
    train(TOY, *settings.split())
    assert caplog.text.count(warning) == 1


@pytest.mark.slow
def test_the_presets_do_what_they_say(train):
    settings = (*of("finetune"), "best.split=null")
    first, frozen, thawed = (train(*settings, f"trainer.max_steps={steps}").weights for steps in (1, 5, 6))
    assert torch.equal(first["body.1.weight"], frozen["body.1.weight"])
    assert not torch.equal(frozen["body.1.weight"], thawed["body.1.weight"])
    with pytest.raises(UserError, match=r"frozen names 'backbone', which is no layer.*: body, head"):
        train(TOY, "callbacks=finetune")
    for case in (of("ema"), (TOY, "callbacks=swa", "callbacks.swa.swa_epoch_start=1")):
        run = train(*case)
        best = run.checkpoint("best")
        assert not torch.equal(best["state_dict"]["head.bias"], best["samestep"]["weights"]["head.bias"])
        scores = evaluate(f"checkpoint={run.path()}", "model._target_=toy.Net", "dataset._target_=toy.read")[
            "metrics"
        ]
        assert scores["test/loss"] == run.result["metrics"]["test/loss"]


@pytest.mark.slow
def test_a_finished_average_trains_on_from_the_training_weights(train, tmp_path):
    train(*of("ema"), "trainer.max_epochs=1", dir=tmp_path / "run")
    assert_identical(train(*of("ema"), dir=tmp_path / "run"), train(*of("ema")))


@pytest.mark.slow
def test_reloading_reads_each_epoch_and_weights_follow_their_hook(train, notes):
    assert [line["epoch"] for line in train(*of("reloading")).trace] == [0] * 5 + [1] * 4
    assert notes("read") == ["0", "1"]
    assert {index for line in train(*of("weights")).trace[5:] for index in line["samples"]["train"]} == {
        0,
        1,
        2,
    }


def test_model_checkpoint_keeps_its_files_in_the_run(train, tmp_path):
    node = "+callbacks.keep={_target_:pytorch_lightning.callbacks.ModelCheckpoint,monitor:val/loss,mode:max}"
    train(TOY, node, dir=tmp_path / "run", stop_at="train after 7")
    run = train(TOY, node, dir=tmp_path / "run")
    worst = max((row for row in run.rows if "val/loss" in row), key=lambda row: float(row["val/loss"]))
    assert [path.name for path in (run.dir / "model_checkpoints").iterdir()] == [
        f"epoch={worst['epoch']}-step={int(worst['step']) + 1}.ckpt"
    ]
