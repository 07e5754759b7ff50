import pytest
from chaos import torment

SMALL = ["dataset=pedestrians", "model.losses.mlm=1", "dataset.identities=[12,12,12]", "loader.batch_size=16"]
SMALL += ["model.layers=1", "model.width=16", "model.image_width=16", "model.vocabulary_size=256"]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [[1], [2], [1, 2, 3]], ids=str)
def test_chaos(devices, tmp_path, quick_clock):
    torment([*SMALL, "trainer.max_epochs=5"], devices, faults=51, folder=tmp_path)
