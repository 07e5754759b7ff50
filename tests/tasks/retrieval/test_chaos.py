import pytest
from chaos import torment

SMALL = ["dataset=pedestrians", "model.losses.mlm=1", "dataset.identities=[12,12,12]", "loader.batch_size=16"]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_chaos(devices, tmp_path):
    torment([*SMALL, "trainer.max_epochs=5"], devices, kills=26, folder=tmp_path)
