"""Random numbers that follow from a key, such as (seed, epoch, batch). So a resume needs no saved state."""

import hashlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Key = tuple[int | str, ...]


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed. Hashing keeps (1, 2) apart from (2, 1) and (1, 2, 0), as `seed + epoch` would not."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*key: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive_seed(*key)))


def reseed(*key: int | str) -> None:
    """Seed the global generators of Python, NumPy and torch, so that a user's own random numbers repeat."""
    seed = derive_seed(*key)
    seed_python_and_numpy(seed)
    seed_torch(seed)


def seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_torch(seed: int) -> None:
    # Seeding CUDA before it is in use queues a stack trace per call, and a loader worker may not touch it.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif torch.backends.mps.is_built() and torch.utils.data.get_worker_info() is None:
        torch.mps.manual_seed(seed)


def seed_generator(generator: Any, seed: int) -> None:
    """Any one of Python, NumPy or torch, in place."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)


def torch_states() -> list[torch.Tensor]:
    """The states of torch's global generators. Two are equal only if nothing was drawn in between."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def generator_states() -> Callable[[], None]:
    """A function that puts all global generators back as they are now."""
    pythons, numpys, (of_cpu, *of_gpu) = random.getstate(), np.random.get_state(), torch_states()

    def restore() -> None:
        random.setstate(pythons)
        np.random.set_state(numpys)
        torch.set_rng_state(of_cpu)
        if of_gpu:
            torch.cuda.set_rng_state(of_gpu[0])

    return restore
