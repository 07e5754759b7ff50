"""The language task, against plain formulas and Hugging Face's own loss."""

import json
import math
import os
import random
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Run, assert_equivalent, assert_identical, evaluate, execute, job, predict
from pytorch_lightning import Callback
from toy.streams import write

from samestep import UserError
from samestep.config.build.data import read_dataset
from samestep.config.build.model import build_model
from samestep.config.build.optimizer import build_optimizer, build_schedule
from samestep.errors import Crash
from samestep.resume import shards
from samestep.system import earlier_defaults

readers = pytest.importorskip("samestep.tasks.language.data")
tokenizers = pytest.importorskip("samestep.tasks.language.tokenizers")

SMALL = ("model.layers=1", "model.width=16", "model.heads=2", "scheduler.warmup=1", "loader.batch_size=8")
BRIEF = (*SMALL, "trainer.max_steps=6", "trainer.val_check_interval=3")


def documents(count, seed=0):
    rng = random.Random(seed)
    return [
        " ".join(rng.choices(["<b>to", "be", "or", "nöt", "$x$"], k=rng.randrange(1, 30)))
        for _ in range(count)
    ]


@pytest.fixture
def text(tmp_path):
    write(tmp_path / "train.jsonl.gz", documents(40))
    write(tmp_path / "val.parquet", documents(10, seed=1))
    paths = (f"dataset.path={tmp_path}/*.gz", f"dataset.val.path={tmp_path}/val.parquet")
    return ("dataset=text_files", *paths, "dataset.context=16")


def built(*overrides):
    own = job(*overrides)
    data = read_dataset(own.cfg["dataset"])
    return own, data, build_model(own, data.facts)[0]


@pytest.mark.slow
def test_the_metrics_are_those_of_all_tokens(text, train):
    run, (_, _, model) = train(*text, *BRIEF), built(*text, *BRIEF)
    model.load_state_dict(run.checkpoint("best")["state_dict"])
    tokens = torch.tensor([token for each in documents(10, seed=1) for token in [*each.encode(), 256]])
    losses = torch.cat(
        [F.cross_entropy(model(each[None, :-1])[0], each[1:], reduction="none") for each in tokens.split(17)]
    )
    expected = {"val/loss": losses.mean().item(), "val/perplexity": math.exp(losses.mean().item())}
    assert len(tokens) % 17 and run.result["metrics"] == pytest.approx(expected, rel=1e-5)
    assert evaluate(f"checkpoint={run.path()}", "split=val")["metrics"] == run.result["metrics"]


@pytest.mark.slow
def test_a_checkpoint_scores_the_same_on_more_devices(text, train):
    run = train(*text, *BRIEF, "loader.lanes_per_device=2")
    scores = evaluate(f"checkpoint={run.path()}", "split=val", "trainer.devices=2")["metrics"]
    assert scores == run.result["metrics"]
    # Packing cuts the text in another way for each number of lanes.
    assert evaluate(f"checkpoint={run.path()}", "split=val", "loader.lanes_per_device=1")["metrics"] != scores


def test_the_loss_weighs_tokens_and_the_model_does_not_look_ahead(text):
    *_, model = built(*text, *SMALL)
    batch = torch.randint(256, (2, 17))
    batch[1, 3:] = -100
    each = [F.cross_entropy(model(row[None, :-1])[0], row[1:]) for row in (batch[0], batch[1, :3])]
    torch.testing.assert_close(model.loss(batch), (16 * each[0] + 2 * each[1]) / 18)


def test_it_writes_text_and_shows_its_speed(text, train, capsys):
    run = train(*text, *BRIEF, "dataset.tokenizer=characters", "run.report=true")
    assert "tokens/s" in capsys.readouterr().err
    page = (run.dir / "report.html").read_text()
    assert "Sample 2" in page and "<b" not in page.partition("Sample 1")[2].partition("<details>")[0]
    written = []
    for options in ([], [], ["+sample=1"]):
        predict(f"checkpoint={run.path()}", "prompt=to be", "+length=30", *options)
        written.append(capsys.readouterr().out)
    assert written[0].startswith("to be") and written[0] == written[1] != written[2]
    with pytest.raises(UserError, match="'Z' is not in the model's alphabet"):
        predict(f"checkpoint={run.path()}", "prompt=Z")


def test_a_plain_text_is_trained_on_in_passages_and_a_share_is_held_out(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"line {number}\n" for number in range(3000)))
    _, data, model = built(
        "dataset=text_files", f"dataset.path={tmp_path}", "dataset.context=16", "dataset.val.share=0.1"
    )
    train, val = (
        [model.tokenizer.decode([token for token in tokens if 0 <= token < 256]) for tokens in split]
        for split in (data.train, data.val)
    )
    text, held_out = (tmp_path / "a.txt").read_text(), "".join(val)
    assert sorted("".join(train)) == sorted(text.replace(held_out, ""))
    assert held_out in text and held_out.count("\n") == pytest.approx(300, rel=0.2)
    assert np.mean([sequence in text for sequence in train]) > 0.8  # the others join two passages


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("dataset.field=body", r"has no column 'body'|has no 'body'"),
        ("dataset.context=0", "dataset.context=0"),
        ("dataset.end_token=x", "Leave dataset.end_token=x out"),
        ("model.heads=3", "multiple of model.heads=3"),
        ("dataset.val.path=null dataset.val.share=2", "held-out share is 2"),
        ("dataset.val.path=null dataset.val.share=0.0000001", "holds no document"),
        ("dataset.val.path=${dataset.path}", "in dataset.path too"),
    ],
)
def test_mistakes(options, message, text, train):
    with pytest.raises(UserError, match=message):
        train(*text, *BRIEF, *options.split())


