import math
import zipfile

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from samestep.errors import UserError
from samestep.system.devices.rows import Rows
from samestep.tasks.retrieval.clip import resize_positions
from samestep.tasks.retrieval.data import read
from samestep.tasks.retrieval.model import LOSSES, Retriever
from samestep.tasks.retrieval.text import tokenize

IRRA = {"sdm": 1, "id": 1, "mlm": 1}
SMALL = {
    "image_size": (48, 16),
    "patch_size": 8,
    "image_width": 24,
    "width": 16,
    "head_width": 8,
    "layers": 1,
}


def small(losses=IRRA, num_identities=12, **options):
    return Retriever(num_identities, losses, **{**SMALL, "cross_layers": 1, **options})


@pytest.fixture(scope="module")
def data(drawn_folder):
    return read(str(drawn_folder), image_size=SMALL["image_size"])


@pytest.fixture
def batch(data):
    return data.train.load_batch(np.arange(0, 32, 4), Rows((0,), 0, 8, 8))


@pytest.fixture(scope="module")
def clip():
    """open_clip's own model for square images, standing in for OpenAI's."""
    vision = {"image_size": 32, "patch_size": 8, "width": 24, "head_width": 8, "layers": 1}
    return open_clip.CLIP(16, vision, {"width": 16, "heads": 2, "layers": 1}, quick_gelu=True).eval()


class Payload:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_position_resize_is_irras(reference):
    case = reference["pos_embed"]
    resized = resize_positions(torch.tensor(case["input"]), tuple(case["grid"]))
    torch.testing.assert_close(resized, torch.tensor(case["output"]), rtol=0, atol=1e-6)


def test_new_modules_start_as_irras():
    torch.manual_seed(0)
    state = small(
        width=128, head_width=8, cross_layers=4, vocabulary_size=256, num_identities=256
    ).state_dict()
    block = "cross_modal_transformer.resblocks.3"
    for std, names in {
        128**-0.5: ["cross_attn.in_proj_", f"{block}.attn.in_proj_"],
        1 / 32: ["cross_attn.out_proj.", f"{block}.attn.out_proj.", f"{block}.mlp.c_proj.", "mlm_head.fc."],
        1 / 16: [f"{block}.mlp.c_fc.", "mlm_head.dense."],
        0.001: ["classifier."],
    }.items():
        assert [state[f"{name}weight"].std().item() for name in names] == pytest.approx(
            [std] * len(names), 0.03
        )


def test_features_are_open_clips(clip):
    model = small(image_size=(32, 32))
    assert not [
        note for note in model.load_weights(clip.state_dict()) if "logit" not in note and "base" in note
    ]
    pixels, texts = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8), ["a man", "a woman in a red coat"]
    mean, std = (
        torch.tensor(x).view(3, 1, 1) for x in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    )
    torch.testing.assert_close(
        model.embed_images(pixels), clip.encode_image((pixels / 255 - mean) / std, True)
    )
    ours = model.embed_texts(torch.from_numpy(tokenize(texts)))
    torch.testing.assert_close(ours, clip.encode_text(open_clip.tokenize(texts), True))


