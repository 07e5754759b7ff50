"""Whole runs: training, stopping, evaluating and searching as a user would."""

import dataclasses
import json
import os
import signal

import harness
import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
from harness import assert_equivalent, assert_identical
from PIL import Image

from samestep.config.build import saved
from samestep.config.build.data import read_data
from samestep.errors import UserError
from samestep.tasks.retrieval.annotations import LAYOUTS
from samestep.tasks.retrieval.model import LOSSES
from samestep.tasks.retrieval.pedestrians import COLOURS, draw_set
from samestep.tasks.retrieval.text import CONTEXT_LENGTH, MASK, tokenizer

SHORT = ("model=tiny", "model.layers=1", "model.vocabulary_size=512", "trainer.max_epochs=2")
EVERY_LOSS = tuple(f"model.losses.{name}=1" for name in LOSSES)


@pytest.fixture
def cuhk(drawn_folder):
    return ("dataset=cuhkpedes", f"dataset.root={drawn_folder}", *SHORT)


@pytest.fixture(scope="module")
def three_sets(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    for seed, (name, layout) in enumerate(LAYOUTS.items()):
        draw_set(root / layout.folder, [4 + 2 * seed, 2, 3], name, seed)
    return root


@pytest.mark.slow
def test_a_set_of_the_same_people_is_scored_only_when_asked_for(three_sets, train, monkeypatch):
    for name, layout in LAYOUTS.items():
        monkeypatch.setitem(LAYOUTS, name, dataclasses.replace(layout, counts={"train": (9, 0, 0)}))
    root = f"dataset.root={three_sets}"
    asked = (
        f"checkpoint={train('dataset=icfgpedes', root, *SHORT, 'trainer.max_steps=1').path('last')}",
        root,
    )
    with pytest.raises(UserError, match="drawn from MSMT17"):
        harness.evaluate(*asked, "dataset=rstpreid")
    assert "MSMT17" in harness.evaluate(*asked, "dataset=rstpreid", "allow_overlap=true")["notes"]["warning"]
    assert "warning" not in harness.evaluate(*asked, "dataset=icfgpedes")["notes"]


@pytest.mark.parametrize(
    ("sampler", "devices"),
    [
        ("random", 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("random", 3), ("random", 4)]),
        *(pytest.param("identity", devices, marks=pytest.mark.slow) for devices in (2, 3, 4)),
    ],
)
def test_the_device_count_changes_nothing(sampler, devices, cuhk, records, train, tmp_path):
    pairs = sum(len(record["captions"]) for record in records if record["split"] == "train")
    # An odd batch that leaves a last batch of one row, or five people with two rows each.
    size = next(n for n in range(11, pairs) if pairs % n == 1 and n % 3) if sampler == "random" else 10
    options = (*cuhk, *EVERY_LOSS, "trainer.precision=64", "model.dropout=0", f"loader.batch_size={size}")
    options += (f"sampler={sampler}", *["sampler.num_instances=2"] * (sampler == "identity"))
    several = train(*options, f"trainer.devices={devices}", "loader.num_workers=1", dir=tmp_path / "several")
    assert several.result["world_size"] == devices
    assert_equivalent(several, train(*options, dir=tmp_path / "one"))


@pytest.mark.slow
@pytest.mark.parametrize("align_masked_text", ["true", "false"])
def test_resuming_with_mlm_changes_nothing_and_neither_does_the_cache(
    align_masked_text, cuhk, train, tmp_path
):
    options = (*cuhk, *EVERY_LOSS, f"model.align_masked_text={align_masked_text}", "loader.batch_size=24")
    for step in (1, 3, 4):
        train(*options, dir=tmp_path / "cut", stop_at=f"train after {step}")
    resumed = train(*options, "dataset.cache=null", dir=tmp_path / "cut")
    assert_identical(resumed, train(*options, dir=tmp_path / "whole"))


