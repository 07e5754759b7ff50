from chaos import torment


def test_a_short_chaos(tmp_path, quick_clock):
    """Each task's tests have the long form, which `make chaos` runs."""
    torment(["dataset=toy", "trainer.max_epochs=6", "dataset.test=400"], [2], faults=2, folder=tmp_path)
