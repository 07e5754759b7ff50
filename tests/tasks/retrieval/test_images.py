import os
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from samestep.errors import UserError
from samestep.tasks.retrieval import images as module
from samestep.tasks.retrieval.images import Images, decode

SIZE = (48, 16)


@pytest.fixture
def open_images(folder, records, tmp_path):
    paths = [record["file_path"] for record in records]
    return lambda: Images(folder / "imgs", paths, SIZE, tmp_path / "cache")


@pytest.fixture
def decoded(monkeypatch):
    """The files that were decoded."""
    files = []
    monkeypatch.setattr(module, "decode", lambda file, size: files.append(file) or decode(file, size))
    return files


def assert_equals_files(images):
    for index in range(len(images)):
        assert np.array_equal(images[index], decode(images.file(index), SIZE))


@pytest.mark.parametrize("mode", ["L", "LA", "I;16", "RGBA", "P", "CMYK"])
def test_image_modes_read_like_rgb(mode, tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(30, 12), dtype=np.uint8)
    image = (
        Image.fromarray(grey.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(grey).convert(mode)
    )
    file = tmp_path / ("a.tif" if mode == "CMYK" else "a.png")
    image.save(file)
    assert np.array_equal(decode(file, (30, 12)), np.stack([grey] * 3))


def test_16_bit_pgm_is_read_and_floats_are_refused(tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(30, 12), dtype=np.uint8)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "a.pgm")
    assert np.array_equal(decode(tmp_path / "a.pgm", (30, 12))[0], grey)
    Image.fromarray(grey.astype(np.float32) / 255).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match="no known range"):
        decode(tmp_path / "a.tif", (30, 12))


def test_a_photo_is_turned_upright(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(*SIZE, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(decode(tmp_path / "a.png", SIZE), pixels.transpose(2, 0, 1))


@pytest.mark.parametrize("side", [5001, 10_000, 14_000])  # Pillow warns of the second, and refuses the third
def test_an_image_past_the_limit_is_refused_before_training(side, open_images, recwarn):
    file = open_images().file(3)
    Image.new("1", (side, side)).save(file, "PNG")
    with pytest.raises(UserError, match=f"{file.name} has more than the limit of 25,000,000 pixels"):
        open_images().build_cache()


def test_the_cache_is_built_once_and_changes_nothing(open_images, decoded):
    open_images().build_cache()
    decoded.clear()
    images = open_images()
    images.build_cache()
    assert_equals_files(images)
    assert decoded == []
    assert len(pickle.dumps(images)) < images.cache.stat().st_size / 10


def test_a_change_is_noticed_even_at_the_same_size_and_time(open_images, decoded):
    file = open_images().file(2)
    Image.new("RGB", (8, 8), "red").save(file, "BMP")
    open_images().build_cache()
    before = file.stat()
    Image.new("RGB", (8, 8), "blue").save(file, "BMP")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_equals_files(open_images())
    decoded.clear()
    open_images().build_cache()
    assert_equals_files(open_images())
    assert decoded == [file]


def test_a_build_cut_between_pixels_and_stamps_goes_on(open_images, decoded, monkeypatch):
    monkeypatch.setattr(module, "CHUNK", 10)
    syncs, first = iter([None, None]), open_images()
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(os, "fsync", lambda _: next(syncs))
        first.build_cache()
    assert_equals_files(open_images())
    decoded.clear()
    images = open_images()
    images.build_cache()
    assert_equals_files(images)
    assert len(decoded) == len(images) - 20


@pytest.mark.parametrize("start", [0, 4096, -4096])
def test_zeroed_blocks_in_the_cache_change_nothing_and_are_filled_again(start, open_images, decoded, caplog):
    open_images().build_cache()
    cache = open_images().cache
    whole = cache.read_bytes()
    with cache.open("r+b") as file:
        file.seek(start % len(whole))
        file.write(bytes(512))
    assert_equals_files(open_images())
    assert ("is damaged" in caplog.text) == (start != 0)  # without its label, an image is just not cached
    open_images().build_cache()
    assert cache.read_bytes() == whole


@pytest.mark.parametrize("size", [(5, 3), (48, 16)])
def test_any_flipped_bit_changes_the_checksum(size):
    pixels = np.random.default_rng(0).integers(256, size=(3, *size), dtype=np.uint8)
    sums = {
        module._checksum(pixels ^ flip.reshape(pixels.shape)) for flip in np.eye(pixels.size, dtype=np.uint8)
    }
    assert module._checksum(pixels) not in sums


def test_a_copy_of_the_data_shares_the_cache(open_images, folder, decoded, tmp_path):
    images = open_images()
    images.build_cache()
    decoded.clear()
    copy = Images(shutil.copytree(folder / "imgs", tmp_path / "node"), images.paths, SIZE, tmp_path / "cache")
    copy.build_cache()
    assert_equals_files(copy)
    assert decoded == [] and copy.cache == images.cache


def test_a_cache_that_another_copy_rewrites_meanwhile_changes_nothing(open_images, folder, tmp_path):
    images = open_images()
    images.build_cache()
    assert_equals_files(images)
    other = shutil.copytree(folder / "imgs", tmp_path / "edited")
    Image.new("RGB", (8, 8), "red").save(other / images.paths[3], "BMP")
    Images(other, images.paths, SIZE, tmp_path / "cache").build_cache()
    assert_equals_files(images)


def test_files_are_read_for_their_digests_only_once(open_images, monkeypatch, tmp_path):
    contents = open_images().contents
    with monkeypatch.context() as patch:
        patch.delattr(module.hashlib, "file_digest")
        assert np.array_equal(open_images().contents, contents)
    (memo,) = (tmp_path / "cache").glob("digests-*.npz")
    memo.write_bytes(memo.read_bytes()[:300] + bytes(64) + memo.read_bytes()[364:])
    assert np.array_equal(open_images().contents, contents)


def test_a_truncated_cache_is_built_again(open_images):
    images = open_images()
    images.build_cache()
    os.truncate(images.cache, images.cache.stat().st_size // 2)
    assert_equals_files(open_images())
    open_images().build_cache()
    assert_equals_files(open_images())


def test_a_truncated_image_fails_only_its_own_row_until_mended(open_images, caplog):
    file = open_images().file(1)
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    images = open_images()
    images.build_cache()
    assert file.name in caplog.text
    assert images[0].shape == (3, *SIZE)
    with pytest.raises(UserError, match=file.name):
        images[1]
    file.write_bytes(whole)
    assert_equals_files(open_images())


def test_the_cache_steps_aside_on_a_small_disk(open_images, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    images = open_images()
    images.build_cache()
    assert "the disk has 0.1 GB" in caplog.text
    assert not images.cache.exists()
    assert_equals_files(images)
