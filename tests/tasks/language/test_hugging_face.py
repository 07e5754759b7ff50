"""Hugging Face's models and tokenizers, against what transformers itself makes of them."""

import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from harness import Run, assert_identical, evaluate, export, job
from toy.streams import write

import samestep
from samestep import UserError
from samestep.config.build.data import read_data
from samestep.config.build.model import build_model
from samestep.system import earlier_defaults

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
text_files = pytest.importorskip("samestep.tasks.language.data").text_files
Pretrained = pytest.importorskip("samestep.tasks.language.tokenizers").Pretrained

pytestmark = pytest.mark.slow  # importing transformers takes seconds

WORDS = [f"w{number}" for number in range(27)]
SPECIAL = ("<pad>", "<eos>", "<bos>", "<unk>")
END, START = 1, 2
SIZES = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
SIZES |= {"pad_token_id": 0, "eos_token_id": END, "bos_token_id": START}
HEADS = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = HEADS | {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "gpt2": {"n_head": 2},
    "llama": HEADS,
    "gemma2": HEADS | {"final_logit_softcapping": 2.0, "sliding_window": 4},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8},
    "mamba": {"state_size": 4},
    "bamba": HEADS
    | {"mamba_n_heads": 4, "mamba_chunk_size": 4, "attn_layer_indices": [1], "z_loss_coefficient": 0.1},
}
TEXT = ("dataset=text_files", "dataset.path=train.jsonl", "dataset.val.path=val.jsonl", "dataset.context=16")
TUNING = (
    *TEXT,
    "model=hf_causal",
    "model.name=published",
    "trainer.max_steps=4",
    "trainer.val_check_interval=2",
)


def documents(count):
    rng = random.Random(count)
    return [" ".join(rng.choices(WORDS, k=rng.randrange(1, 40))) for _ in range(count)]


@pytest.fixture(autouse=True)
def _with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.jsonl", documents(40))
    write(tmp_path / "val.jsonl", documents(10))


def word_tokenizer(template="$A", special=SPECIAL):
    vocabulary = {word: number for number, word in enumerate(dict.fromkeys([*special, *WORDS, "</s>"]))}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(list(special))
    made.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[(each, vocabulary[each]) for each in special]
    )
    return made


def publish_tokenizer(template="<bos> $A", eos_token="<eos>"):
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(template), bos_token="<bos>", eos_token=eos_token, pad_token="<pad>"
    )
    made.save_pretrained("published")
    return made


def publish(family, template="<bos> $A", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained("published")
    publish_tokenizer(template)
    return model


def built(*overrides):
    data = read_data(own := job(*TUNING, *overrides))
    model, _ = build_model(own, data.facts)
    model.initialize(data)
    return data, model


def sequences(tokenizer, context=1000, **options):
    data = text_files("train.jsonl", context, tokenizer, val={"path": "val.jsonl"}, **options)
    return [each[each >= 0].tolist() for each in data.val]


def assert_same_loss_and_gradients(model, theirs, batch):
    inputs, targets = batch[:, :-1], batch[:, 1:].contiguous()
    torch.manual_seed(0)  # for dropout
    ours = model.train().loss(batch)
    torch.manual_seed(0)
    own = theirs.train()(
        inputs.clamp(min=0), attention_mask=inputs >= 0, labels=inputs, shift_labels=targets
    ).loss
    torch.testing.assert_close(ours, own)
    gradients = torch.autograd.grad(ours, list(model.parameters()))
    torch.testing.assert_close(
        gradients, torch.autograd.grad(own, list(theirs.parameters())), rtol=1e-4, atol=1e-5
    )


def assert_the_export_generates_alike(run, prompts, length):
    model, folder = samestep.load(run.path()), export(f"checkpoint={run.path()}") / "huggingface"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    stops = np.ravel(theirs.generation_config.eos_token_id).tolist()
    for prompt in prompts:
        inputs = torch.tensor([tokenizer(prompt).input_ids])
        tokens = theirs.generate(inputs, max_new_tokens=length, do_sample=False)[0].tolist()
        added = inputs.shape[1] - len(tokenizer.tokenize(prompt))
        expected = tokenizer.decode(tokens[added : -1 if tokens[-1] in stops else None])
        assert model.write(prompt, length, temperature=0, seed=0) == expected
    return theirs, tokenizer


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_its_own_loss_and_its_export_generates_alike(family, train):
    theirs = publish(family)
    data, model = built()
    batch = torch.tensor(np.stack(list(data.val)[-3:]))
    batch[-1, 9:] = -100
    assert_same_loss_and_gradients(model, theirs, batch)
    assert model.has_more_terms == (family in ("mixtral", "qwen3_moe", "bamba"))
    assert model.net.loss_function is theirs.loss_function
    assert_the_export_generates_alike(train(*TUNING, "optimizer.lr=0.01"), ["w1 w2", "w9", "w3 w3 w20"], 12)


@pytest.mark.parametrize("splits", [False, True])
def test_tokens_are_those_of_transformers_whatever_padding_and_truncation_were_saved(splits):
    made = word_tokenizer("<bos> $A")
    made.enable_padding(length=9)
    made.enable_truncation(3)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=made, split_special_tokens=splits)
    theirs.save_pretrained("published")
    ours = Pretrained("published")
    for text in ("", "w1", "w2<eos>w3 é", *documents(10)):
        for each in (ours, pickle.loads(pickle.dumps(ours))):
            assert each.encode(text).tolist() == theirs.encode(text, add_special_tokens=False)


