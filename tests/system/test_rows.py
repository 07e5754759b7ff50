"""`mean` and noise on a device's rows."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import samestep
from samestep.system.devices.noise import random_bits
from samestep.system.devices.rows import Rows
from samestep.system.devices.seeding import reseed


def test_mean_divides_by_the_counts():
    values, counts = torch.tensor([[1.0, 2], [3, 6]]), torch.tensor([1, 2])
    assert samestep.mean(values) == 3
    assert samestep.mean(values, counts) == 4
    assert samestep.mean(values * 0, counts * 0) == 0


@pytest.mark.parametrize("mask", [[True, True, False], [1, 1, 0], [1.0, 1.0, 0.0]])
def test_mean_leaves_out_what_a_mask_does(mask):
    assert samestep.mean([1, 1, 100], mask=mask) == 1
    values = torch.tensor([1, 1, torch.nan], requires_grad=True)
    (mean := samestep.mean(values, torch.tensor(mask))).backward()
    assert mean == 1 and values.grad.tolist() == [0.5, 0.5, 0]
    assert samestep.mean(torch.tensor([[1.0, 3], [1, 3], [9, 9]]), mask=torch.tensor(mask)) == 2


def test_a_mask_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"values are \[3, 2\] and the mask is \[2\]"):
        samestep.mean(torch.ones(3, 2), mask=torch.ones(2))


def drawn(values, start=0, total=None, count=None):
    """Two draws for the rows from `start` on, with generators that differ by device."""
    reseed(start)
    count = count or len(values)
    with Rows((), start, start + count, total or count):
        return torch.stack([samestep.rand_like(values), samestep.rand_like(values)], dim=-1)


def test_noise_belongs_to_global_rows():
    whole = drawn(torch.ones(7, 101, 103))
    assert len(whole.movedim(-1, 0).flatten(0, 2).unique(dim=0)) == 2 * 7 * 101
    parts = [drawn(torch.ones(count, 101, 103), start, 7) for start, count in ((0, 3), (3, 1), (4, 3))]
    assert torch.equal(torch.cat(parts), whole)


@given(st.integers(0, 3), st.integers(2, 3), st.integers(4, 10))
def test_padding_moves_no_noise(start, count, length):
    rows = slice(start, start + count)

    def own(*shape):
        return drawn(torch.ones(shape), start, 6, count)

    assert torch.equal(own(count, length, 5), drawn(torch.ones(6, 11, 5))[rows, :length])
    assert torch.equal(own(count, 5, length), drawn(torch.ones(6, 5, 11))[rows, :, :length])
    attention = drawn(torch.ones(6, 2, 11, 11))[rows, :, :length, :length]
    assert torch.equal(own(count, 2, length, length), attention)
    assert torch.equal(own(length, count, 5), drawn(torch.ones(11, 6, 5), count=6)[:length, rows])
    flattened = drawn(torch.ones(6 * 11, 5), count=6).view(6, 11, 5, 2)[rows, :length]
    assert torch.equal(own(count * length, 5), flattened.flatten(0, 1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_noise_repeats_under_activation_checkpointing(reentrant):
    values, first = torch.ones(4, 50, requires_grad=True), Rows(("a",), 4, 8, 12)
    with first:
        output = checkpoint(lambda x: x * samestep.rand_like(x), values, use_reentrant=reentrant)
        with Rows(("another source",), 0, 2, 6, scope=first.scope):
            output.sum().backward()
    assert torch.equal(values.grad, output)


def test_noise_costs_what_the_devices_own_rows_do():
    with Rows((), 10**14, 10**14 + 2, 10**15):
        assert samestep.randn_like(torch.zeros(2, 1000)).std() == pytest.approx(1, abs=0.1)


def test_noise_has_its_distribution():
    with Rows((), 0, 100, 100):
        uniform, normal = (
            draw(torch.zeros(100, 100, 100)) for draw in (samestep.rand_like, samestep.randn_like)
        )
        assert samestep.rand_like(torch.zeros(100, 1000, dtype=torch.bfloat16)).max() < 1
    quantiles = (torch.arange(10**6) + 0.5) / 10**6
    for values in (uniform, torch.special.ndtr(normal)):  # Kolmogorov's test, at one in a thousand
        assert (values.flatten().sort().values - quantiles).abs().max() < 1.95e-3


def test_masks_show_no_trace_of_being_products():
    """A mask made by adding or xor-ing its axes' numbers would fail this: its corners have an even parity."""
    signs = random_bits(0, torch.Size([1000, 1000]), torch.device("cpu"), {}).sign().double().numpy()
    corners = signs[::2, ::2] * signs[1::2, ::2] * signs[::2, 1::2] * signs[1::2, 1::2]
    assert abs(corners.mean()) < 4 / 500
    for lines in (signs, signs.T):
        correlations = (lines @ lines.T)[np.triu_indices(1000, 1)] / 1000**0.5
        assert correlations.std() == pytest.approx(1, abs=0.01) and np.abs(correlations).max() < 6
