"""Using a checkpoint, which may be a stranger's."""

import os
import shutil

import pytest
import torch
import toy
from harness import Command, evaluate, predict

from samestep import Data, UserError


@pytest.fixture
def run(train):
    return train("dataset=toy", "trainer.precision=64", "model.width=3", "dataset.test=11")


def scores(result, split="test"):
    return {name: value for name, value in result["metrics"].items() if name.startswith(split)}


@pytest.mark.slow
def test_a_checkpoint_needs_nothing_else(run, tmp_path):
    expected, path = run.result, shutil.copy(run.path("best"), tmp_path)
    shutil.rmtree(run.dir)
    assert evaluate(f"checkpoint={path}")["metrics"] == scores(expected)
    assert evaluate(f"checkpoint={path}", "split=val")["metrics"] == scores(expected, "val")
    command = Command(
        f"checkpoint={path}", "trainer.devices=3", "loader.batch_size=2", "run.report=true", script="eval"
    )
    assert command.wait() == 0 and f"{expected['metrics']['test/loss']:.4f}" in command.output


@pytest.mark.slow
def test_on_other_data(run):
    changed = evaluate(f"checkpoint={run.path()}", "dataset.seed=1", "dataset.test=7")["metrics"]
    assert changed != scores(run.result)
    assert (
        evaluate(f"checkpoint={run.path()}", "dataset=toys")["metrics"]["test/a/loss"] == changed["test/loss"]
    )


@pytest.mark.slow
def test_a_stored_key_reaches_the_sources_that_followed_it(train):
    run = train("dataset=toys", "+dataset.test=7", "+dataset.sources.a.test=${dataset.test}")
    changed = evaluate(f"checkpoint={run.path()}", "dataset.test=3")["metrics"]
    assert changed["test/a/loss"] != run.result["metrics"]["test/a/loss"]
    assert changed["test/b.0/loss"] == run.result["metrics"]["test/b.0/loss"]


@pytest.mark.slow
def test_foreign_weights_need_a_model_and_list_what_has_no_place(run, tmp_path, caplog):
    weights = {f"module.{name}": value for name, value in run.checkpoint("best")["state_dict"].items()}
    torch.save({"model": weights | {"spare": torch.zeros(1)}, "epoch": 3}, tmp_path / "best.pth")
    with pytest.raises(UserError, match="Add dataset= and model="):
        evaluate(f"checkpoint={tmp_path}/best.pth")
    settings = (
        "dataset=toy",
        "trainer.precision=64",
        "model.width=3",
        "dataset.test=11",
        "loader.batch_size=5",
    )
    assert evaluate(f"checkpoint={tmp_path}/best.pth", *settings)["metrics"] == scores(run.result)
    assert "spare: the model has no such tensor" in caplog.text


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_cannot_run_code(train, tmp_path):
    torch.save({"state_dict": Payload(tmp_path / "ran")}, tmp_path / "bad.ckpt")
    for use in (
        lambda: evaluate(f"checkpoint={tmp_path}/bad.ckpt"),
        lambda: train("dataset=toy", f"init_from={tmp_path}/bad.ckpt"),
        lambda: train("dataset=toy", f"resume.path={tmp_path}/bad.ckpt"),
    ):
        with pytest.raises(UserError, match="could run code"):
            use()
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["model", "dataset", "argument", "list", "tuple", "join"])
def test_nor_can_a_stored_target(place, run, tmp_path):
    checkpoint = run.checkpoint("best")
    cfg, payload = (
        checkpoint["samestep"]["run"]["config"],
        {"_target_": "os.mkdir", "_args_": [str(tmp_path / "ran")]},
    )
    if place in cfg:
        cfg[place] = payload
    elif place == "join":
        cfg["dataset"] = {"sources": {"a": cfg["dataset"]}, "join": payload}
    else:
        cfg["model"]["width"] = {"argument": payload, "list": [[payload]], "tuple": (payload,)}[place]
    torch.save(checkpoint, tmp_path / "bad.ckpt")
    for use in (evaluate, predict):
        with pytest.raises(UserError, match=r"asks to run 'os\.mkdir'"):
            use(f"checkpoint={tmp_path}/bad.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_query_stays_text_and_a_number_a_number(run, monkeypatch):
    asked = []

    def answer(self, query: str | None = None, top=3):
        asked.append((query, top))

    monkeypatch.setattr(toy.Net, "answer", answer)
    texts = [
        'red, or "blue" (maybe)',
        "it's ${oc.env:HOME} = 5",
        "42",
        "007",
        "1,2",
        "1e3",
        "true",
        "[red]",
        "a\\${b} \\",
    ]
    for text in texts:
        predict(f"checkpoint={run.path()}", f"query={text}", "top=5")
    assert asked == [(text, 5) for text in texts]


class WithOptions(toy.Net):
    seen = None

    def __init__(self, num_classes, width, opts):
        super().__init__(num_classes, width)
        WithOptions.seen = opts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "change"),
    [
        ("model.opts.a=5", {"a": 5}),
        ("model.opts.deep.x=5", {"deep": {"x": 5, "y": 2}}),
        ("model.opts.sizes.1=5", {"sizes": [1, 5]}),
        ("model.opts.sizes=[5]", {"sizes": [5]}),
        ("model.opts={a:5}", {"a": 5}),
    ],
)
def test_a_changed_model_key_keeps_those_beside_it(override, change, train, monkeypatch):
    monkeypatch.setattr(toy, "Net", WithOptions)
    run = train("dataset=toy", "+model.opts={a:1,b:2,deep:{x:1,y:2},sizes:[1,2]}", "trainer.max_steps=1")
    evaluate(f"checkpoint={run.path()}", override)
    assert WithOptions.seen == {"a": 1, "b": 2, "deep": {"x": 1, "y": 2}, "sizes": [1, 2]} | change


