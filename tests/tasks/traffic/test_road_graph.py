"""Graph WaveNet's `model.graph`, through the commands."""

import numpy as np
import pandas as pd
import pytest
import torch
from harness import evaluate

from samestep.errors import UserError

TIMES = pd.date_range("2024-12-23", periods=60, freq="h", name="time")
READINGS = pd.DataFrame(np.random.default_rng(0).integers(1, 99, (len(TIMES), 3)), TIMES, list("abc"))
RING = np.roll(np.eye(3), 1, axis=1)
SMALL = ("model=gwnet", "model.width=2", "model.layers=2", "dataset.input_steps=2", "dataset.output_steps=2")


@pytest.fixture
def on(tmp_path):
    """The command for these links."""
    READINGS.to_csv(tmp_path / "flow.csv")

    def command(links, name="graph.csv"):
        np.savetxt(tmp_path / name, links)
        data = ("dataset=traffic_file", f"dataset.path={tmp_path}/flow.csv")
        return *data, *SMALL, "trainer.max_epochs=1", f"model.graph={tmp_path / name}"

    return command


def roads(checkpoint):
    return torch.load(checkpoint)["state_dict"]["roads"][0].numpy()


@pytest.mark.slow
def test_init_from_takes_the_new_graph(on, train):
    source = f"init_from={train(*on(RING)).path()}"
    np.testing.assert_array_equal(roads(train(*on(RING.T, "new.csv"), source).path()), RING.T)
    study = ("federation=fedavg", "federation.clients=1", "federation.rounds=1")
    run = train(*on(RING.T, "new.csv"), source, *study)
    np.testing.assert_array_equal(roads(run.dir / "clients/0/best.ckpt"), RING.T)


@pytest.mark.slow
def test_a_checkpoint_keeps_its_graph_on_a_file_in_another_order(on, train, tmp_path):
    run = train(*on(RING))
    READINGS.assign(d=1)[list("dcba")].to_csv(other := tmp_path / "other.csv")
    asked = (f"checkpoint={run.path()}", f"dataset.path={other}", "dataset.only=[a,b,c]")
    assert evaluate(*asked)["metrics"]["test/mae"] == run.result["metrics"]["test/mae"]
    with pytest.raises(UserError, match="holds another graph"):
        evaluate(*asked, on(RING.T, "new.csv")[-1])


def test_columns_in_another_order_leave_the_graphs_open(on, train):
    with pytest.raises(UserError, match="may follow either"):
        train(*on(RING), "dataset.columns=[c,a,b]")