def test_a_chat_model_with_its_real_weights(train):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    settings = (
        f"model.name={name}",
        "dataset.context=64",
        "loader.batch_size=1",
        "trainer.limit_val_batches=1",
    )
    data, model = built(*settings)
    published = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_same_loss_and_gradients(model, published, torch.tensor(next(iter(data.val)))[None])
    question = [{"role": "user", "content": "What is the capital of France?"}]
    original = transformers.AutoTokenizer.from_pretrained(name)
    prompt = original.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    run = train(*TUNING, *settings, "trainer.max_steps=2")
    theirs, tokenizer = assert_the_export_generates_alike(run, [prompt], 16)
    assert theirs.generation_config.eos_token_id == published.generation_config.eos_token_id
    assert tokenizer.chat_template == original.chat_template


@pytest.mark.parametrize("options", [("virtual_devices=2",), ("trainer=fsdp", "trainer.devices=2")])
def test_a_mixture_of_experts_resumes(options, train):
    publish("mixtral")
    settings = (*TUNING, "optimizer.fused=false")  # as under FSDP on a CPU
    train(*settings, *options, dir="run", stop_at="train after 2")
    assert_identical(train(*settings, *options, dir="run"), train(*settings, "virtual_devices=2"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {"num_attention_heads": 2, "initializer_range": 0.02}),
        ("xlm", {"n_heads": 2}),
        ("gemma3_text", HEADS | {"use_bidirectional_attention": True}),
    ],
)
def test_a_model_that_sees_its_labels_is_refused(family, changes):
    publish(family, **changes)
    with pytest.raises(UserError, match=r"model.name=published is not causal"):
        built()


def test_bert_as_a_decoder_is_taken_also_in_inference_mode():
    publish("bert", num_attention_heads=2, is_decoder=True)
    with torch.inference_mode():
        built("model.pretrained=false")


def test_weights_that_the_config_would_tie_by_mistake_are_refused():
    publish("llama").config.__class__.from_pretrained("published", tie_word_embeddings=True).save_pretrained(
        "published"
    )
    with pytest.raises(UserError, match="tie_word_embeddings"):
        built()


@pytest.mark.parametrize(("published", "exported"), [([END, 7], [END, 7]), (7, [END, 7])])
def test_an_export_keeps_the_generation_config_and_stops_at_the_end_token(published, exported, train):
    publish("llama")
    # transformers loads a temperature without do_sample, and refuses to save one that it has not loaded.
    Path("published/generation_config.json").write_text(
        json.dumps({"eos_token_id": published, "temperature": 0.6})
    )
    theirs, _ = assert_the_export_generates_alike(train(*TUNING), WORDS[:12], 12)
    assert (theirs.generation_config.eos_token_id, theirs.generation_config.temperature) == (exported, 0.6)


def test_a_missing_generation_config_is_made_and_a_damaged_one_is_refused():
    publish("llama")
    (file := Path("published/generation_config.json")).unlink()
    theirs = transformers.AutoModelForCausalLM.from_pretrained("published")
    assert built()[1].net.generation_config.to_diff_dict() == theirs.generation_config.to_diff_dict()
    file.write_text("{")
    with pytest.raises(UserError, match=r"generation_config.json cannot be read"):
        built()


@pytest.mark.parametrize("template", ["$A", "<bos> $A", "<eos> <bos> $A", "<bos> $A <eos>"])
def test_a_document_is_what_the_tokenizer_makes_of_it_and_one_end_token(template):
    tokenizer = publish_tokenizer(template)
    end = [] if template.endswith("<eos>") else [END]
    assert sequences("published") == [
        [token for text in documents(10) for token in tokenizer.encode(text) + end]
    ]


def test_each_sequence_and_prompt_begins_with_one_start_token():
    publish("llama")
    write(Path("val.jsonl"), ["w0 w1", "<bos> w2 w3 w4 w5", "", "w6"])
    assert sequences("published", context=4) == [[2, 4, 5, 1], [2, 6, 7, 8], [2, 9, 1, 2, 10], [2, 1]]
    (_, model), seen = built("dataset.context=4"), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    for prompt in ("", "w0", "<bos> w0", "w0 w1 w2 w3 w4"):
        assert model.write(prompt, 1, 0, 0).startswith(prompt)
    assert seen == [[2], [2, 4], [2, 4], [2, 6, 7, 8]]


