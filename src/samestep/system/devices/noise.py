"""Random bits that follow from a seed and each element's place, whatever the size of the tensor around it."""

import numpy as np
import torch
from torch import Tensor


def random_bits(seed: int, shape: torch.Size, device: torch.device, offsets: dict[int, int]) -> Tensor:
    """Uniform odd int32 numbers. `offsets` says where on an axis the tensor begins within a larger one.

    Each axis has a sequence of random odd numbers, and an element is the product of those at its indices,
    modulo 2 ** 32. That is tabulation hashing: any three elements are independent. So padding changes no element,
    the cost follows the elements asked for, and a CPU and a GPU get the same numbers.
    """
    sequences = []
    for axis, size in enumerate(shape or (1,)):
        stream = np.random.PCG64(seed).advance((axis << 64) + offsets.get(axis, 0))
        sequences.append((stream.random_raw(size) >> 32).astype(np.uint32) | 1)
    joined = torch.from_numpy(np.concatenate(sequences).view(np.int32)).to(device, non_blocking=True)
    bits, *later = joined.split([len(sequence) for sequence in sequences])
    for sequence in later:
        bits = bits[..., None] * sequence
    return bits.reshape(shape)
