"""IRRA's torchvision recipe, a batch at a time and in uint8. Images are [rows, 3, height, width]."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

MEAN = (0.48145466, 0.4578275, 0.40821073)
STD = (0.26862954, 0.26130258, 0.27577711)
# IRRA erases with MEAN after normalising. This is the nearest colour before normalising.
ERASED = np.rint(255 * (np.multiply(MEAN, STD) + MEAN)).astype(np.uint8)[:, None, None]
ERASE_ATTEMPTS = 10


def flip_and_shift(
    images: Iterable[np.ndarray], size: tuple[int, int], uniform: np.ndarray, border: int
) -> np.ndarray:
    """Flip half of the images, add a black border and crop at random, in one copy. `uniform` is [rows, 3]."""
    height, width = size
    flips = uniform[:, 0] < 0.5
    shifts = (uniform[:, 1:] * (2 * border + 1)).astype(int) - border
    batch = np.zeros((len(uniform), 3, height, width), np.uint8)
    for out, image, flip, (y, x) in zip(batch, images, flips, shifts.tolist(), strict=True):
        source = _mirrored(image) if flip else image
        out[:, _window(-y, height), _window(-x, width)] = source[:, _window(y, height), _window(x, width)]
    return batch


def _mirrored(image: np.ndarray) -> np.ndarray:
    if image.shape[-1] % 8:
        return image[..., ::-1]
    # Eight pixels at a time, at twice the speed: reverse the words, then the bytes in each.
    return image.view(">u8")[..., ::-1].astype("<u8").view(np.uint8)


def _window(shift: int, size: int) -> slice:
    return slice(max(shift, 0), size + min(shift, 0))


def erase(images: np.ndarray, uniform: np.ndarray) -> None:
    """Paint over 2 to 40 % of half of the images, in place. `uniform` is [rows, 3 + 2 * ERASE_ATTEMPTS]."""
    height, width = images.shape[-2:]
    area = height * width * (0.02 + 0.38 * uniform[:, 3::2])
    aspect = 0.3 * (3.3 / 0.3) ** uniform[:, 4::2]
    heights, widths = np.rint(np.sqrt([area * aspect, area / aspect])).astype(int)
    fits = (heights < height) & (widths < width)
    for row in np.flatnonzero((uniform[:, 0] < 0.5) & fits.any(axis=1)):
        attempt = fits[row].argmax()
        h, w = heights[row, attempt], widths[row, attempt]
        top, left = int(uniform[row, 1] * (height - h + 1)), int(uniform[row, 2] * (width - w + 1))
        images[row, :, top : top + h, left : left + w] = ERASED


def normalize(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Runs on the model's device, so that a quarter of the bytes travel there."""
    if not images.is_cpu or torch.compiler.is_compiling():
        channels = zip(images.to(dtype).unbind(dim=1), MEAN, STD, strict=True)
        return torch.stack([(channel - 255 * mean) / (255 * std) for channel, mean, std in channels], dim=1)
    # On a CPU, memory is the cost: NumPy asks for huge pages, and a small block stays in the cache.
    memory = torch.from_numpy(np.empty(images.numel() * dtype.itemsize, np.uint8))
    normalized = memory.view(dtype).view(images.shape)
    block = max(1, 2**19 // images[0].numel())
    for out, pixels in zip(normalized.split(block), images.split(block), strict=True):
        for channel, mean, std in zip(out.copy_(pixels).unbind(dim=1), MEAN, STD, strict=True):
            torch.add(channel.new_full((), -mean / std), channel, alpha=1 / (255 * std), out=channel)
    return normalized