@pytest.mark.parametrize("align_masked_text", [True, False])
def test_the_loss_equals_two_text_passes_and_a_head_at_every_position(align_masked_text, batch):
    model = small({"itc": 1, "id": 0.5, "mlm": 2}, align_masked_text=align_masked_text).double()
    clean, masked, to_guess = (
        F.pad(batch[name], (0, 77 - batch[name].shape[1])) for name in ("tokens", "masked_tokens", "to_guess")
    )
    patches = model.image_tokens(batch["images"])
    image = patches[:, 0]
    text = model.base_model.encode_text(masked if align_masked_text else clean)
    keys = model.ln_pre_i(patches)
    fused = model.cross_attn(model.ln_pre_t(model.base_model.text_tokens(masked)), keys, keys)[0]
    logits = model.mlm_head(model.ln_post(model.cross_modal_transformer(fused)))
    expected = {
        "itc": open_clip.ClipLoss()(F.normalize(image), F.normalize(text), 50),
        "id": F.cross_entropy(model.classifier(torch.cat([image, text])), batch["identity"].repeat(2)),
        "mlm": F.cross_entropy(logits.flatten(0, 1), (clean * to_guess).flatten(), ignore_index=0),
    }
    expected["loss"] = expected["itc"] + 0.5 * expected["id"] + 2 * expected["mlm"]
    torch.testing.assert_close(model.loss(batch), expected, rtol=0, atol=1e-12)
    assert expected["id"].item() == pytest.approx(math.log(12), abs=0.01)


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_reaches_every_parameter_and_stays_precise_under_autocast(name, batch):
    model = small({name: 1}, vocabulary_size=512)
    with torch.autocast("cpu", torch.bfloat16):
        terms = model.loss(batch)
    assert {key: value.dtype for key, value in terms.items()} == dict.fromkeys(["loss", name], torch.float32)
    terms["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())  # DDP needs them all


@pytest.mark.slow
def test_the_loss_can_be_traced_for_compiling(batch):
    model = small(dict.fromkeys(LOSSES, 1), vocabulary_size=512)
    torch.testing.assert_close(torch.compile(model.loss, backend="eager")(batch), model.loss(batch))


@pytest.mark.parametrize("count", [None, 7])
def test_scores_rank_every_image_once_for_every_caption(count, data):
    model, test = small().double().eval(), data.test
    indices = np.arange(len(test))[:count]
    with torch.no_grad():
        rows = [model.evaluate(test.load_batch(indices[i : i + 1], None)) for i in indices]
        images = np.unique(test.image_of[indices])
        gallery = model.embed_images(torch.from_numpy(np.stack([test.images[i] for i in images])))
        order = (model.embed_texts(torch.from_numpy(test.tokens[indices])) @ gallery.T).argsort(
            descending=True
        )
    person = dict(zip(test.image_of, test.labels, strict=True))
    hits = np.array([person[i] for i in images])[order] == test.labels[indices, None]
    scores = model.score({key: torch.cat([row[key] for row in rows]) for key in rows[0]}, test)
    assert scores["r1"] == pytest.approx(100 * hits[:, 0].mean())
    precision = hits.cumsum(axis=1) / np.arange(1, len(images) + 1)
    assert scores["map"] == pytest.approx(100 * ((precision * hits).sum(axis=1) / hits.sum(axis=1)).mean())


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"losses": {"smd": 1}}, "model.losses.smd"),
        ({"losses": {"sdm": -1}}, "model.losses.sdm"),
        ({"losses": {"sdm": 0}}, "model.losses"),
        ({"temperature": 0}, "model.temperature"),
        ({"image_size": 224}, "model.image_size"),
        ({"image_size": (50, 16)}, "model.image_size"),
    ],
)
def test_a_bad_setting_is_named(options, key):
    with pytest.raises(UserError, match=key):
        small(**options)


@pytest.mark.parametrize("source", ["clip.safetensors", "clip.pt", "openai"])
def test_pretrained_weights_from_a_file_or_the_hub(source, clip, tmp_path, monkeypatch):
    state = clip.state_dict()
    safetensors.torch.save_file(state, tmp_path / "clip.safetensors")
    torch.save(
        {"state_dict": {f"module.{name}": value for name, value in state.items()}}, tmp_path / "clip.pt"
    )
    hub = {"timm/vit_base_patch16_clip_224.openai": str(tmp_path / "clip.safetensors")}
    monkeypatch.setattr(open_clip.pretrained, "hf_hub_download", lambda repo_id, **_: hub[repo_id])
    monkeypatch.chdir(tmp_path)
    model = small(pretrained=source)
    model.initialize(None)
    state["visual.positional_embedding"] = resize_positions(state["visual.positional_embedding"], (6, 2))
    del state["logit_scale"]
    torch.testing.assert_close(model.base_model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("openai", "could not be downloaded"),
        ("missing.pt", "neither a file nor a name"),
        ("partial.pt", "1 of .* tensors are missing"),
        ("code.pt", "more than tensors"),
        ("script.pt", "TorchScript"),
        ("flipped.pt", "damaged"),
        ("cut.pth", "not in the zip format"),
        ("page.safetensors", "not a file of weights"),
    ],
)
def test_unusable_weights_are_refused_with_the_ways_out(source, cause, clip, tmp_path, monkeypatch):
    def offline(**_):
        raise ConnectionError("offline")

    monkeypatch.setattr(open_clip.pretrained, "hf_hub_download", offline)
    monkeypatch.chdir(tmp_path)
    torch.save(
        {name: value for name, value in clip.state_dict().items() if name != "visual.proj"}, "partial.pt"
    )
    torch.save({"visual.proj": Payload(tmp_path / "ran")}, "code.pt")
    with zipfile.ZipFile("script.pt", "w") as archive:  # as torch.jit.save laid it out, while torch had that
        for name in ("data.pkl", "code/__torch__.py", "constants.pkl", "version"):
            archive.writestr(f"script/{name}", "")
    script = (tmp_path / "script.pt").read_bytes()
    (tmp_path / "flipped.pt").write_bytes(script.replace(b"PK\x01\x02", b"PK\x01\x03"))  # in its directory
    (tmp_path / "cut.pth").write_bytes(b"\x80\x02\x8a")
    (tmp_path / "page.safetensors").write_text("<html>Sign in</html>")
    with pytest.raises(UserError, match=f"(?s)model.pretrained={source} .*{cause}.*null for random"):
        small(pretrained=source).initialize(None)
    assert not (tmp_path / "ran").exists()
