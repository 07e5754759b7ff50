import shutil

import pytest
import torch
from PIL import Image

from samestep.errors import UserError
from samestep.runs.outputs import Output
from samestep.tasks.retrieval.data import read
from samestep.tasks.retrieval.images import decode
from samestep.tasks.retrieval.model import Retriever
from samestep.tasks.retrieval.text import tokenize

SIZE = (48, 16)
QUERY = r"a man in a $\frac{ [bold]red[/] <b>coat$"


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"patch_size": 8, "image_width": 16, "width": 16, "head_width": 8, "layers": 1}
    return Retriever(2, {"itc": 1}, image_size=SIZE, vocabulary_size=512, **sizes).eval()


@pytest.fixture
def search(model, folder, tmp_path, capsys):
    """Returns the files that were printed, best first."""

    def search(**options):
        options = {"query": QUERY, "top": 3, "output": tmp_path / "found.png", **options}
        model.answer(lambda: read(str(folder), image_size=SIZE), tmp_path / "cache", **options)
        return [line.split(maxsplit=2)[2] for line in capsys.readouterr().out.splitlines()[1:-1]]

    return search


def best(model, files, count):
    text = model.embed_texts(torch.from_numpy(tokenize([QUERY])))[0]
    cosine = {str(f): model.embed_images(torch.from_numpy(decode(f, SIZE))[None])[0] @ text for f in files}
    return sorted(cosine, key=cosine.get, reverse=True)[:count]


def test_the_test_gallery_is_searched_by_default(search, model, folder, records, tmp_path):
    gallery = [folder / "imgs" / record["file_path"] for record in records if record["split"] == "test"]
    assert search(top=100) == best(model, gallery, 100)
    with Image.open(tmp_path / "found.png") as picture:
        assert picture.width > 500


@pytest.mark.slow
def test_only_changed_images_are_encoded_again(search, model, folder, monkeypatch):
    options = {"gallery": folder, "output": folder / "found.png"}  # the picture must not join the gallery
    first = search(**options)
    assert first == best(model, folder.rglob("*.jpg"), 3)
    monkeypatch.delattr("hashlib.file_digest")  # nor are the others read
    counts, embed = [], model.embed_images
    monkeypatch.setattr(model, "embed_images", lambda images: counts.append(len(images)) or embed(images))
    assert search(**options) == first
    assert counts == []
    shutil.copy(first[0], first[2])
    assert set(search(**options)[:2]) == {first[0], first[2]}
    assert counts == [1]
    added = str(shutil.copy(first[0], folder / "added.jpg"))
    assert set(search(**options)) == {first[0], first[2], added}
    assert counts == [1, 1]


@pytest.mark.parametrize("suffix", ["png", "jpg", "pdf", "svg"])
def test_the_picture_replaces_only_an_earlier_one(suffix, search, tmp_path):
    def as_predict_does():
        with Output(output, "output").written_in_place():
            return search(output=output)

    output = tmp_path / f"found.{suffix}"
    assert as_predict_does() == as_predict_does()
    output.write_bytes(b"a photo")
    with pytest.raises(UserError, match="is not an unchanged output"):
        as_predict_does()
    assert output.read_bytes() == b"a photo"


@pytest.mark.slow
def test_an_untidy_folder(search, model, folder, caplog):
    files = list(folder.rglob("*.jpg"))
    files[0] = files[0].rename(folder / "LOUD [red].JPG")
    (folder / "broken.png").write_text("not an image")
    (folder / "._twin.jpg").write_text("macOS")
    (folder / "imgs" / "loop").symlink_to(folder)
    assert sorted(search(gallery=folder, top=999)) == sorted(map(str, files))
    assert "Left out 1 images" in caplog.text and "broken.png" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"query": None},
        {"query": " "},
        {"query": "a" * 5001},
        {"top": 0},
        {"gallery": "nowhere"},
        {"output": "a"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(options, search):
    with pytest.raises(UserError, match=f"^{next(iter(options))}"):
        search(**options)
