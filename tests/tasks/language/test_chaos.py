import pytest
from chaos import torment

pytest.importorskip("samestep.tasks.language")

SMALL = "dataset=python_docs dataset.context=16 model.layers=1 model.width=16 model.dropout=0.1 loader.batch_size=8"
STEPS = "trainer.max_steps=300 trainer.val_check_interval=60 trainer.limit_val_batches=3"


@pytest.mark.slow
def test_chaos(tmp_path, quick_clock):
    torment(f"{SMALL} {STEPS}".split(), [1, 2, 3, 4], faults=25, folder=tmp_path)
