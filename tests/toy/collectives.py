"""What each rank does in the tests of `Ranks`."""

import numpy as np
import torch

from samestep.system.devices import ranks as ranks_module
from samestep.system.devices.ranks import Ranks


def exchange_by_doubling():
    ranks_module.MOST_IN_A_RING = 1
    ranks = Ranks.world()
    highest = ranks.all_reduce_max(np.eye(3, dtype=np.int64)[ranks.rank] * (ranks.rank + 1))
    received = ranks.all_to_all([f"{ranks.rank} to {other}" + "!" * other for other in range(3)])
    return ranks.gather([highest.tolist(), ranks.all_gather("x" * ranks.rank), received])


def compare_a_broadcast():
    ranks, large = Ranks.world(), torch.arange(2**16).reshape(256, 256)
    tensors = {"large": large, "odd": [large.T, large.bfloat16(), large > 9, large[0, 0]]}
    received = ranks.broadcast(tensors if ranks.rank == 0 else None)
    torch.testing.assert_close(received, tensors, rtol=0, atol=0, check_stride=True)
    return ranks.all_gather(ranks.rank)
