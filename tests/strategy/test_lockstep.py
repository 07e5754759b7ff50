"""Code that was written for DDP computes on virtual devices what it does there, and the same bits on any ranks."""

import logging
import threading
import traceback
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torchmetrics
from harness import on_ranks
from pytorch_lightning.utilities import rank_zero_only
from strategy.test_mathematics import EXACT, assert_same_weights
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from toy import ddp, scripts

import samestep
from samestep.errors import UserError
from samestep.strategy import recompute

KINDS = [
    *ddp.AS_UNDER_DDP,
    *ddp.WITH_OWN_LOADERS,
    ddp.Synchronised,
    ddp.WithSyncLayer,
    ddp.Lazy,
    ddp.PlainBackward,
    ddp.Caching,
]
CASES = {kind: (kind, {"virtual_devices": 4, "size": 36}) for kind in KINDS}
CASES["uneven shares"] = (ddp.Clip, {"virtual_devices": 4, "size": 43})
CASES["fewer rows than devices"] = (ddp.Clip, {"virtual_devices": 4, "size": 38})
CASES["a new collective, with uneven turns"] = (ddp.Sometimes, {"virtual_devices": 9, "size": 108})
CASES["autocast"] = (ddp.Clip, {"virtual_devices": 4, "size": 36, "precision": "bf16-mixed"})
CASES["ranks that idle"] = (ddp.Gan, {"virtual_devices": 2, "size": 36})
CASES["ranks that idle in a gather"] = (ddp.Clip, {"virtual_devices": 2, "size": 36})


def name_of(kind):
    return kind.__name__


@cache
def stock():
    return on_ranks(4, ddp.fit_each_stock, ddp.AS_UNDER_DDP + ddp.WITH_OWN_LOADERS)


@cache
def on_one():
    return scripts.fit_each(CASES)


def test_four_turns_give_the_weights_of_stock_ddp():
    for kind, weights in stock().items():
        assert_same_weights(
            scripts.fit(kind, 4, size=36, limit_val_batches=0, **EXACT)["weights"], weights, kind
        )


@pytest.mark.parametrize("kind", [ddp.Synchronised, ddp.WithSyncLayer, ddp.PlainBackward], ids=name_of)
def test_what_stock_ddp_cannot_do_here_is_that_of_the_whole_batch(kind):
    alike = kind if kind is ddp.PlainBackward else scripts.Normalised
    whole = scripts.fit(alike, 1, batch_size=12, size=43, **EXACT)
    assert_same_weights(scripts.fit(kind, 4, size=43, **EXACT)["weights"], whole["weights"])


@pytest.mark.slow
def test_two_ranks_give_the_bits_of_one():
    cases = {kind: CASES[kind] for kind in (ddp.Moco, ddp.Gan, ddp.Bookkeeping)}
    assert on_ranks(2, scripts.fit_each, cases) == scripts.fit_each(cases)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_any_ranks_give_the_same_bits(ranks):
    for name, result in on_ranks(ranks, scripts.fit_each, CASES).items():
        assert result == on_one()[name], name


@pytest.mark.slow
def test_also_when_killed_and_moved(tmp_path):
    kinds = [ddp.Clip, ddp.Dino, ddp.Swav, ddp.Moco, ddp.Synchronised, ddp.Gan, ddp.ScaledRate, ddp.Truncated]
    kinds += [ddp.Averaging, ddp.Lazy, ddp.OwnSampler, ddp.OwnPart]
    for ranks, batches in ((4, 1), (1, 2), (3, 4)):
        on_ranks(ranks, scripts.die_in_each, kinds, tmp_path, batches)
    cases = {
        kind: (kind, {"virtual_devices": None, "size": 36, "folder": tmp_path / kind.__name__})
        for kind in kinds
    }
    for kind, result in on_ranks(2, scripts.fit_each, cases).items():
        assert result["hash"] == on_one()[kind]["hash"], kind


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        ddp.Clip,
        ddp.Moco,
        ddp.Swav,
        ddp.Synchronised,
        ddp.Distilling,
        scripts.Chained,
        scripts.StatefulGathering,
    ],
    ids=name_of,
)
def test_dropping_activations_changes_no_bit(kind, monkeypatch, caplog):
    kept = scripts.fit(kind, 4, size=36)
    monkeypatch.setattr(recompute, "is_short", lambda *_: True)
    with caplog.at_level(logging.INFO, "samestep"):
        assert scripts.fit(kind, 4, size=36) == kept
    assert caplog.text.count("computes its activations again") == 1