@pytest.mark.slow
@pytest.mark.parametrize("line", [b'{"text": null}', b'{"text": "Z', b'{"text": "Z\xff"}', b"{}"])
def test_characters_leave_bad_records_to_the_run(line, text, train, tmp_path):
    lines = [json.dumps({"text": each}).encode() for each in documents(9)]
    (tmp_path / "bad.jsonl").write_bytes(b"\n".join([*lines[:3], line, *lines[3:], b'{"text": "Q"}']))
    settings = (*text, *BRIEF, f"dataset.path={tmp_path}/bad.jsonl", "dataset.tokenizer=characters")
    assert set(built(*settings)[-1].tokenizer.alphabet) == set("".join(documents(9)) + "Q")
    with pytest.raises(UserError, match=r"(?s)bad.jsonl.*on_bad_sample=replace"):
        train(*settings)
    assert train(*settings, "loader.on_bad_sample=replace").result["status"] == "finished"


def test_the_limit_for_characters_counts_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MOST_BYTES", 2000)
    write(small_file := tmp_path / "a.txt.gz", ["ö" * 15] * 100)
    with pytest.raises(UserError, match=r"dataset.tokenizer=bytes"):
        readers.text_files(str(small_file), 8, "characters", val={"share": 0.5})
    with pytest.raises(UserError, match="dataset=text_files"):
        readers.character_windows(str(small_file), 8, 0.5)
    with earlier_defaults.applied(False, version=1):
        readers.text_files(str(small_file), 8, "characters", val={"share": 0.5})
    (large_file := tmp_path / "a.jsonl").write_text(f'{{"text": "ab", "picture": "{"x" * 99}"}}\n' * 99)
    data = readers.text_files(str(large_file), 8, "characters", val={"share": 0.5})
    assert data.facts["tokenizer"]["alphabet"] == "ab"


def test_the_preset_is_nanogpts_recipe(tmp_path):
    alphabet = "".join(map(chr, range(40, 105)))
    (tmp_path / "input.txt").write_text(whole := alphabet * 20)
    own, data, model = built("experiment=shakespeare_char", f"dataset.path={tmp_path}/input.txt")
    assert sum(each.numel() for each in model.parameters()) == 804_096
    (last,), (first,) = data.train.load_batch([len(data.train) - 1], None), data.val.load_batch([0], None)
    assert model.tokenizer.decode([*last, *first]) == whole[1170 - 65 : 1170 + 65]
    block = model.blocks[0]
    spreads = [
        each.weight.std().item() for each in (model.tokens, block.mlp_in, block.mlp_out, block.attention_out)
    ]
    assert spreads == pytest.approx([0.02, 0.02, 0.02 / 8**0.5, 0.02 / 8**0.5], rel=0.05)
    optimizer = build_optimizer(own, model)
    assert [(group["weight_decay"], group["params"][0].ndim) for group in optimizer.param_groups] == [
        (0.1, 2),
        (0, 1),
    ]
    factor = build_schedule(own, optimizer, 10**5)["scheduler"].lr_lambdas[0]
    assert [1e-3 * factor(step) for step in (0, 100, 1050, 2000)] == pytest.approx([1e-5, 1e-3, 5.5e-4, 1e-4])


@pytest.mark.slow
def test_the_preset_reaches_the_published_loss(shared, train):
    run = train("experiment=shakespeare_char", f"dataset.path={shared}/data/tiny_shakespeare/input.txt")
    assert run.result["metrics"]["val/loss"] <= 1.95


@pytest.mark.slow
def test_a_mix_that_is_killed_and_moved_ends_at_one_hash(train, tmp_path):
    for number in range(3):
        write(tmp_path / f"{number}.parquet", documents(30, seed=number))
        write(tmp_path / f"{number}.jsonl.zst", documents(10 + 9 * number, seed=9 + number))
    settings = (
        "dataset=text_mix",
        f"dataset.root={tmp_path}",
        "virtual_devices=4",
        *SMALL,
        "model.dropout=0.1",
    )
    settings += ("trainer.max_steps=130", "trainer.val_check_interval=40", "resume.every_n_steps=7")
    run = Run(tmp_path / "run")
    for step, devices, workers, how in [
        (10, 4, 0, "SIGKILL"),
        (25, 1, 2, "SIGTERM"),
        (47, 3, 1, "SIGKILL"),
        (90, 2, 2, "SIGKILL"),
    ]:
        options = (f"trainer.devices={devices}", f"loader.num_workers={workers}")
        train(*settings, *options, dir=run.dir, stop_at=f"train after {step}", how=how)
    assert_identical(
        train(*settings, "trainer.devices=4", "loader.num_workers=1", dir=run.dir), train(*settings)
    )
    assert run.result["epoch"] >= 1


