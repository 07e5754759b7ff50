"""`evaluate` may give text, boxes and tensors of any width."""

import pytest
import toy
from toy.describing import about, checksum

from samestep.errors import UserError


@pytest.mark.slow
@pytest.mark.parametrize("devices", [(), ("virtual_devices=3", "trainer.devices=2")], ids=str)
def test_score_gets_each_sample_once_and_in_order(devices, train):
    """The test's last batch has one sample, so two of three devices have padding."""
    settings = ("dataset=toy", "model._target_=toy.describing.Describing", "dataset.val=8", "dataset.test=6")
    metrics = train(*settings, "trainer.max_epochs=1", *devices).result["metrics"]
    for split in ("val", "test"):
        points = getattr(toy.read(val=8, test=6), split)
        labels = points.labels.tolist()
        samples = list(map(about, points.images, labels))
        texts, found = ([each[name] for each in samples] for name in ("text", "found"))
        assert metrics[f"{split}/seen"] == checksum(texts, found, [1 + each for each in labels], labels)
        assert metrics[f"{split}/size"] == sum(labels) / 2 / len(labels) and f"{split}/text" not in metrics


@pytest.mark.parametrize(
    ("how", "more", "message"),
    [
        ("bare", "best.split=val", "returned a Tensor. Return a dict"),
        ("mean", "best.split=val", r"'loss' the shape \[\] for 8 samples"),
        ("short", "best.split=val", "'text' 7 entries for 8 samples"),
        ("letters", "best.split=val", "'text' a str for 8 samples"),
        ("object", "best.split=val", "'seen' a Generator"),
    ],
)
def test_a_wrong_result_is_refused_before_the_run_has_a_folder(how, more, message, train, tmp_path):
    with pytest.raises(UserError, match=message):
        train("dataset=toy", "model._target_=toy.describing.Wrong", f"+model.how={how}", more)
    assert not list(tmp_path.glob("outputs/*/run.json"))


class OneByOne(toy.Net):
    def evaluate(self, batch):
        return {name: each[:1] for name, each in super().evaluate(batch).items()}


@pytest.mark.slow
def test_a_task_for_one_sample_at_a_time_passes_the_trial(train):
    settings = ("dataset=toy", "loader.batch_size=1", "trainer.max_steps=1")
    own = train(*settings, f"model._target_={__name__}.OneByOne")
    assert own.result["metrics"] == train(*settings).result["metrics"]


@pytest.mark.parametrize(("how", "message"), [("sometimes", "only some batches"), ("squeezed", "more axes")])
def test_batches_that_do_not_go_together_are_refused(how, message, train):
    with pytest.raises(UserError, match=message):
        train("dataset=toy", "model._target_=toy.describing.Wrong", f"+model.how={how}")
