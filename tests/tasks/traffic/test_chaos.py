import pytest
from chaos import torment

SMALL = ["dataset=roads", "model=stid", "dataset.sensors=6", "dataset.days=2", "loader.batch_size=48"]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_chaos(devices, tmp_path):
    torment([*SMALL, "trainer.max_epochs=5"], devices, kills=26, folder=tmp_path)
