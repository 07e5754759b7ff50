"""The recipes in examples/. Each is stopped and moved, and must end as its uninterrupted run does."""

import importlib
import json
import re
import tarfile

import numpy as np
import pytest
import torch
from harness import ROOT, Python, assert_identical, export, predict
from PIL import Image
from safetensors.torch import load_file

import samestep
from samestep.errors import UserError
from samestep.resume import frozen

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


TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant{% endif %}"
)
WORDS = ["</s>", "<s>", "?", "system", "user", "assistant", "say", "yes", "no", "please"]


def chat(*texts):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return json.dumps({"messages": messages}) + "\n"


@pytest.fixture
def chats(tmp_path):
    """The settings for chats whose answer is the word that the user asks for."""
    pytest.importorskip("peft")
    lines = [chat(f"{'please ' * (n % 3)}say {word}", word) for n in range(10) for word in ("yes", "no")]
    (tmp_path / "chats.jsonl").write_text("".join(lines))
    return EXAMPLES, "dataset=lora_chat", f"dataset.path={tmp_path}/chats.jsonl"


@pytest.fixture
def llama(chats, tmp_path):
    """The folder of a tiny random model."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder := tmp_path / "llama")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), eos_token_id=0, initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def exported_adapter(run, name):
    """The export's folder. samestep and peft must both load it as the model of the checkpoint."""
    import peft
    import transformers

    folder, tokens = export(EXAMPLES, f"checkpoint={run.dir}"), torch.arange(10)[None]
    assert all("lora_" in key for key in load_file(folder / "model.safetensors"))
    model = samestep.load(folder, ROOT / "examples/conf")
    torch.testing.assert_close(model.state_dict(), run.checkpoint("best")["state_dict"], rtol=0, atol=0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        ours, before = model.net(tokens).logits, base(tokens).logits
        theirs = peft.PeftModel.from_pretrained(base, folder / "huggingface")(tokens).logits
    assert torch.equal(ours, theirs) and not torch.equal(ours, before)
    return folder


@pytest.mark.slow
def test_lora_on_a_tiny_model(chats, llama, train, tmp_path, monkeypatch, capsys):
    import transformers

    settings = (*chats, f"model.name={llama}", "model.max_new_tokens=3", "optimizer.lr=0.03")
    settings += ("trainer.max_epochs=4", "loader.batch_size=3", "model.layers=[q_proj,v_proj,down_proj]")
    whole = train(*settings)
    monkeypatch.setattr(frozen, "LEAST_BYTES", 1)
    train(*settings, dir=tmp_path / "run", stop_at="train after 3")
    assert_identical(run := train(*settings, dir=tmp_path / "run"), whole)
    assert len(list(run.dir.glob("checkpoints/frozen-*"))) == 1
    assert run.result["metrics"]["val/exact_match"] == 100
    capsys.readouterr()
    predict(EXAMPLES, f"checkpoint={run.dir}", "query=please say no")
    assert capsys.readouterr().out == "no\n"

    adapter = exported_adapter(run, llama)
    with_base = export(EXAMPLES, f"checkpoint={run.dir}", "with_base=true", f"output={tmp_path}/all")
    further = (*settings, f"init_from={adapter}/model.safetensors", "trainer.max_steps=1", "optimizer.lr=0")
    torch.testing.assert_close(train(*further).weights, run.checkpoint("best")["state_dict"], rtol=0, atol=0)
    transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(llama)).save_pretrained(llama)
    with pytest.raises(UserError, match="another base model"):
        samestep.load(adapter, ROOT / "examples/conf")
    with pytest.raises(UserError, match="another base model"):
        train(*further, "resume=never")
    on_another_base = export(EXAMPLES, f"checkpoint={run.dir}", f"model.name={llama}")
    for folder in (with_base, on_another_base):
        model = samestep.load(folder, ROOT / "examples/conf")
        torch.testing.assert_close(model.state_dict(), run.checkpoint("best")["state_dict"], rtol=0, atol=0)


@pytest.mark.slow
def test_lora_on_smollm2(chats, train, tmp_path):
    from huggingface_hub import hf_hub_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:  # its kind depends on how the hub is out of reach
        pytest.skip(f"{name} cannot be downloaded: {error}")
    settings = (*chats, "model.max_new_tokens=2", "loader.batch_size=2", "trainer.max_steps=4")
    run = moved(train, tmp_path, *settings, "trainer.val_check_interval=4")
    assert len(list(run.dir.glob("checkpoints/frozen-*"))) == 1
    assert max(path.stat().st_size for path in run.dir.glob("checkpoints/*.ckpt")) < 20e6
    assert sum(path.stat().st_size for path in exported_adapter(run, name).rglob("*")) < 10e6


@pytest.fixture
def read_chats(llama, tmp_path):
    def read(content):
        (path := tmp_path / "mine.jsonl").write_text(content)
        data = importlib.import_module("lora_chat").read(str(path), llama, 20, 0, 2)
        return data.train.dataset

    return read


def test_lora_learns_only_the_answers_and_their_ends(read_chats, llama):
    chats = read_chats("\ufeff" + chat("say yes", "yes", "no", "no no") + " \r\n" + chat("please", "yes"))
    labels = [[WORDS[label] if label >= 0 else "-" for label in each["labels"]] for each in chats]
    assert list(map(" ".join, labels)) == [
        "- - - - - - - yes </s> - - - - - - no no </s>",
        "- - - - - - yes </s>",
    ]
    model = importlib.import_module("lora_chat").Assistant(llama, 2, ["q_proj"], 0, 1)
    batch = chats.collate(list(chats))
    by_transformers = model.net(batch["tokens"], labels=batch["labels"]).loss
    torch.testing.assert_close(model.loss(batch), by_transformers)
    assert model.write(batch["prompt"]) == [model.write([each])[0] for each in batch["prompt"]]


