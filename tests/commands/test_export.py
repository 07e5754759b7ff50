"""export.py, `samestep.load` and `load_from_checkpoint`."""

import shutil

import pytest
import torch
import toy
import yaml
from harness import TOY_CONF, export
from safetensors.torch import load_file
from toy import large, tunable

import samestep
from samestep.errors import UserError


def assert_same(weights, expected):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("precision", [32, 64])
def test_every_form_gives_the_model_that_was_tested(precision, train):
    run = train("dataset=toy", f"trainer.precision={precision}")
    folder, expected = export(f"checkpoint={run.dir}"), run.checkpoint("best")["state_dict"]
    assert_same(load_file(folder / "model.safetensors"), expected)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    assert (config["model"], config["facts"]) == ({"_target_": "toy.Net", "width": 8}, {"num_classes": 5})
    models = [
        samestep.load(path) for path in (folder, folder / "model.safetensors", run.dir, str(run.path()))
    ]
    batch = torch.utils.data.default_collate(list(toy.read().test))
    for model in (*models, toy.Net.load_from_checkpoint(run.path(), map_location="cpu")):
        assert_same(model.state_dict(), expected)
        losses = model.evaluate(batch | {"image": batch["image"].to(model.head.bias.dtype)})["loss"]
        assert losses.mean().item() == pytest.approx(run.result["metrics"]["test/loss"], rel=1e-6)


@pytest.mark.parametrize(
    "trainer", ["trainer.devices=1", pytest.param("trainer=fsdp trainer.devices=2", marks=pytest.mark.slow)]
)
def test_an_export_starts_a_run_as_its_checkpoint_does(trainer, train, tmp_path):
    settings = (*large.TASK, "virtual_devices=2", "optimizer.fused=false")
    path = train(*settings).path()
    weights = export(f"checkpoint={path}", "+model._target_=toy.large.Deep") / "model.safetensors"
    started = train(*settings, *trainer.split(), f"init_from={weights}")
    assert started.result["weights_sha256"] == train(*settings, f"init_from={path}").result["weights_sha256"]
    (cut := tmp_path / "cut.safetensors").write_bytes(weights.read_bytes()[:-5])
    with pytest.raises(UserError, match="is truncated"):
        train(*settings, f"init_from={cut}")


def test_loading_leaves_the_callers_random_numbers_alone(train):
    run = train("dataset=toy")
    before = torch.get_rng_state()
    samestep.load(run.dir)
    assert torch.equal(torch.get_rng_state(), before)


def test_on_load_checkpoint_is_called_as_by_lightning(train):
    own = "model._target_=toy.tunable.WithAThreshold"
    run = train("dataset=tunable", own)
    assert tunable.WithAThreshold.load_from_checkpoint(run.path()).threshold == 0.125
    assert samestep.load(export(f"checkpoint={run.dir}", own)).threshold == 0.125


@pytest.mark.slow
def test_an_average_that_has_not_begun_is_not_exported(train):
    run = train("dataset=toy", "callbacks=ema", "+callbacks.ema.update_starting_at_step=99")
    weights = samestep.load(export(f"checkpoint={run.path('last')}")).state_dict()
    assert_same(weights, train("dataset=toy").weights)


@pytest.mark.slow
def test_the_moving_average_is_that_of_the_formula(train):
    run = train(
        "dataset=toy",
        "callbacks=ema",
        "callbacks.ema.decay=0.5",
        "best.split=null",
        "resume.keep_every_n_steps=1",
    )
    average, *later = (run.checkpoint(f"step-{step:06}")["current_model_state"] for step in range(1, 11))
    for weights in later:
        average = {name: (average[name] + weights[name]) / 2 for name in weights}
    for name in ("best", "last"):
        torch.testing.assert_close(
            samestep.load(export(f"checkpoint={run.path(name)}")).state_dict(), average
        )
        assert_same(
            samestep.load(export(f"checkpoint={run.path(name)}", "averaged=false")).state_dict(), later[-1]
        )


@pytest.mark.slow
def test_swas_average_is_found_in_the_last_checkpoint_too(train):
    run = train("dataset=toy", "callbacks=swa", "trainer.max_epochs=5")
    averaged = run.checkpoint("best")["state_dict"]
    assert not torch.equal(averaged["head.bias"], run.weights["head.bias"])
    assert_same(samestep.load(export(f"checkpoint={run.path('last')}")).state_dict(), averaged)


@pytest.mark.slow
def test_a_hugging_face_model_gets_its_folder(train):
    transformers = pytest.importorskip("transformers")
    run = train("dataset=bert")
    folder = export(f"checkpoint={run.dir}")
    (ours,) = (each for each in samestep.load(run.dir).children() if hasattr(each, "save_pretrained"))
    theirs = getattr(transformers, type(ours).__name__).from_pretrained(folder / "huggingface")
    assert_same(theirs.state_dict(), ours.state_dict())


@pytest.mark.slow
def test_a_sharded_run_in_a_bucket(train, tmp_path, monkeypatch):
    run = train("dataset=toy", "trainer.devices=2", "trainer.fsdp=true", dir=f"file://{tmp_path}/bucket/run")
    monkeypatch.setenv("SAMESTEP_LOCAL", str(tmp_path / "second disk"))
    export(f"checkpoint=file://{tmp_path}/bucket/run", f"output=file://{tmp_path}/bucket/model")
    monkeypatch.setenv("SAMESTEP_LOCAL", str(tmp_path / "third disk"))
    for name in ("model", "run"):
        assert_same(
            samestep.load(f"file://{tmp_path}/bucket/{name}").state_dict(),
            run.checkpoint("best")["state_dict"],
        )


@pytest.mark.slow
def test_it_replaces_only_an_earlier_export(train, tmp_path):
    run = train("dataset=toy")
    for name in ("best", "previous"):
        folder = export(f"checkpoint={run.path(name)}", f"output={tmp_path}/model")
        assert_same(samestep.load(folder).state_dict(), run.checkpoint(name)["state_dict"])
    with pytest.raises(UserError, match=r"config\.yaml exists, and is not an unchanged output"):
        export(f"checkpoint={run.dir}", f"output={run.dir}")


def test_a_damaged_or_forged_export_is_refused(train, tmp_path):
    good = export(f"checkpoint={train('dataset=toy').dir}")
    config, weights = (
        yaml.safe_load((good / "config.yaml").read_text()),
        (good / "model.safetensors").read_bytes(),
    )
    call = {"_target_": "os.mkdir", "_args_": [str(tmp_path / "ran")]}
    for number, (name, data, message) in enumerate(
        [
            ("model.safetensors", weights[:-1] + bytes([weights[-1] ^ 1]), "is damaged"),
            ("model.safetensors", weights[:100], "is damaged"),
            ("config.yaml", b"[", "missing, damaged"),
            ("config.yaml", yaml.safe_dump(config | {"model": call}).encode(), "asks to run 'os.mkdir'"),
            (
                "config.yaml",
                yaml.safe_dump(config | {"model": config["model"] | {"width": call}}).encode(),
                "asks to run",
            ),
        ]
    ):
        (shutil.copytree(good, tmp_path / str(number)) / name).write_bytes(data)
        with pytest.raises(UserError, match=message):
            samestep.load(tmp_path / str(number), config_dir=TOY_CONF)
    assert not (tmp_path / "ran").exists()