@pytest.mark.slow
def test_running_out_of_memory_while_others_wait_drops_them():
    class Tight(ddp.Clip):
        def loss(self, x, y):
            if self.training and self.global_rank == 2 and not calls:
                calls.append(self.global_step)
                raise torch.OutOfMemoryError
            return super().loss(x, y)

    calls = []
    assert scripts.fit(Tight, 4, size=36) == scripts.fit(ddp.Clip, 4, size=36) and calls == [0]


def test_a_turn_that_cannot_be_repeated_is_refused_when_it_must_be(monkeypatch):
    generator = torch.Generator()

    class Private(scripts.GlobalContrast):
        def loss(self, x, y):
            return super().loss(x + torch.randn(x.shape, generator=generator), y)

    monkeypatch.setattr(recompute, "is_short", lambda *_: True)
    with pytest.raises(UserError, match=r"gave another value to samestep.gather at .*scripts.py"):
        scripts.fit(Private, 2)


class Parting(scripts.Quiet):
    def loss(self, x, y):
        if self.global_rank == 1:
            dist.barrier()
        else:
            dist.all_reduce(x)
        return super().loss(x, y)


class Leaving(scripts.Quiet):
    def loss(self, x, y):
        return super().loss(x, y) + (samestep.mean(x) if self.global_rank else 0)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_devices_that_go_different_ways_are_told_both_lines(ranks):
    line = Parting.loss.__code__.co_firstlineno
    with pytest.raises(
        UserError, match=rf"all_reduce at \S+py:{line + 4}, and device 1 barrier at \S+py:{line + 2}"
    ):
        on_ranks(ranks, scripts.fit, Parting, 2)
    with pytest.raises(
        UserError, match=r"the end of the step, and device 1 samestep.mean at \S+test_lockstep.py"
    ):
        on_ranks(ranks, scripts.fit, Leaving, 2)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_exception_in_one_turn_ends_all_with_its_own_traceback(where):
    def fail(*_):
        raise KeyError("of the third")

    class Failing(ddp.Clip):
        def loss(self, x, y):
            try:
                loss = super().loss(x.requires_grad_(), y)
                if self.global_rank == 2:
                    fail() if where == "forward" else x.register_hook(fail)
                return loss + samestep.mean(x)
            finally:
                left.append(1)

    left, threads = [], threading.active_count()
    with pytest.raises(KeyError, match="of the third") as caught:
        scripts.fit(Failing, 4, size=36, num_sanity_val_steps=0)
    assert traceback.extract_tb(caught.tb)[-1].name == "fail" and len(left) == 4
    assert threading.active_count() == threads and not dist.is_initialized()


def test_a_turn_that_never_waits_needs_no_thread():
    class Noting(scripts.Quiet):
        def loss(self, x, y):
            threads.add(threading.current_thread())
            return super().loss(x, y)

    threads = set()
    scripts.fit(Noting, 4)
    assert threads == {threading.main_thread()}


@pytest.mark.slow
def test_each_turn_has_the_precision_and_the_mode_of_its_step():
    class Looking(ddp.Clip):
        def loss(self, x, y):
            loss = super().loss(x, y)
            seen.add(
                (
                    self.training,
                    torch.is_grad_enabled(),
                    torch.is_autocast_enabled("cpu"),
                    torch.ones(1).dtype,
                )
            )
            return loss

    for precision, expected in (("bf16-mixed", (True, torch.float32)), (64, (False, torch.float64))):
        seen = set()
        scripts.fit(Looking, 4, size=36, precision=precision)
        assert seen == {(True, True, *expected), (False, False, *expected)}
        assert torch.get_default_dtype() == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ddp.Clip, ddp.Gan], ids=name_of)
def test_the_loss_scaler_skips_the_same_steps_on_any_ranks(kind):
    result = scripts.fit_scaled(kind)
    assert on_ranks(2, scripts.fit_scaled, kind) == result and 1 < result["scale"] < 2**22