def test_lora_names_the_line_of_a_chat_that_it_cannot_use(read_chats):
    for line, message in [
        ("{\n", "one JSON object on each line"),
        ('{"conversations": []}', "each line must be like"),
        (chat("a", "b").replace("user", "human"), "needs a role among"),
        (chat("a", None), "a text as its content"),
        (chat("a", "b", "c"), "end with the assistant's answer"),
        (chat("say " * 20, "b"), r"27 tokens.* dataset\.max_length=20"),
    ]:
        with pytest.raises(UserError, match=rf"mine\.jsonl, line 3: .*{message}"):
            read_chats(chat("say yes", "yes") + "\n" + line)


@pytest.fixture
def scenes(tmp_path):
    """A folder in COCO's format. Images have up to three squares, and one square is a crowd."""
    pytest.importorskip("pycocotools")
    rng, folder = np.random.default_rng(0), tmp_path / "scenes"
    folder.mkdir()
    coco = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 7, "name": "red"}, {"id": 3, "name": "green"}],
    }
    for number in range(20):
        pixels = np.zeros((64, 64 + number, 3), np.uint8)
        for _ in range(number % 4):
            left, top, side, colour = map(int, rng.integers([0, 0, 10, 0], [40, 40, 24, 2]))
            pixels[top : top + side, left : left + side, colour] = 255
            box = {"bbox": [left, top, side, side], "area": side**2, "category_id": (7, 3)[colour]}
            count = len(coco["annotations"])
            coco["annotations"].append(
                box | {"id": count + 1, "image_id": number, "iscrowd": int(count == 4)}
            )
        Image.fromarray(pixels).save(folder / f"{number}.png")
        coco["images"].append({"id": number, "file_name": f"{number}.png"})
    (folder / "annotations.json").write_text(json.dumps(coco))
    return folder


@pytest.mark.slow
def test_the_detector(scenes, train, tmp_path):
    settings = (
        EXAMPLES,
        "dataset=detection",
        f"dataset.root={scenes}",
        "model.pretrained=false",
        "model.size=64",
    )
    run = moved(
        train,
        tmp_path,
        *settings,
        "loader.batch_size=2",
        "trainer.max_epochs=1",
        "trainer.limit_train_batches=4",
    )
    assert run.result["metrics"].keys() == {"val/map", "val/map_50", "val/map_75"}


def test_the_detector_loads_all_of_a_file_with_older_names(scenes, monkeypatch):
    from torchvision.models import WeightsEnum, get_model

    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    published = get_model(name, weights_backbone=None).state_dict()
    older = {
        re.sub(r"(?<=_blocks\.\d)\.0|(?<=head\.conv)\.0\.0", "", key): each
        for key, each in published.items()
        if "num_batches_tracked" not in key
    }
    assert "rpn.head.conv.weight" in older and "backbone.fpn.inner_blocks.0.weight" in older
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: older)
    model = importlib.import_module("detection").Detector(name, True, 64, ["a", "b"])
    model.initialize(None)
    differing = [key for key, each in model.net.state_dict().items() if not each.equal(published[key])]
    assert len(differing) == 4 and all(".box_predictor." in key for key in differing)


def test_a_chat_template_gets_a_fixed_date(read_chats, llama, tmp_path):
    lora_chat = importlib.import_module("lora_chat")
    tokenizer = lora_chat.tokenizer_of(llama)
    tokenizer.chat_template = "{{ strftime_now('%f') }}"
    tokenizer.save_pretrained(tmp_path / "dated")
    chat = [{"role": "user", "content": ""}]
    assert (
        lora_chat.tokenizer_of(tmp_path / "dated").apply_chat_template(chat, tokenize=False) == "01 Jan 2025"
    )


def test_the_detectors_map_is_cocos(scenes):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    detection, rng = importlib.import_module("detection"), torch.Generator().manual_seed(0)
    data = detection.read(str(scenes), "annotations.json", 0, 5)
    truths, found, listed = data.val.dataset.boxes, [], []
    for number, truth in enumerate(truths):
        boxes = truth["boxes"] + torch.randint(-3, 4, truth["boxes"].shape, generator=rng)
        found.append(
            {"boxes": boxes, "labels": truth["labels"], "scores": torch.rand(len(boxes), generator=rng)}
        )
        for (left, top, right, bottom), label, score in zip(
            *(each.tolist() for each in found[-1].values()), strict=True
        ):
            box = {"bbox": [left, top, right - left, bottom - top], "category_id": (7, 3)[label - 1]}
            listed.append(box | {"image_id": number, "score": score})
    coco = COCO(scenes / "annotations.json")
    theirs = COCOeval(coco, coco.loadRes(listed), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    ours = detection.Detector.score(None, {"found": found, "truth": truths}, None)
    assert list(ours.values()) == pytest.approx(100 * theirs.stats[:3]) and 10 < ours["map"] < 90

    torch.manual_seed(0)
    image, _ = data.val.dataset[1]
    for each, truth in (seen := [data.train.dataset[1] for _ in range(6)]):
        left, top, right, bottom = truth["boxes"][0].int()
        assert each[:, top:bottom, left:right].sum() == image.sum()
    assert {torch.equal(each, image) for each, _ in seen} == {True, False}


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
    moved(train, tmp_path, EXAMPLES, "dataset=gan", "trainer.max_steps=8")
    run = train(EXAMPLES, "dataset=gan", "run.report=true", "virtual_devices=1")  # which is quicker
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
