"""Pretrained weights without a checkpoint. The answers are open_clip's, with OpenAI's weights if they download."""

import json
import shutil

import harness
import matplotlib.cbook
import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image

from samestep.errors import UserError
from samestep.tasks.retrieval.clip import ARCHITECTURE, Encoders
from samestep.tasks.retrieval.images import decode
from samestep.tasks.retrieval.model import Retriever
from samestep.tasks.retrieval.text import tokenize

PHOTO = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
CAPTIONS = ["A woman in a navy uniform, before a flag.", "a café's red awning &amp; 12 chairs", "long " * 100]
SMALL = {
    "patch_size": 8,
    "image_width": 16,
    "width": 16,
    "head_width": 8,
    "layers": 1,
    "vocabulary_size": 512,
}


@pytest.fixture
def own_set(folder, records):
    """Test records alone."""
    (folder / "reid_raw.json").write_text(json.dumps([each for each in records if each["split"] == "test"]))
    return "dataset=retrieval_folder", f"dataset.root={folder}"


@pytest.fixture
def weights(tmp_path):
    torch.manual_seed(1)
    safetensors.torch.save_file(
        Encoders((32, 32), **SMALL).state_dict(), file := tmp_path / "clip.safetensors"
    )
    return file


def small(model="clip"):
    return f"model={model}", "model.image_size=[48,16]", *(f"+model.{k}={v}" for k, v in SMALL.items())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["clip", "irra"])
def test_the_scores_are_those_of_the_same_weights_as_a_checkpoint(model, own_set, weights, train):
    zero_shot = harness.evaluate(*own_set, *small(model), f"model.pretrained={weights}")
    assert (
        zero_shot["metrics"] == harness.evaluate(*own_set, *small(model), f"checkpoint={weights}")["metrics"]
    )
    assert zero_shot["checkpoint"] == f"model={model}, without a checkpoint"


@pytest.mark.slow
def test_a_search_needs_no_data_set(own_set, weights, folder, records, tmp_path, capsys, train):
    def found(*overrides):
        asked = ("query=red", "top=100", f"output={tmp_path / 'found.png'}", f"model.pretrained={weights}")
        harness.predict(*small(), *asked, *overrides)
        lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        return [words[2] for words in lines if words and words[0].isdigit()]

    of_the_set = found(*own_set)
    assert len(of_the_set) == sum(each["split"] == "test" for each in records)
    assert [file for file in found(f"gallery={folder}") if file in of_the_set] == of_the_set
    with pytest.raises(UserError, match="gallery=DIR"):
        found()


@pytest.mark.slow
def test_random_weights_are_never_scored(own_set, weights, train):
    with pytest.raises(UserError, match=r"checkpoint=.*name their model="):
        harness.evaluate(*own_set)
    with pytest.raises(UserError, match="checkpoint="):
        harness.evaluate(*own_set, *small(), f"model.pretrained={weights}", "checkpoint=")
    with pytest.raises(UserError, match="model=clip has no weights"):
        harness.evaluate(*own_set, *small(), "model.pretrained=null")
    with pytest.raises(UserError, match="No dataset is chosen"):
        harness.evaluate(*small(), f"model.pretrained={weights}")
    with pytest.raises(UserError, match="checkpoint="):
        harness.export(*own_set, *small())
    with pytest.raises(UserError, match=r"no samples to train on.*eval\.py"):
        train(*own_set, *small(), "trainer.max_epochs=0")


@pytest.fixture(scope="module")
def openai():
    """open_clip's model and its preprocessing."""
    try:
        open_clip.download_pretrained(open_clip.get_pretrained_cfg(ARCHITECTURE, "openai"))
    except (OSError, RuntimeError) as error:
        pytest.skip(f"OpenAI's weights cannot be downloaded: {error}")
    model, _, preprocess = open_clip.create_model_and_transforms(ARCHITECTURE, "openai")
    return model.eval().requires_grad_(False), preprocess


def ours(size):
    model = Retriever(1, {"itc": 1}, "openai", image_size=size).eval().requires_grad_(False)
    model.initialize(None)
    return model


def at_384_by_128(square):
    """Resized by open_clip, which is told IRRA's filter."""
    model = open_clip.create_model(ARCHITECTURE, force_image_size=(384, 128)).eval().requires_grad_(False)
    state = square.state_dict()
    open_clip.model.resize_pos_embed(state, model, interpolation="bilinear", antialias=False)
    model.load_state_dict(state)
    return model


def normalized(pixels):
    mean, std = (
        torch.tensor(each)[:, None, None]
        for each in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    )
    return (pixels / 255 - mean) / std


@pytest.mark.slow
def test_features_at_224_are_open_clips(openai, tmp_path):
    (theirs, preprocess), model = openai, ours((224, 224))
    Image.open(PHOTO).resize((224, 224)).save(file := tmp_path / "square.png")
    torch.testing.assert_close(
        model.embed_images(torch.from_numpy(decode(file, (224, 224)))[None]),
        theirs.encode_image(preprocess(Image.open(file))[None], normalize=True),
    )
    for captions in (CAPTIONS, CAPTIONS[:1]):  # the second without padding
        torch.testing.assert_close(
            model.embed_texts(torch.from_numpy(tokenize(captions)).long()),
            theirs.encode_text(open_clip.get_tokenizer(ARCHITECTURE)(captions), normalize=True),
        )


@pytest.mark.slow
def test_positions_and_features_at_384_by_128_are_open_clips(openai):
    theirs, model = at_384_by_128(openai[0]), ours((384, 128))
    assert torch.equal(model.base_model.visual.positional_embedding, theirs.visual.positional_embedding)
    pixels = torch.from_numpy(decode(PHOTO, (384, 128)))[None]
    torch.testing.assert_close(
        model.embed_images(pixels), theirs.encode_image(normalized(pixels), normalize=True)
    )


@pytest.mark.slow
def test_zero_shot_scores_are_open_clips(openai, own_set, folder, records, train):
    theirs, tested = at_384_by_128(openai[0]), [each for each in records if each["split"] == "test"]
    pixels = np.stack([decode(folder / "imgs" / each["file_path"], (384, 128)) for each in tested])
    images = theirs.encode_image(normalized(torch.from_numpy(pixels)))
    queries = [(caption, each["id"]) for each in tested for caption in each["captions"]]
    texts = theirs.encode_text(open_clip.get_tokenizer(ARCHITECTURE)([caption for caption, _ in queries]))
    ranked = (F.normalize(texts) @ F.normalize(images).T).argsort(descending=True).numpy()
    hits = np.array([each["id"] for each in tested])[ranked] == np.array([[person] for _, person in queries])
    precision = hits.cumsum(axis=1) / np.arange(1, len(tested) + 1)
    scores = harness.evaluate(*own_set, "model=clip")["metrics"]
    assert scores["test/r1"] == pytest.approx(100 * hits[:, 0].mean())
    assert scores["test/map"] == pytest.approx(
        100 * ((precision * hits).sum(axis=1) / hits.sum(axis=1)).mean()
    )


@pytest.mark.slow
def test_a_search_finds_the_photo_among_drawn_people(openai, folder, records, tmp_path, capsys, train):
    (gallery := tmp_path / "gallery").mkdir()
    for file in (PHOTO, *(folder / "imgs" / each["file_path"] for each in records[:6])):
        shutil.copy(file, gallery)
    asked = (f"query={CAPTIONS[0]}", f"gallery={gallery}", "top=1", f"output={tmp_path / 'found.png'}")
    harness.predict("model=clip", "model.image_size=[224,224]", *asked)
    assert "grace_hopper.jpg" in capsys.readouterr().out
