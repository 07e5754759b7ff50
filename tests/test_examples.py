"""The recipes in examples/. Each is stopped and moved, and must end as its uninterrupted run does."""

import importlib
import tarfile

import numpy as np
import pytest
import torch
from harness import ROOT, Python, assert_identical, export, predict
from PIL import Image

import samestep
from samestep.errors import UserError

EXAMPLES = f"hydra.searchpath=[{ROOT}/examples/conf]"


@pytest.fixture(autouse=True)
def _in_examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples"), prepend=":")


@pytest.fixture
def images(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(120):
        pixels = rng.integers(120, size=(40, 40, 3), dtype=np.uint8)
        pixels[..., index % 3] += 120
        (folder := tmp_path / f"images/{index % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.jpg")
    return tmp_path / "images"


@pytest.fixture
def texts(tmp_path):
    """The settings for a tiny BERT, and for texts whose first word is their label."""
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", ","]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(
        tmp_path / "bert"
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(
        tmp_path / "bert"
    )
    lines = [f'"{label},{" film" * (n % 4)}",{label}\r\n' for n in range(50) for label in ("good", "bad")]
    (tmp_path / "texts.csv").write_text("\ufefftext,label\r\n" + "".join(lines))
    return (
        EXAMPLES,
        "dataset=hf_classifier",
        f"dataset.path={tmp_path}/texts.csv",
        f"model.name={tmp_path}/bert",
    )


def moved(train, folder, *settings, devices=2):
    train(*settings, f"trainer.devices={devices}", dir=folder / "moved", stop_at="train after 3")
    assert_identical(run := train(*settings, dir=folder / "moved"), train(*settings))
    return run


@pytest.mark.slow
def test_the_hugging_face_classifier(texts, train, tmp_path, capsys):
    from transformers import pipeline

    run = moved(train, tmp_path, *texts, "optimizer.lr=1e-2", "loader.batch_size=8")
    folder = export(EXAMPLES, f"checkpoint={run.dir}")
    classify = pipeline("text-classification", str(folder / "huggingface"))
    assert classify.tokenizer.model_max_length == 128
    assert len({path.stat().st_mode for path in folder.rglob("*.*")}) == 1
    capsys.readouterr()
    predict(EXAMPLES, f"checkpoint={run.dir}", "query=bad film")
    assert capsys.readouterr().out == "bad\n"
    (tmp_path / "bert").rename(tmp_path / "gone")
    model = samestep.load(folder, name=str(folder / "huggingface"))
    assert model(["good, film", "bad, film"]) == ["good", "bad"]
    assert [each["label"] for each in classify(["good, film", "bad, film"])] == ["good", "bad"]
    with pytest.raises(UserError, match=r"dataset\.label=stars"):
        train(*texts, "dataset.label=stars")


@pytest.fixture
def read_csv(texts, tmp_path):
    def read(content, separator=","):
        (path := tmp_path / "mine.csv").write_text(content)
        reader = importlib.import_module("hf_classifier").read
        data = reader(str(path), separator, "text", "label", str(tmp_path / "bert"), 8, 0, 2)
        return sorted(split[index] for split in (data.train, data.val) for index in range(len(split)))

    return read


@pytest.mark.parametrize("separator", ";\t")
def test_the_classifier_reads_a_spreadsheets_csv(separator, read_csv):
    content = "\ufeffid; Text ;LABEL\r\n1;a, b;yes\r\n;;\r\n2;NA; no\r\n3;c;yes\r\n4;d;no\r\n"
    assert read_csv(content.replace(";", separator)) == [("NA", 0), ("a, b", 1), ("c", 1), ("d", 0)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"Great, they said', "awful", 'it is 27"', "ok"], None),
        (['"Fine" is all', '"b"', "c", "d"], None),
        (['"say ""a"""', "b", "c", "d"], ['say "a"', "b", "c", "d"]),
        (['"two\nlines"', '"a\tb"', "c", "d"], ["two\nlines", "a\tb", "c", "d"]),
    ],
)
def test_the_classifier_reads_tabs_with_and_without_quoting(cells, expected, read_csv):
    content = "text\tlabel\n" + "".join(f"{cell}\t{number % 2}\n" for number, cell in enumerate(cells))
    assert read_csv(content) == sorted(zip(expected or cells, [0, 1, 0, 1], strict=True))


def test_the_classifier_points_at_a_rare_class(read_csv, caplog):
    read_csv("text,label\na,yes\nb,yes\nc,yse\n")
    assert "{'yse': 1}" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\ngood, film,yes\n", "quotes around a text"),
        ('text,label\na,yes\n"b,no\nthe 27" screen,no\n', "line 3"),
        ("text|label\na|yes\n", "or the separator"),
        ("text,label\na,yes\nb\n", "Record 2 .* has no label"),
        ("text,label\na,yes\nb,Yes\n", r"in two ways: \['Yes', 'yes'\]"),
    ],
)
def test_the_classifier_does_not_guess(content, message, read_csv):
    with pytest.raises(UserError, match=message):
        read_csv(content)


@pytest.mark.slow
def test_the_timm_classifier(images, train, tmp_path):
    pytest.importorskip("timm")
    settings = (EXAMPLES, "dataset=timm_classifier", f"dataset.root={images}", "dataset.size=32")
    run = moved(
        train, tmp_path, *settings, "model.pretrained=false", "loader.batch_size=32", "trainer.max_epochs=2"
    )
    assert "averaging_state" in run.checkpoint("best")


@pytest.mark.slow
def test_the_gan(train, tmp_path):
    run = moved(train, tmp_path, EXAMPLES, "dataset=gan", "run.report=true", devices=1)
    assert (
        run.result["metrics"]["test/off_the_ring"] < 0.15
        and "Drawn points" in (run.dir / "report.html").read_text()
    )


@pytest.mark.slow
def test_the_tar_shards(images, train, tmp_path):
    files = sorted(images.glob("*/*.jpg"), key=lambda path: int(path.stem))
    for shard in range(4):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for file in files[shard::4]:
                file.with_suffix(".cls").write_text(file.parent.name)
                for each in (file, file.with_suffix(".cls")):
                    archive.add(each, each.name)
    settings = (EXAMPLES, "dataset=tar_shards", f"dataset.path={tmp_path}/*.tar", "dataset.size=32")
    brief = (
        "loader.batch_size=16",
        "trainer.max_steps=9",
        "trainer.val_check_interval=4",
        "scheduler.warmup=1",
    )
    assert moved(train, tmp_path, *settings, *brief).result["epoch"] == 1


@pytest.mark.slow
def test_the_lightning_script(tmp_path, monkeypatch):
    def start(name, devices):
        script, options = ROOT / "examples/lightning_script.py", (f"--folder={name}", f"--devices={devices}")
        return Python(script, *options, env={"CUDA_VISIBLE_DEVICES": ""})

    monkeypatch.chdir(tmp_path)
    stopped = start("moved", devices=2).until((tmp_path / "moved/previous.ckpt").exists, pause=0.01)
    stopped.process.terminate()
    assert stopped.wait(linger=10) == 143, stopped.output
    assert [start("moved", devices=1).wait(), start("whole", devices=1).wait()] == [0, 0]
    ours, theirs = (torch.load(tmp_path / name / "last.ckpt")["state_dict"] for name in ("moved", "whole"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
