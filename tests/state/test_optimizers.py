"""Optimisers that wrap another."""

import pytest
from toy import optimizers, stateful

pytestmark = pytest.mark.filterwarnings("ignore")

MOMENTS = ["train after 1", "validating after 3", "train after 5", "train after 7"]


@pytest.mark.slow
@pytest.mark.parametrize("name", optimizers.WRAPPING)
def test_it_keeps_its_schedule_and_its_own_state(name, tmp_path, caplog):
    reference, resumed = stateful.stopped_again_and_again(optimizers.WRAPPING[name], tmp_path, MOMENTS, {})
    assert resumed == reference
    assert "changes during training" not in caplog.text