@pytest.mark.slow
def test_so_does_a_changed_source_in_a_list(train):
    run = train("dataset=toys")
    changed = evaluate(f"checkpoint={run.path()}", "dataset.sources.b.1.test=3")["metrics"]
    assert [changed[key] == run.result["metrics"][key] for key in ("test/b.0/loss", "test/b.1/loss")] == [
        True,
        False,
    ]


@pytest.mark.slow
def test_predict_passes_its_keys_by_name(run, monkeypatch):
    with pytest.raises(UserError, match="no answer"):
        predict(f"checkpoint={run.path()}")
    asked = []
    monkeypatch.setattr(
        toy.Net,
        "answer",
        lambda self, query, data, top=3: asked.append((query, len(data().test), top)),
        False,
    )
    predict(f"checkpoint={run.path()}", "query=a coat")
    assert asked == [("a coat", 11, 3)]
    with pytest.raises(UserError, match="needs query="):
        predict(f"checkpoint={run.path()}")
    with pytest.raises(UserError, match="input= means nothing"):
        predict(f"checkpoint={run.path()}", "query=a", "input=b")


@pytest.mark.slow
def test_a_reader_that_splits_at_random_gives_the_same_test_set(train, monkeypatch):
    def read(**_):
        return Data(
            *torch.utils.data.random_split(toy.Points("all", 30, 5, 0), [20, 5, 5]), {"num_classes": 5}
        )

    monkeypatch.setattr(toy, "read", read)
    run = train("dataset=toy", "seed=3")
    assert evaluate(f"checkpoint={run.path()}")["metrics"] == scores(run.result)


@pytest.mark.slow
def test_evaluations_that_differ_are_kept_apart(run):
    changes = ["split=test", "trainer.precision=32", "seed=1", "dataset.test=4"]
    assert len({evaluate(f"checkpoint={run.path()}", change)["folder"] for change in changes}) == len(changes)


@pytest.mark.slow
def test_changed_data_is_scored_only_when_asked_for(run, monkeypatch):
    assert not evaluate(f"checkpoint={run.path()}")["notes"]
    read = toy.read
    monkeypatch.setattr(toy, "read", lambda **settings: read(**settings | {"seed": 9}))
    with pytest.raises(UserError, match="has changed since training"):
        evaluate(f"checkpoint={run.path()}")
    allowed = evaluate(f"checkpoint={run.path()}", "allow_overlap=true")
    assert "has changed since training" in allowed["notes"]["warning"]


def test_foreign_weights_must_fill_what_is_scored(run, tmp_path):
    torch.save({"head.bias": run.weights["head.bias"]}, tmp_path / "part.pth")
    with pytest.raises(UserError, match="leaves 3 tensors of model=toy at random"):
        evaluate(f"checkpoint={tmp_path}/part.pth", "dataset=toy")