@pytest.mark.slow
@pytest.mark.parametrize("combine", ["concat", "min_size", "max_size", "max_size_cycle", "mix"])
def test_the_three_sets_train_together(combine, three_sets, train):
    options = (
        "dataset=pedes_all",
        f"dataset.root={three_sets}",
        f"combine={combine}",
        "loader.batch_size=16",
    )
    run = train(*options, *SHORT, "model.losses.id=1")
    assert len(run.weights["classifier.bias"]) == 4 + 6 + 8
    assert {name for line in run.trace for name in line["samples"]} == set(LAYOUTS)
    assert {f"test/{name}/r1" for name in LAYOUTS} <= run.result["metrics"].keys()


@pytest.mark.slow
def test_icfg_reports_its_last_epoch_and_has_no_val_split(three_sets, train):
    options = ("dataset=icfgpedes", f"dataset.root={three_sets}", *SHORT)
    assert not any(key.startswith("val/") for key in train(*options).result["metrics"])
    with pytest.raises(UserError, match=r"best\.split"):
        train(*options, "best.split=val")


@pytest.mark.slow
def test_a_checkpoint_is_scored_and_searched_on_its_own_set_or_another(
    cuhk, three_sets, train, tmp_path, capsys
):
    run = train(*cuhk, "run.report=true")
    assert "Worst queries" in (run.dir / "report.html").read_text()
    checkpoint = f"checkpoint={run.path()}"
    test = {key: value for key, value in run.result["metrics"].items() if key.startswith("test/")}
    assert harness.evaluate(checkpoint)["metrics"] == test
    other = (checkpoint, "dataset=rstpreid", f"dataset.root={three_sets}")
    assert harness.evaluate(*other)["metrics"].keys() == test.keys()
    capsys.readouterr()
    harness.predict(*other, "query=a red coat", "top=2", f"output={tmp_path / 'found.png'}")
    assert capsys.readouterr().out.count("RSTPReid/imgs/") == 2
    assert (tmp_path / "found.png").exists()


@pytest.mark.slow
def test_an_own_set_of_test_records_alone_can_be_scored(cuhk, folder, records, train):
    run = train(*cuhk)
    (folder / "reid_raw.json").write_text(json.dumps([r for r in records if r["split"] == "test"]))
    scored = harness.evaluate(
        f"checkpoint={run.path()}", "dataset=retrieval_folder", f"dataset.root={folder}"
    )
    assert scored["metrics"]["test/map"] == run.result["metrics"]["test/map"]


@pytest.mark.slow
def test_a_checkpoint_in_irras_layout(cuhk, train, tmp_path, capsys):
    options = (*cuhk, "model.losses.id=1", "model.losses.mlm=1")
    weights = {name: value.half().float() for name, value in train(*options).weights.items()}
    torch.save(weights, tmp_path / "plain.pth")
    weights["classifier.weight"], weights["classifier.bias"] = torch.zeros(99, 64), torch.zeros(99)
    mixed = {f"module.{name}": value if "ln" in name else value.half() for name, value in weights.items()}
    torch.save({"model": mixed, "optimizer": {"state": {}}, "epoch": 3}, tmp_path / "best.pth")
    plain = harness.evaluate(f"checkpoint={tmp_path / 'plain.pth'}", *options)
    capsys.readouterr()
    assert harness.evaluate(f"checkpoint={tmp_path / 'best.pth'}", *options)["metrics"] == plain["metrics"]
    assert "classifier.weight: [99, 64] in the file, [12, 64] here" in "".join(capsys.readouterr())
    started = train(*options, f"init_from={tmp_path / 'best.pth'}", "optimizer.lr=0").weights
    assert all(torch.equal(started[name], weights[name]) for name in weights if "classifier" not in name)


@pytest.mark.slow
def test_the_script_draws_a_set_and_overwrites_none(tmp_path, train):
    script = [harness.ROOT / "scripts/draw_pedestrians.py", tmp_path, "--layout=rstpreid"]
    assert harness.Python(*script, "--identities", "5", "2", "2").wait() == 0
    assert harness.Python(*script).wait() == 2
    assert train("dataset=rstpreid", f"dataset.root={tmp_path}", *SHORT).result["status"] == "finished"


