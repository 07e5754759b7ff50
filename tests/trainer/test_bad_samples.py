import pytest
import toy
from harness import Run, assert_identical

from samestep.errors import RunError, UserError

IN_ORDER = ("dataset=toy", "sampler=sequential")
REPLACE = ("dataset=toy", "loader.on_bad_sample=replace", "loader.max_bad_share=0.1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "problem", "settings", "saved"),
    [
        ("raise", "OSError: cannot decode", "loader.num_workers=2", 3),
        ("none", "sample is None", "trainer.devices=2", 3),
        ("nested", r"sample\['extra'\]\['weights'\]\[1\] is None", "trainer.accumulate_grad_batches=2", 1),
    ],
)
def test_a_bad_sample_stops_the_run_with_its_progress_saved(
    fault, problem, settings, saved, train, tmp_path, monkeypatch
):
    run = Run(tmp_path / "run")
    monkeypatch.setenv("TOY_BAD", f"train:19:{fault}")
    with pytest.raises(UserError, match=rf"sample 19 of 'train' \(train/19\.png\): {problem}"):
        train(*IN_ORDER, settings, dir=run.dir)
    assert (run.result["status"], run.checkpoint("last")["global_step"]) == ("failed", saved)
    monkeypatch.delenv("TOY_BAD")
    assert_identical(train(*IN_ORDER, settings, dir=run.dir), train(*IN_ORDER, settings))


@pytest.mark.slow
@pytest.mark.parametrize("split", ["val", "test"])
def test_evaluation_never_replaces_a_sample(split, train, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_BAD", f"{split}:6:none")
    with pytest.raises(UserError, match=f"sample 6 of '{split}'"):
        train(*REPLACE, dir=tmp_path / "run")
    assert Run(tmp_path / "run").result["step"] == {"val": 5, "test": 10}[split]
    monkeypatch.delenv("TOY_BAD")
    assert_identical(train(*REPLACE, dir=tmp_path / "run"), train(*REPLACE))


@pytest.mark.slow
def test_replacing_is_listed_and_keeps_both_promises(train, tmp_path, monkeypatch):
    settings = (
        *REPLACE,
        "trainer.precision=64",
        "sampler=identity",
        "sampler.num_instances=2",
        "loader.batch_size=6",
    )
    clean = train(*settings, dir=tmp_path / "clean")
    monkeypatch.setenv("TOY_BAD", "train:3:raise,train:14:nested")
    run, labels = train(*settings), toy.read().train.labels
    assert sorted((bad["index"], bad["file"]) for bad in run.result["replaced"]) == [
        (3, "train/3.png"),
        (14, "train/14.png"),
    ]
    for line, planned in zip(run.trace, clean.trace, strict=True):
        for index, meant in zip(line["samples"]["train"], planned["samples"]["train"], strict=True):
            assert labels[index] == labels[meant] and (index == meant) != (meant in (3, 14))
    on_three = train(*settings, "trainer.devices=3", dir=tmp_path / "three")
    assert [line["samples"] for line in on_three.trace] == [line["samples"] for line in run.trace]
    train(*settings, dir=tmp_path / "stopped", stop_at="train after 2")
    assert_identical(train(*settings, dir=tmp_path / "stopped"), run)


def test_too_many_bad_samples_stop_the_run(train, monkeypatch):
    monkeypatch.setenv("TOY_BAD", "train:1:none,train:8:none,train:20:none")
    with pytest.raises(UserError, match=r"3 of the 22 samples .* loader\.max_bad_share=0\.1"):
        train(*REPLACE)


@pytest.mark.slow
@pytest.mark.parametrize(("index", "step", "devices"), [(12, 2, 1), (21, 4, 2)])
def test_a_loss_that_is_not_finite_never_reaches_a_checkpoint(
    index, step, devices, train, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOY_BAD", f"train:{index}:nan")
    run = Run(tmp_path / "run")
    with pytest.raises(RunError, match=rf"loss is nan at step {step} .*\[{5 * step}, {5 * step + 1}"):
        train(*IN_ORDER, "resume.every_n_steps=1", f"trainer.devices={devices}", dir=run.dir)
    assert run.result["status"] == "failed" and run.checkpoint("last")["global_step"] == step
    assert all(value.isfinite().all() for value in run.weights.values())


def test_nor_do_weights_that_an_infinite_gradient_spoiled(train, tmp_path, monkeypatch):
    monkeypatch.setattr(
        toy.Net, "loss", lambda self, batch: (self.head.bias - self.head.bias.detach()).sqrt().sum()
    )
    with pytest.raises(RunError, match=r"head\.bias is not finite after step 0"):
        train("dataset=toy", "trainer.max_steps=1", dir=tmp_path / "run")
    assert Run(tmp_path / "run").checkpoint("last")["global_step"] == 0


@pytest.mark.slow
def test_a_read_that_fails_only_once_changes_nothing(train, tmp_path, monkeypatch):
    reference, read, faults = train(*IN_ORDER), toy.Points.__getitem__, [OSError("stale file handle")]

    def flaky(self, index):
        if index == 12 and faults:
            raise faults.pop()
        return read(self, index)

    monkeypatch.setattr(toy.Points, "__getitem__", flaky)
    assert_identical(train(*IN_ORDER, dir=tmp_path / "run"), reference)
    assert not faults
