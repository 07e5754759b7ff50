"""What only runs differently on many ranks."""

import pytest
import torch
from harness import assert_identical, on_ranks
from toy import collectives
from toy.large import TASK

from samestep.system.devices.ordered_sum import Subtree, push, push_rows, total_of


@pytest.mark.parametrize(("count", "size", "cut"), [(1024, 1, 0), (1000, 4, 333), (7, 2, 3), (1, 1, 1)])
def test_rows_are_added_in_the_order_of_single_pushes(count, size, cut):
    rows, singly, together = torch.randn(count, 50, generator=torch.Generator().manual_seed(0)), [], []
    for number, row in enumerate(rows):
        push(singly, Subtree(number * size, size, [row.clone()]))
    push_rows(together, 0, size, rows[:cut])
    push_rows(together, cut * size, size, rows[cut:])
    assert torch.equal(*total_of(singly), *total_of(together))


def test_doubling_tells_every_rank_everything():
    expected = [
        [[1, 2, 3], ["", "x", "xx"], [f"{other} to {rank}" + "!" * rank for other in range(3)]]
        for rank in range(3)
    ]
    assert on_ranks(3, collectives.exchange_by_doubling) == expected


@pytest.mark.slow
def test_a_dozen_ranks_give_one_devices_bits(train, tmp_path):
    settings = (*TASK, "model._target_=toy.large.Gathering", "virtual_devices=24", "loader.batch_size=24")
    settings += ("dataset.size=61", "optimizer.fused=false", "resume.every_n_steps=1", "loader.num_workers=0")
    folder = tmp_path / "run"
    train(*settings, "trainer.devices=12", dir=folder, stop_at="train after 1")
    train(*settings, "trainer.devices=10", dir=folder, stop_at="train after 3", how="SIGKILL")
    assert_identical(train(*settings, "trainer=fsdp", "trainer.devices=11", dir=folder), train(*settings))