@pytest.fixture
def tiny_llama(tmp_path):
    """A model's folder with a tokenizer, made here."""
    transformers, library = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    inner = library.ByteLevelBPETokenizer()
    inner.train_from_iterator(documents(20), vocab_size=280, special_tokens=["</s>"])
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), eos_token="</s>"
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=288, max_position_embeddings=32, **sizes)
    for part in (tokenizer, transformers.LlamaForCausalLM(config).bfloat16()):
        part.save_pretrained(tmp_path / "llama")
    return str(tmp_path / "llama")


def assert_has_hugging_faces_loss(name, text):
    _, data, model = built(*text, "model=hf_causal", f"model.name={name}")
    model.initialize(data)
    theirs = tokenizers.transformers().AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batch = torch.tensor(np.stack(list(data.val)[-3:]))
    batch[-1, -5:] = -100  # as at the end of a lane
    torch.testing.assert_close(
        model.eval().loss(batch), theirs(input_ids=batch.clamp(min=0), labels=batch).loss
    )


@pytest.mark.slow
def test_a_hugging_face_model_from_a_folder(tiny_llama, text, train, tmp_path, capsys):
    assert_has_hugging_faces_loss(tiny_llama, text)
    settings = (*text, "model=hf_causal", f"model.name={tiny_llama}", "virtual_devices=2", *BRIEF[-2:])
    train(*settings, dir=tmp_path / "run", stop_at="train after 2")
    assert_identical(run := train(*settings, dir=tmp_path / "run"), train(*settings))
    capsys.readouterr()
    predict(f"checkpoint={run.path()}", "prompt=be or", "+length=40")
    assert capsys.readouterr().out.startswith("be or")
    with pytest.raises(UserError, match="Lower it to 32"):
        train(*settings, "dataset.context=33")
    by_file, by_folder = (tokenizers.from_facts(each) for each in (f"{tmp_path}/tokenizer.json", tiny_llama))
    assert by_file.end == by_folder.end and by_file.decode(by_folder.encode("to be nöt")) == "to be nöt"


@pytest.mark.slow
def test_distilgpt2_has_its_own_loss_and_fine_tunes(text, train):
    name = "distilbert/distilgpt2"
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    assert_has_hugging_faces_loss(name, text)
    run = train(
        *text, "model=hf_causal", "trainer.max_steps=8", "trainer.val_check_interval=4", "loader.batch_size=4"
    )
    first, last = (float(row["val/loss"]) for row in run.rows if "val/loss" in row)
    assert last < first < float(run.rows[0]["train/loss"])


class KilledInASave(Callback):
    """The last rank dies once it has written its own shards of step 4."""

    def on_train_start(self, trainer, _):
        write = shards.write

        def fatally(folder, *arguments):
            written = write(folder, *arguments)
            if folder.name.startswith("shards-4-") and trainer.global_rank == trainer.world_size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return written

        shards.write = fatally


def test_the_recipe_gives_way_to_another_optimiser_and_schedule(text, train):
    run = train(
        *text, "trainer.max_steps=2", "trainer.val_check_interval=2", "optimizer=sgd", "scheduler=none"
    )
    assert {float(row["lr"]) for row in run.rows} == {1e-3}


@pytest.mark.slow
def test_under_fsdp_it_is_killed_in_training_and_in_a_save(text, train, tmp_path):
    settings = (*text, *BRIEF, "model.layers=2", "model.dropout=0.1", "resume.every_n_steps=1")
    settings += ("trainer=fsdp", "trainer.devices=2", "run.report=true")
    run = train(*settings, dir=tmp_path / "run", stop_at="train after 3", how="SIGKILL")
    with pytest.raises(Crash, match="SIGKILL"):
        execute(replace(job(*settings, f"run.dir={run.dir}"), probes=[KilledInASave()]))
    assert run.result["step"] == run.checkpoint("last")["global_step"] == 3
    assert list(run.dir.glob("checkpoints/shards-4-*/rank-00001-*"))
    assert_identical(train(*settings, dir=run.dir), train(*settings))
    assert (
        not list(run.dir.glob("checkpoints/shards-4-*")) and "<pre" in (run.dir / "report.html").read_text()
    )


@pytest.mark.slow
def test_under_fsdp_it_moves_from_two_ranks_to_three_to_one_device(text, train, tmp_path):
    settings, folder = (*text, *BRIEF, "model.layers=2", "trainer.precision=64"), tmp_path / "run"
    two, three = (("trainer=fsdp", f"trainer.devices={count}") for count in (2, 3))
    train(*settings, *two, "resume.every_n_steps=1", dir=folder, stop_at="train after 3", how="SIGKILL")
    train(*settings, *three, dir=folder, stop_at="train after 4")
    assert_equivalent(train(*settings, dir=folder), train(*settings, *two))