@pytest.mark.parametrize(
    ("special", "template", "named", "end"),
    [
        (SPECIAL, "$A", None, 1),  # and not </s>, which is a word here
        (("<unk>", "<|eot_id|>", "<|end_of_text|>"), "$A", None, 2),
        (("<unk>", "<eos>", "[SEP]"), "$A [SEP]", None, 2),
        (("<unk>", "<eos>", "</s>"), "$A", "</s>", 2),
        (SPECIAL, "$A", "</s>", 31),
        (SPECIAL, "$A", 2, 2),
        (("<unk>",), "$A", False, None),
    ],
)
def test_the_end_token_of_a_file(special, template, named, end):
    (made := word_tokenizer(template, special)).save("tokenizer.json")
    texts = [
        made.encode(text, add_special_tokens=False).ids + ([end] if end else []) for text in documents(10)
    ]
    assert sequences("tokenizer.json", end_token=named) == [np.concatenate(texts).tolist()]


def test_a_file_has_the_end_token_of_its_folder():
    publish_tokenizer(eos_token="<pad>")
    assert sequences("published/tokenizer.json") == sequences("published")
    assert sequences("published")[0][-1] == 0


@pytest.mark.parametrize(
    ("special", "named", "message"),
    [
        (("<unk>", "<stop>"), None, "does not say which token ends.*dataset.end_token=.*<unk> <stop>"),
        (("<unk>", "<eos>", "</s>"), None, "does not say which token ends"),
        (SPECIAL, "<end>", "dataset.end_token=<end> is no token"),
        (SPECIAL, 32, "dataset.end_token=32 is no token"),
        (("<unk>", "True"), True, "dataset.end_token=True is no token"),
        (SPECIAL, "w1", "ordinary text.*its id, 5"),
    ],
)
def test_an_end_token_that_cannot_be_known_is_asked_for(special, named, message):
    word_tokenizer(special=special).save("tokenizer.json")
    with pytest.raises(UserError, match=message):
        sequences("tokenizer.json", end_token=named)


def test_an_ordinary_end_token_is_taken_by_its_id(caplog):
    word_tokenizer().save("tokenizer.json")
    assert sequences("tokenizer.json", end_token=5)[0][-1] == 5
    assert "'w1', which is no special token" in caplog.text


def test_the_export_of_a_model_without_a_start_token_adds_none(train):
    publish("llama")
    _, tokenizer = assert_the_export_generates_alike(train(*TUNING, "defaults_version=1"), ["w1 w2"], 8)
    assert tokenizer("w1 w2").input_ids == [5, 6]


def test_a_mixture_of_experts_trains_at_precision_64(train):
    publish("mixtral")
    run = train(*TUNING, "trainer.precision=64")
    assert samestep.load(run.path())(torch.tensor([[4, 5]])).dtype == torch.float64


def test_a_named_end_token_reaches_the_export(train):
    publish("llama")
    run = train(*TUNING, "dataset.end_token='<pad>'")
    theirs, tokenizer = assert_the_export_generates_alike(run, ["w1"], 12)
    assert tokenizer.eos_token_id == 0 and theirs.generation_config.eos_token_id == [0, END]


def test_a_model_without_a_tokenizer_is_refused():
    transformers.GPT2Config().save_pretrained("published")
    with pytest.raises(UserError, match=r"dataset.tokenizer=.*published"):
        sequences("published")


def test_tokens_that_are_as_they_were_keep_their_facts_and_fingerprint():
    publish_tokenizer("$A")
    now = text_files("train.jsonl", 16, "published", val={"share": 0.2})
    with earlier_defaults.applied(False, version=1):
        before = text_files("train.jsonl", 16, "published", val={"share": 0.2})
    assert (now.facts, now.fingerprint) == (before.facts, before.fingerprint)
    assert now.fingerprint.endswith(f", {now.facts['tokenizer']['checksum']}")


@pytest.mark.parametrize("then", ["defaults_version=1", "earlier_defaults=true"])
def test_a_stored_run_keeps_its_tokens_and_its_loss(then, train, tmp_path):
    publish("mixtral")
    data, model = built(then)
    assert START not in np.concatenate(list(data.val)) and not model.has_more_terms
    train(*TUNING, then, dir="", stop_at="train after 2")
    (stored,) = (tmp_path / "outputs").iterdir()
    config = yaml.safe_load((stored / "config.yaml").read_text())
    del config["defaults_version"], config["dataset"]["end_token"]
    (stored / "config.yaml").write_text(yaml.safe_dump(config))
    assert (run := train(*TUNING)).dir == stored
    assert_identical(Run(stored), train(*TUNING, then, dir="whole"))
    for other_text in ((), (*TEXT, "dataset.tokenizer=published")):
        assert (
            evaluate(f"checkpoint={run.path()}", "split=val", *other_text)["metrics"] == run.result["metrics"]
        )
    assert train(*TUNING).dir != stored
