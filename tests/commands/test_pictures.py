"""Pictures and texts at each validation."""

import pytest
from harness import assert_identical

from samestep.errors import UserError

DRAWING = ("dataset=toy", "model._target_=toy.describing.Drawing", "trainer.max_epochs=3", "callbacks=ema")
ON = ("run.validation_pictures=true", "run.report=true")


def files(run):
    return {each.relative_to(run.dir): each.read_bytes() for each in run.dir.glob("validations/*/*")}


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_they_change_no_bit_and_outlast_a_stop(devices, train, tmp_path):
    settings = (*DRAWING, f"virtual_devices={devices}")
    plain, whole = train(*settings), train(*settings, *ON, dir=tmp_path / "whole")
    train(*settings, *ON, dir=tmp_path / "stopped", stop_at="train after 9")
    assert [each.name for each in tmp_path.glob("stopped/validations/*")] == ["step-000005"]
    resumed = train(*settings, *ON, f"trainer.devices={devices}", dir=tmp_path / "stopped")
    assert_identical(whole, plain)
    assert_identical(resumed, plain)
    assert files(resumed) == files(whole) and len(files(whole)) == 3 * 4

    page = (resumed.dir / "report.html").read_text()
    assert page.count('<img alt="&lt;b&gt;Losses"') == 1 + 3 and "<i>" not in page and "<b>" not in page
    validated = [float(row["val/loss"]) for row in plain.rows if "val/loss" in row]
    for step, loss in zip((5, 10, 15), validated, strict=True):
        mean, _, size = (resumed.dir / f"validations/step-{step:06}/1.txt").read_text().partition(" of ")
        assert (float(mean), size) == (pytest.approx(loss), "9") and mean in page
    best = plain.result["best"]["step"]  # of the averaged weights, which were validated
    assert (resumed.dir / f"validations/step-{best:06}/2.txt").read_text() == (
        f"<i>{plain.checkpoint('best')['state_dict']['head.bias'].sum().item()}"
    )


@pytest.mark.parametrize(
    ("split", "message"), [("val", r"pictures\(\) or texts\(\)"), ("null", "best.split=val")]
)
def test_a_run_that_would_have_none_is_refused(split, message, train):
    with pytest.raises(UserError, match=message):
        train("dataset=toy", *ON, f"best.split={split}")
