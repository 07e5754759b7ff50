import pytest
from chaos import torment

SMALL = ["dataset=roads", "model=stid", "dataset.sensors=6", "dataset.days=2", "loader.batch_size=48"]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [[1], [2], [1, 2, 3]], ids=str)
def test_chaos(devices, tmp_path, quick_clock):
    torment([*SMALL, "trainer.max_epochs=5"], devices, faults=51, folder=tmp_path)
