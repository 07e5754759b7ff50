import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

from samestep.system.devices.rows import Rows
from samestep.tasks.retrieval.data import read
from samestep.tasks.retrieval.images import decode
from samestep.tasks.retrieval.transforms import ERASE_ATTEMPTS, MEAN, STD, erase, flip_and_shift, normalize

GREY_LEVEL = 1 / 255 / min(STD)
DRAWS = 3000


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's two-sample test, at the level 0.001."""
    values = np.union1d(ours, theirs)
    a, b = (np.searchsorted(np.sort(x), values, "right") / len(x) for x in (ours, theirs))
    assert np.abs(a - b).max() < 1.95 * np.sqrt(1 / len(ours) + 1 / len(theirs))


@pytest.mark.parametrize("source", [(128, 64), (384, 128), (700, 301), (500, 90), (1, 1)])
@pytest.mark.parametrize("size", [(384, 128), (42, 14), (21, 7)])
def test_evaluation_pixels_are_torchvisions_to_one_grey_level(source, size, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*source, 3), dtype=np.uint8))
    image.save(tmp_path / "a.png")
    recipe = transforms.Compose(
        [transforms.Resize(size), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    )
    ours = normalize(torch.from_numpy(decode(tmp_path / "a.png", size))[None], torch.float32)[0]
    torch.testing.assert_close(ours, recipe(image), rtol=0, atol=GREY_LEVEL + 1e-6)
    # Pillow may run its two passes in the other order. That moves roundings, but not the mean.
    assert abs((ours - recipe(image)).mean()) < GREY_LEVEL / 20


@pytest.mark.parametrize("width", [24, 21])
def test_each_flip_and_crop_is_torchvisions_and_equally_likely(width):
    image = np.random.default_rng(0).integers(1, 256, (3, 30, width), dtype=np.uint8)
    choices = np.array(list(np.ndindex(2, 21, 21)))
    for within_cell in (1e-9, 1 - 1e-9):
        uniform = (choices + within_cell) / [2, 21, 21]
        ours = flip_and_shift([image] * len(choices), (30, width), uniform, border=10)
        for out, (keep, top, left) in zip(ours, choices.tolist(), strict=True):
            theirs = torch.from_numpy(image) if keep else functional.hflip(torch.from_numpy(image))
            assert np.array_equal(out, functional.crop(functional.pad(theirs, [10]), top, left, 30, width))


def test_erasing_has_torchvisions_distribution_and_colour():
    def boxes(erased):
        rows, columns = erased.any(axis=2), erased.any(axis=1)
        found = np.stack([rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1), erased.sum((1, 2))])
        return found[:, rows.any(axis=1)]

    torch.manual_seed(0)
    eraser = transforms.RandomErasing(scale=(0.02, 0.4), value=MEAN)
    theirs = boxes(np.stack([eraser(torch.zeros(3, 96, 32))[0].numpy() > 0 for _ in range(DRAWS)]))
    images = np.zeros((DRAWS, 3, 96, 32), np.uint8)
    erase(images, np.random.default_rng(0).random((DRAWS, 3 + 2 * ERASE_ATTEMPTS)))
    ours = boxes(images[:, 0] > 0)
    assert ours.shape[1] / DRAWS == pytest.approx(0.5, abs=0.03)
    for a, b in zip(ours, theirs, strict=True):
        assert_same_distribution(a, b)
    colour = normalize(torch.from_numpy(images[:20]), torch.float32).amax(dim=(0, 2, 3))
    assert colour.tolist() == pytest.approx(MEAN, abs=0.005)


def test_without_augmentation_images_are_only_flipped(drawn_folder):
    train = read(str(drawn_folder), augment=False).train
    batch = train.load_batch(np.zeros(40, int), Rows((0,), 0, 40, 40))["images"].numpy()
    plain = train.images[0]
    assert {image.tobytes() for image in batch} == {plain.tobytes(), plain[..., ::-1].tobytes()}


def test_a_row_is_the_same_whatever_it_is_loaded_with(drawn_folder):
    train, indices = read(str(drawn_folder)).train, np.arange(0, 60, 5)
    whole = train.load_batch(indices, Rows((0,), 0, 12, 12))
    part = train.load_batch(indices[5:9], Rows((0,), 5, 9, 12))
    torch.testing.assert_close(part, {name: values[5:9] for name, values in whole.items()}, rtol=0, atol=0)
