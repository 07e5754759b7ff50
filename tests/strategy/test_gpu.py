"""What only a real GPU can show. Whole runs are in tests/devices/."""

import pytest
import torch
from toy import scripts

import samestep
from samestep.system.devices.noise import random_bits
from samestep.system.devices.rows import Rows

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")


def test_noise_is_that_of_the_cpu_and_costs_what_the_own_rows_do():
    shape = torch.Size([3, 50, 70])
    on_cpu, on_gpu = (random_bits(1, shape, torch.device(device), {0: 5}) for device in ("cpu", "cuda"))
    assert torch.equal(on_cpu, on_gpu.cpu())
    with Rows((), 10**14, 10**14 + 2, 10**15):
        assert samestep.randn_like(torch.zeros(2, 1000, device="cuda")).std().item() == pytest.approx(
            1, abs=0.1
        )


def test_running_out_of_memory_names_the_key():
    class Greedy(scripts.Quiet):
        def loss(self, x, y):
            return torch.empty(2**40, device=x.device)

    with pytest.raises(samestep.errors.RunError, match="virtual_devices=2"):
        scripts.fit(Greedy, None, accelerator="cuda")
