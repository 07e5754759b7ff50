import pytest
from harness import execute, job

from samestep.errors import RunError


def test_a_sound_task_passes(capsys):
    execute(job("dataset=toy", "debug=verify", "trainer.accumulate_grad_batches=2"))
    assert "The promise holds" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "resumed", "split"),
    [
        (
            "model._target_=toy.broken.Normalised",
            "the same",
            "step 0, in the loss, then the gradient of body.1.weight.\n"
            "  Likely cause: body.4 uses batch statistics.\n  Set virtual_devices=N",
        ),
        (
            "model._target_=toy.broken.PrivateGenerator",
            "step 2, in the loss, then the gradient of body.1.weight.\n  Likely cause: the model has a private",
            "the same",
        ),
        pytest.param(
            "model._target_=toy.broken.LocalNoise",
            "the same",
            "LocalNoise draws random numbers",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "dataset._target_=toy.broken.noisy_data",
            "data differs first at step 2, in row 0",
            "private generator",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["BatchNorm", "a private generator", "F.dropout", "a data set's generator"],
)
def test_a_broken_task_is_diagnosed(target, resumed, split, capsys):
    with pytest.raises(RunError, match="does not hold"):
        execute(job("dataset=toy", "debug=verify", target))
    first, second = capsys.readouterr().out.partition("Stopped and resumed:")[2].split("On two devices:")
    assert resumed in first and split in second


def test_with_virtual_devices_any_model_passes(capsys):
    execute(job("dataset=toy", "debug=verify", "model._target_=toy.broken.LocalNoise", "virtual_devices=3"))
    assert "The promise holds" in capsys.readouterr().out


def test_batch_norm_is_warned_of_in_any_run(train, caplog):
    train("dataset=toy", "model._target_=toy.broken.Normalised")
    assert "depends on the device count" in caplog.text and "body.4 uses batch statistics" in caplog.text
