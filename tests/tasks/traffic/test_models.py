"""Each model against its equations, written out sensor by sensor."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import job

from samestep.config.build.model import build_model
from samestep.errors import RunError, UserError
from samestep.tasks.traffic.agcrn import AGCRN
from samestep.tasks.traffic.baselines import HistoricalAverage, LastValue
from samestep.tasks.traffic.datasets import roads
from samestep.tasks.traffic.ddgcrn import DDGCRN
from samestep.tasks.traffic.forecaster import weekday_rows
from samestep.tasks.traffic.gwnet import GraphWaveNet
from samestep.tasks.traffic.metrics import error_sums, scores
from samestep.tasks.traffic.stid import STID, Dense, Dropout

DATA = roads(sensors=3, days=11)


def batch_of(*windows):
    batch = DATA.train.load_batch(np.array(windows))
    return batch | {name: batch[name].double() for name in ("inputs", "targets")}


def stid(model, values, slots, weekdays):
    outputs = []
    for sensor in range(values.shape[1]):
        inputs = model.embed(torch.cat([values[:, sensor], slots.double() / 288, weekdays.double() / 7]))
        tables = model.sensor_table[sensor], model.slot_table[slots[-1]], model.weekday_table[weekdays[-1]]
        hidden = torch.cat([inputs, *tables])
        for first, _, _, second in model.blocks:
            hidden = hidden + second(first(hidden).relu())
        outputs.append(model.head(hidden))
    return torch.stack(outputs)


def gru(cell, table, steps, graph):
    def layer(pools, features, links):
        rows = []
        for sensor, embedding in enumerate(table):
            own, others = sum(share * pool for share, pool in zip(embedding, pools.weight_pool, strict=True))
            rows.append(
                features[sensor] @ own + links[sensor] @ features @ others + embedding @ pools.bias_pool
            )
        return torch.stack(rows)

    states = [table.new_zeros(len(table), 64)]
    for step, inputs in enumerate(steps):
        joined = torch.cat([inputs, states[-1]], 1)
        gates = layer(cell.gates, joined, graph("gate", step, joined)).sigmoid()
        joined = torch.cat([inputs, gates[:, :64] * states[-1]], 1)
        candidate = layer(cell.candidate, joined, graph("candidate", step, joined)).tanh()
        states.append(gates[:, 64:] * states[-1] + (1 - gates[:, 64:]) * candidate)
    return states[1:]


def agcrn(model, values, slots, weekdays):
    table, steps = model.sensor_table, values[..., None]
    for cell in model.layers:
        steps = gru(cell, table, steps, lambda *_: (table @ table.T).relu().softmax(1))
    return model.head(steps[-1])


def ddgcrn(model, values, slots, weekdays):
    def encode(encoder, inputs):
        def graph(kind, step, features):
            identities = (
                model.sensor_table * model.slot_table[slots[step]] * model.weekday_table[weekdays[step]]
            )
            nodes = (identities * getattr(encoder, f"{kind}_graph").filter(features)).tanh()
            links = (nodes @ nodes.T).relu()
            return links / torch.outer(links.sum(1), links.sum(1)).sqrt()

        return gru(encoder.cell, model.sensor_table, inputs[..., None], graph)[-1]

    signal = encode(model.signal, values)
    return model.signal_head(signal) + model.residual_head(
        encode(model.residual, values - model.reconstruct(signal).T)
    )


@pytest.mark.parametrize(("kind", "equations"), [(STID, stid), (AGCRN, agcrn), (DDGCRN, ddgcrn)])
def test_forecasts_and_gradients_follow_the_equations(kind, equations):
    torch.manual_seed(0)
    model, batch = kind(**DATA.facts).double().eval(), batch_of(280, 1500)
    mean, std = DATA.notes["scaler"].values()
    expected = torch.stack(
        [
            equations(model, (inputs - mean) / std, slots[:12], weekdays[:12]).T * std + mean
            for inputs, slots, weekdays in zip(
                batch["inputs"], batch["slots"], batch["weekdays"], strict=True
            )
        ]
    )
    torch.testing.assert_close(model(batch), expected, rtol=0, atol=1e-11)
    batch["targets"][0, 3, 1], batch["valid"][0, 3, 1] = torch.nan, False
    losses = model.loss(batch), (expected - batch["targets"])[batch["valid"]].abs().mean()
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in losses)
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("preset", "count"),
    [
        ("stid_pems04", 121_068),
        ("stid_pems08", 116_684),
        ("agcrn_pems04", 748_810),
        ("agcrn_pems08", 150_112),
        ("ddgcrn_pems04", 515_880),
        ("ddgcrn_pems08", 260_605),
    ],
)
def test_the_presets_have_the_published_parameter_counts(preset, count):
    composed = job(f"experiment={preset}")
    sensors = list(map(str, range(composed.cfg["dataset"]["shape"][1])))
    model, _ = build_model(composed, {"network": DATA.facts["network"] | {"sensors": sensors}})
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert [name for name, value in model.state_dict().items() if len(value) == len(sensors)] == [
        *model.private
    ]


def test_a_road_graph_follows_the_chosen_sensors_and_stays_the_checkpoints(tmp_path):
    np.savetxt(file := tmp_path / "graph.csv", links := np.arange(9.0).reshape(3, 3), delimiter=",")
    data = DATA.train.subset([2, 1, 0]).train.subset([0, 2])
    (model := GraphWaveNet(**data.facts, graph=file)).initialize(data)
    torch.testing.assert_close(model.roads[0], torch.tensor([[8 / 14, 6 / 14], [1, 0]]))
    np.savetxt(file, links, delimiter="\t")
    model.check(data)
    np.savetxt(file, links + 1, delimiter=";")
    with pytest.raises(UserError, match="holds another graph"):
        model.check(data)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("0 1.5  1.5 \n1 0 0\n0 0 1\n", "ascii"),
        ("0;1,5;1,5\r\n1;0;0\r\n0;0;1\r\n\r\n", "utf-8-sig"),
        ("0\t1.5\t1.5\n1\t0\t0\n0\t0\t1", "utf-16"),
    ],
)
def test_a_road_graph_as_people_save_it(text, encoding, tmp_path):
    (file := tmp_path / "graph.csv").write_bytes(text.encode(encoding))
    (model := GraphWaveNet(**DATA.facts, graph=file)).initialize(DATA)
    assert model.roads[0].tolist() == [[0, 0.5, 0.5], [1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n0,1,1\n1,0,0\n0,0,1", "Line 1: .*'a'"),
        ("0;1,000;1\n1;0;0\n0;0;1", "Line 1: .*'1,000'"),
        ("0,1,1\n1,,0\n0,0,1", "Line 2: .*''"),
        ("0,1,1\n1,0,\n0,0,1", "Line 2 has 2"),
        ("0,1,1\n1,0,0", "It has 2 lines"),
        ("0,1,1\n1,0,0\n0,0,-1", "the weight -1"),
    ],
)
def test_a_wrong_road_graph_is_refused(text, message, tmp_path):
    (file := tmp_path / "graph.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        GraphWaveNet(**DATA.facts, graph=file).initialize(DATA)


def test_graph_wavenet_is_its_convolutions(tmp_path):
    """As published: on [windows, features, sensors, steps], with a skip for every step."""
    np.savetxt(tmp_path / "graph.csv", links := np.array([[1, 2, 0], [0, 0, 0], [3, 1, 0.5]]), delimiter=",")
    model, batch = (
        GraphWaveNet(**DATA.facts, dropout=0, graph=tmp_path / "graph.csv").double(),
        batch_of(3, 900),
    )
    model.initialize(DATA)
    graphs = [torch.from_numpy(each / each.sum(1, keepdims=True).clip(1e-9)) for each in (links, links.T)]
    graphs.append((model.sources @ model.sinks).relu().softmax(1))

    def conv(layer, x):
        return F.conv2d(x, layer.weight[:, :, None, None], layer.bias)

    times = (batch["slots"][:, None, :12].double() / 288).expand(-1, 3, -1)
    x, skips = conv(model.embed, F.pad(torch.stack([model.scaled(batch["inputs"]).mT, times], 1), (1, 0))), 0
    for layer, dilation in zip(model.layers, [1, 2] * 4, strict=True):
        kernel = layer.gated.weight.view(64, 2, 32).mT[:, :, None]
        signal, gate = F.conv2d(x, kernel, layer.gated.bias, dilation=(1, dilation)).chunk(2, dim=1)
        hidden = signal.tanh() * gate.sigmoid()
        skips = conv(layer.skip, hidden) + (skips[..., -hidden.shape[3] :] if torch.is_tensor(skips) else 0)
        if hidden.shape[3] > 1:
            hops = [
                torch.einsum("bcvt,vw->bcwt", hidden, each.matrix_power(n)) for each in graphs for n in (1, 2)
            ]
            x = conv(layer.mix[0], torch.cat([hidden, *hops], 1)) + x[..., dilation:]
            x = F.batch_norm(x, None, None, layer.norm.weight, layer.norm.bias, training=True)
    expected = conv(model.head[3], conv(model.head[1], skips.relu()).relu())[..., 0]
    torch.testing.assert_close(model(batch), model.unscaled(expected), rtol=0, atol=1e-10)
    assert sum(each.numel() for each in model.parameters()) == 305_260 + 20 * 3 - 8_448 - 7_264


def test_ddgcrns_presets_follow_its_authors():
    pems03, pems07 = job("experiment=ddgcrn_pems03"), job("experiment=ddgcrn_pems07").settings
    model, _ = build_model(pems03, DATA.facts)
    assert "weekday_table" not in model.state_dict() and pems03.settings.trainer.max_epochs == 50
    assert (pems07.trainer.max_epochs, pems07.best.patience) == (200, 10)


@pytest.mark.parametrize("kind", [STID, AGCRN, DDGCRN, GraphWaveNet, LastValue])
def test_missing_inputs_no_valid_label_and_autocast(kind):
    model, batch = kind(**DATA.facts), batch_of(0, 1)
    batch["inputs"][0, :, 0], batch["valid"][:] = torch.nan, False
    with torch.autocast("cpu", torch.bfloat16):
        forecast = model(batch)
        assert forecast.isfinite().all() and forecast.element_size() >= 4 and model.loss(batch) == 0


@pytest.mark.parametrize("shape", [(1, 1, 36), (5, 1, 36), (8, 170, 36)])
def test_the_fast_dense_layer_is_a_linear_one(shape):
    layer, features = Dense(36, 12), torch.randn(shape, requires_grad=True)
    outputs = layer(features), torch.nn.Linear.forward(layer, features)
    torch.testing.assert_close(*outputs)
    wanted = [features, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(output.square().mean(), wanted) for output in outputs))


def test_the_fast_dropout_drops_its_share_and_scales_the_rest():
    torch.manual_seed(0)
    layer, ones = Dropout(0.2), torch.ones(64, 50, 32)
    dropped = layer(ones)
    assert dropped.unique().tolist() == [0, 1.25] and abs(dropped.mean() - 1) < 0.01
    assert torch.equal(layer.eval()(ones), ones)


def test_a_sensor_without_links_leaves_ddgcrn_finite():
    model = DDGCRN(**DATA.facts)
    model.sensor_table.data[1] = 0
    model.loss(batch_of(0)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_no_day_uses_a_table_row_that_training_never_reaches():
    for bits in range(1, 128):
        seen = [day for day in range(7) if bits >> day & 1]
        rows = weekday_rows(seen)
        assert set(rows) == {rows[day] for day in seen}
    assert weekday_rows([0, 3, 4, 5, 6]) == [0, 0, 0, 0, 0, 5, 5] and len(set(weekday_rows([*range(7)]))) == 7


def test_last_value_steps_back_over_missing_readings():
    batch = batch_of(0)
    batch["inputs"][0, 9:, 0], batch["inputs"][0, :, 1] = torch.nan, torch.nan
    expected = [
        batch["inputs"][0, 8, 0].item(),
        DATA.notes["scaler"]["mean"],
        batch["inputs"][0, 11, 2].item(),
    ]
    assert LastValue(**DATA.facts)(batch)[0].tolist() == [expected] * 12
    assert torch.equal(LastValue(**DATA.facts, period=12)(batch_of(5)), batch_of(5)["inputs"])


def test_the_historical_average_leaves_out_zeros_and_later_rows():
    model = HistoricalAverage(**DATA.facts).double()
    model.initialize(DATA)
    seen = np.ma.masked_equal(DATA.train.series.values[: len(DATA.train) + 23].astype(float), 0)
    assert seen.mask.any()
    expected = [seen[slot::288].mean(axis=0) for slot in range(288)]
    np.testing.assert_allclose(model.averages, expected, rtol=1e-14)
    assert torch.equal(model(batch_of(3))[0], model.averages[15:27])


def test_a_nan_forecast_is_an_error_even_under_the_mask():
    forecast, valid = torch.ones(1, 12, 2), torch.ones(1, 12, 2, dtype=torch.bool)
    forecast[0, 0, 0], valid[0, 0, 0] = torch.nan, False
    with pytest.raises(RunError, match="NaN"):
        scores(error_sums(forecast, torch.ones(1, 12, 2), valid))