@pytest.mark.slow
def test_compiled_code_has_its_own_rank_and_its_collectives():
    class Compiled(ddp.Clip):
        def __init__(self):
            super().__init__()
            self.shifted = compile_it(self.shifted)

        def shifted(self, x):
            dist.all_reduce(total := x.sum(0))
            dist.all_gather_single(everyones := x.new_empty(4 * len(x), 6), x)
            return x + total / dist.get_world_size() + everyones[dist.get_rank()] + self.global_rank

        def loss(self, x, y):
            return super().loss(self.shifted(x), y)

    compile_it = torch.compile
    compiled = scripts.fit(Compiled, 4, size=36, limit_val_batches=0, **EXACT)
    compile_it = lambda function: function  # noqa: E731
    assert_same_weights(
        compiled["weights"], scripts.fit(Compiled, 4, size=36, limit_val_batches=0, **EXACT)["weights"]
    )


def test_a_metric_that_is_computed_in_the_step_covers_all_devices():
    class Measuring(scripts.Quiet):
        def __init__(self):
            super().__init__()
            self.rows, self.others = torchmetrics.SumMetric(), {"latest": torchmetrics.SumMetric()}

        def loss(self, x, y):
            self.others["latest"].reset()
            for metric in (self.rows, self.others["latest"]):
                metric(len(x))
            counts.append([self.rows.compute().item(), self.others["latest"].compute().item()])
            return super().loss(x, y)

    counts = []
    scripts.fit(Measuring, 4, size=30, max_epochs=1)
    assert counts == np.repeat([[12, 12], [24, 12], [30, 6]], 4, axis=0).tolist()


@pytest.mark.parametrize(("kind", "warnings"), [(ddp.Moco, 0), (ddp.ForgetfulMoco, 1), (ddp.Dino, 0)])
def test_a_run_warns_once_of_a_buffer_that_only_the_first_device_fills(kind, warnings, caplog):
    scripts.fit(kind, 4, size=36)
    assert (
        caplog.text.count("changes model.queue in its own way")
        == caplog.text.count("its own way")
        == warnings
    )


def test_a_setup_that_reads_its_rank_is_refused_where_devices_take_turns():
    class Sharding(scripts.Quiet):
        def setup(self, stage):
            self.first = self.trainer.is_global_zero and self.trainer.strategy.broadcast(1)
            self.part = dist.get_rank()

    line = Sharding.setup.__code__.co_firstlineno + 2
    with pytest.raises(UserError, match=rf"reads its rank, at \S+py:{line}"):
        scripts.fit(Sharding, 2)


def test_an_operation_without_a_deterministic_form_is_named():
    class Putting(scripts.Quiet):
        def loss(self, x, y):
            return super().loss(x.put_(y[:1], x[0, :1].clone()), y)

    with pytest.raises(UserError, match=r"no deterministic form of put_.*deterministic=False"):
        scripts.fit(Putting, None)
    assert not torch.are_deterministic_algorithms_enabled()
    scripts.fit(Putting, None, deterministic=False)


class InGroups(scripts.Quiet):
    def setup(self, stage):
        self.everyone, self.kept = dist.new_group([0, 1]), dist.group.WORLD

    def loss(self, x, y):
        dist.all_reduce(total := x.sum(0), group=self.everyone)
        dist.all_reduce(again := x.sum(0), group=self.kept)
        assert torch.equal(total, again) and not torch.equal(total, x.sum(0))
        return super().loss(x, y)


@pytest.mark.slow
def test_a_new_group_works_only_with_a_device_for_each():
    assert on_ranks(2, scripts.fit, InGroups, 2)["weights"] == scripts.fit(scripts.Quiet, 2)["weights"]
    with pytest.raises(UserError, match=r"new_group at \S+test_lockstep.py:\d+ needs a real device for each"):
        scripts.fit(InGroups, 2)


@pytest.mark.slow
def test_a_loader_hook_that_reads_its_rank_for_another_purpose_still_shares_each_batch():
    class Seeding(scripts.Quiet):
        def train_dataloader(self):
            generator = torch.Generator().manual_seed(self.global_rank)
            return DataLoader(scripts.points(38), 3, shuffle=True, generator=generator)

    class InSetup(scripts.Quiet):
        def setup(self, stage):
            self.sampler = DistributedSampler(scripts.points(38))

        def train_dataloader(self):
            return DataLoader(self.sampler.dataset, 3, sampler=self.sampler)

    for kind in (Seeding, InSetup):
        assert scripts.fit(kind, 4, limit_val_batches=0) == scripts.fit(scripts.Quiet, 4, limit_val_batches=0)