@pytest.mark.slow
def test_the_quick_start_learns(train):
    assert train().result["metrics"]["test/r1"] >= 40


@pytest.mark.slow
def test_masked_colours_are_read_from_the_image(train):
    run = train("model.losses.mlm=1", "model.vocabulary_size=2048", "trainer.max_epochs=5")
    job, model, *_ = saved.restore(harness.job(f"checkpoint={run.path('last')}", script="eval"))
    model, test = model.eval(), read_data(job).test
    tokens = torch.from_numpy(
        np.pad(test.tokens, [(0, 0), (0, CONTEXT_LENGTH - test.tokens.shape[1])])
    ).long()
    colours = torch.isin(tokens, torch.tensor([tokenizer().encode(name)[0] for name in COLOURS]))
    first = (torch.arange(len(tokens)), colours.int().argmax(dim=1))  # mostly the top's colour
    images = torch.from_numpy(np.stack([test.images[index] for index in test.image_of]))

    @torch.no_grad()
    def accuracy(images):
        text = model.base_model.text_tokens(tokens.index_put(first, torch.tensor(MASK)))
        guessed = model.guess_words(model.image_tokens(images), text, first).argmax(dim=1)
        return (guessed == tokens[first] % 2048).float().mean().item()

    own, shuffled = accuracy(images), accuracy(images[np.random.default_rng(0).permutation(len(images))])
    print(f"colour words: {own:.1%} with their own images, {shuffled:.1%} with shuffled ones")
    assert own > shuffled + 0.2  # guessing among the colours gives 0.09


@pytest.mark.slow
def test_the_full_size_model_is_killed_on_two_ranks_and_resumes_exactly(drawn_folder, tmp_path):
    weights = tmp_path / "clip.safetensors"
    safetensors.torch.save_file(open_clip.create_model("ViT-B-16-quickgelu").state_dict(), weights)
    options = (
        "dataset=cuhkpedes",
        f"dataset.root={drawn_folder}",
        f"model.pretrained={weights}",
        "best.split=null",
    )
    options += (
        "trainer.devices=2",
        "loader.batch_size=2",
        "trainer.max_steps=4",
        "trainer.limit_test_batches=1",
    )
    whole, cut = harness.Run(tmp_path / "whole"), harness.Run(tmp_path / "cut")
    try:
        assert harness.Command(*options, f"run.dir={whole.dir}").wait() == 0
        killed = harness.Command(*options, f"run.dir={cut.dir}", "resume.every_n_steps=2")
        killed.until(lambda: harness.lines_in(cut.dir / "trace.jsonl") >= 3)
        os.killpg(killed.process.pid, signal.SIGKILL)
        assert killed.wait(linger=30) == -signal.SIGKILL
        weights.unlink()  # resuming needs no pretrained file, and starting again would
        assert harness.Command(*options, f"run.dir={cut.dir}").wait() == 0
        assert cut.trace == whole.trace
        assert cut.result["weights_sha256"] == whole.result["weights_sha256"]
    finally:
        for file in tmp_path.rglob("*.ckpt*"):  # 2 GB each
            file.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_every_loss_is_finite_in_16_bits(precision, cuhk, train):
    run = train(*cuhk, *EVERY_LOSS, f"trainer.precision={precision}", "trainer.max_steps=1")
    assert all(np.isfinite(float(run.rows[0][f"train/{name}"])) for name in LOSSES)


@pytest.mark.slow
def test_other_images_of_the_same_byte_size_are_noticed(folder, records, train, caplog):
    settings = ("dataset=cuhkpedes", f"dataset.root={folder}", *SHORT, "trainer.max_steps=1")
    file, runs = folder / "imgs" / records[-1]["file_path"], []
    for colour in ("red", "red", "blue"):
        Image.new("RGB", (8, 8), colour).save(file, "BMP")
        runs.append(train(*settings))
    assert runs[0] == runs[1] != runs[2] and "input files (the data's files) changed" in caplog.text