def test_a_stream_that_was_made_for_one_rank_is_refused():
    class Part(IterableDataset):
        def __init__(self, rows):
            self.rows = rows

        def __iter__(self):
            return (scripts.points(8)[row] for row in self.rows)

    class Slicing(scripts.Quiet):
        def train_dataloader(self):
            return DataLoader(Part(range(self.global_rank, 8, self.trainer.world_size)), 2)

    with pytest.raises(
        UserError, match=r"A stream was made by code that reads its rank, at \S+test_lockstep.py"
    ):
        scripts.fit(Slicing, 2)


def test_lists_and_dicts_collect_from_all_turns_in_order_also_where_they_wait():
    class Listing(scripts.Quiet):
        def __init__(self):
            super().__init__()
            self.ranks, self.totals = collected, totals

        def loss(self, x, y):
            self.ranks.append(self.global_rank)
            dist.barrier()
            self.totals["rows"] += len(x)
            self.ranks.append(-self.ranks[-1])
            return super().loss(x, y)

    collected, totals = [], {"rows": 0}
    scripts.fit(Listing, 3, size=17, max_epochs=1)
    assert collected == [0, 0, 1, -1, 2, -2] * 2 and totals == {"rows": 17}


@pytest.mark.slow
def test_a_total_that_a_waiting_turn_would_overwrite_is_named(caplog):
    class Adding(scripts.Quiet):
        def __init__(self):
            super().__init__()
            self.totals = {"rows": 0}

        def loss(self, x, y):
            self.totals["rows"] += len(x)
            dist.barrier()
            return super().loss(x, y)

    scripts.fit(Adding, 2)
    assert caplog.text.count("changes model.totals['rows'] before a collective") == 1


class Totalling(scripts.Quiet):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(()))

    def validation_step(self, batch, batch_idx):
        self.rows += len(batch[0])

    def on_validation_epoch_end(self):
        self.log("rows", self.all_gather(self.rows).sum())
        self.rows.zero_()


@pytest.mark.slow
def test_an_evaluation_keeps_each_devices_buffers_and_says_so_where_a_hook_would_miss_some(caplog):
    assert on_ranks(2, scripts.fit, Totalling, 2)["metrics"][-1]["rows"] == "17.0"
    scripts.fit(Totalling, 2)
    assert caplog.text.count("its own model.rows, and on_validation_epoch_end sees only") == 1


class Centring(scripts.Quiet):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))

    @property
    def options(self):
        strategy = pl.strategies.DDPStrategy(broadcast_buffers=False)
        return {"strategy": strategy} if dist.is_initialized() else {}

    def loss(self, x, y):
        self.centre.lerp_(x.mean(0), 0.5)
        return super().loss(x - self.centre, y)


@pytest.mark.slow
def test_buffers_stay_each_devices_own_if_the_strategy_says_so():
    ours = on_ranks(2, scripts.fit_each, {0: (Centring, {"virtual_devices": 2, "size": 36, **EXACT})})[0]
    assert_same_weights(ours["weights"], on_ranks(2, scripts.fit_stock, Centring, 3, 36))


class Writing(scripts.Quiet):
    def setup(self, stage):
        if self.trainer.is_global_zero:
            self.note()

    def loss(self, x, y):
        rank_zero_only(self.note)()
        assert self.trainer.strategy.broadcast("sent" if self.trainer.is_global_zero else None) == "sent"
        return super().loss(x, y)

    def note(self):
        with open(Path(self.trainer.default_root_dir, "notes"), "a") as file:
            file.write("x")


@pytest.mark.slow
def test_a_rank_that_idles_does_not_do_what_is_for_rank_zero(tmp_path):
    options = {"virtual_devices": 2, "size": 12, "max_epochs": 1, "default_root_dir": tmp_path}
    on_ranks(3, scripts.fit_each, {0: (Writing, options)})
    assert (tmp_path / "notes").read_text() == "xxx"


class Growing(scripts.Quiet):
    options = {"reload_dataloaders_every_n_epochs": 1}  # noqa: RUF012

    def train_dataloader(self):
        return DataLoader(scripts.points(24), 3 * 2**self.current_epoch)


@pytest.mark.slow
@pytest.mark.parametrize("batches", [1, 3, 4, 5])
def test_a_batch_size_that_doubles_is_not_taken_for_one_divided_by_the_devices(batches, tmp_path):
    on_ranks(2, scripts.die_in_each, [Growing], tmp_path, batches)
    assert scripts.fit(Growing, None, tmp_path / "Growing")["hash"] == scripts.fit(Growing, 2)["hash"]
