"""`samestep.fit` against `trainer.fit`, over the documented forms of a DataLoader."""

from collections import Counter

import pytest
import torch
from harness import on_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from toy import forms, scripts, stateful

import samestep
from samestep.system.devices.ranks import Ranks

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLERS = ["sequential", "random", "subset", "weighted", "list", "text keys", "pairs"]
SAMPLERS += ["distributed", "distributed, dropping", "distributed subclass", "timm"]
FORMS = st.fixed_dictionaries(
    {
        "size": st.integers(8, 13),
        "batch_size": st.integers(1, 3),
        "drop_last": st.booleans(),
        "structure": st.sampled_from(["tensor", "tuple", "dict"]),
        "sampler": st.sampled_from(SAMPLERS),
        "batching": st.sampled_from(["batch_size", "batch_sampler", "none", "batches as keys"]),
        "collates": st.booleans(),
        "in_batches": st.booleans(),
    }
).filter(
    lambda form: not (form["batching"] == "batches as keys" and form["sampler"] in ("text keys", "pairs"))
)


def assert_alike(form, ours, stock):
    assert ours[:2] == stock[:2], form
    ranks = len(ours[2])
    if form["sampler"] in ("timm", "distributed subclass") and form["batching"] != "batches as keys":
        assert ours[2] == stock[2], form
    for epoch in range(2):
        own, theirs = (
            [index for rank in each[2] for batch in rank[epoch] for index in batch] for each in (ours, stock)
        )
        # Lightning repeats a sample to give all ranks as many. Which ones a dropped batch holds is chance.
        repeats = (ranks - 1) * (form["batch_size"] if form["batching"] == "batches as keys" else 1)
        assert abs(len(own) - len(theirs)) <= repeats, form
        if ranks == 1 and form["sampler"] in ("sequential", "list", "text keys", "pairs"):
            assert own == theirs, form
        elif epoch and form["sampler"] == "timm" and form["batching"] == "batches as keys":
            continue  # Lightning does not tell a sampler that lies so deep of the epoch, and so repeats the first
        elif not (form["drop_last"] or "dropping" in form["sampler"]):
            assert set(own) == set(theirs) and (ranks > 1 or Counter(own) == Counter(theirs)), form


@pytest.mark.slow
@settings(max_examples=60)
@given(FORMS)
def test_any_form_gives_what_it_does_in_lightning(form):
    assert_alike(form, *forms.fit_both([form])[0])


@pytest.mark.parametrize("count", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_so_it_does_on_two_ranks(count):
    drawn = []
    settings(max_examples=count)(given(FORMS)(lambda form: drawn.append(form)))()
    for form, (ours, stock) in zip(drawn, on_ranks(2, forms.fit_both, drawn), strict=True):
        assert_alike(form, ours, stock)


def fit(loader, folder, model=None, **options):
    model = model or forms.Noting()
    samestep.fit(scripts.trainer_for(model, **options), model, loader, folder=folder)
    return model


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_are_started_as_the_loader_says(context, tmp_path, monkeypatch):
    monkeypatch.setattr(forms.Marked, "inherited", 1)
    loader = data.DataLoader(
        forms.Marked(), 1, num_workers=1, worker_init_fn=forms.mark, multiprocessing_context=context
    )
    assert fit(loader, tmp_path, max_epochs=1).epochs == [[[5, int(context == "fork")]] * 2]


def test_hooks_find_the_loaders_as_they_were_passed(tmp_path):
    class Looking(forms.Noting):
        def training_step(self, batch, batch_idx):
            assert self.trainer.train_dataloader["b"].dataset == range(4)
            return self.weight * 1

    assert (
        fit(
            {"a": data.DataLoader(range(2)), "b": data.DataLoader(range(4))}, tmp_path / "a", Looking()
        ).global_step
        == 8
    )
    loader = data.DataLoader(range(6), 2, shuffle=True)
    seen = fit(loader, tmp_path / "b").trainer.train_dataloader
    assert (seen.dataset, seen.batch_size, seen.sampler, len(seen)) == (range(6), 2, loader.sampler, 3)


def test_a_sampler_needs_no_length_but_an_end(tmp_path, monkeypatch):
    class Shrinking:
        left = 7

        def __iter__(self):
            self.left -= 2
            return iter(range(self.left))

    assert fit(data.DataLoader(range(9), 2, sampler=Shrinking()), tmp_path).epochs == [
        [[0, 1], [2, 3], [4]],
        [[0, 1], [2]],
    ]
    monkeypatch.setattr("samestep.data.torch_samplers.MOST_WITHOUT_LENGTH", 4)
    with pytest.raises(samestep.UserError, match="Shrinking has no __len__, and yields more than 4"):
        fit(data.DataLoader(range(9), 2, sampler=Shrinking()), tmp_path / "endless")


@pytest.mark.parametrize("virtual_devices", [None, 2])
def test_a_collate_function_may_drop_samples_and_batches(virtual_devices, tmp_path):
    def collate(samples):
        kept = [each for each in samples if each is not None]
        return torch.tensor(kept) if kept else None

    model, loader = forms.Noting(), data.DataLoader([0, None, None, None, 4, 5], 2, collate_fn=collate)
    samestep.fit(scripts.trainer_for(model), model, loader, folder=tmp_path, virtual_devices=virtual_devices)
    assert (
        model.epochs == [[[0], [4], [5]] if virtual_devices else [[0], [4, 5]]] * 2
    )  # a short batch is shared


def test_overfitting_repeats_the_first_batches(tmp_path):
    first, second = fit(data.DataLoader(range(20), 2, shuffle=True), tmp_path, overfit_batches=2).epochs
    assert first == second and len(first) == 2


@pytest.mark.slow
def test_a_sampler_that_shards_resumes_and_moves(tmp_path):
    assert on_ranks(2, stateful.fit_with, stateful.Repeating, tmp_path, "train after 4", {}) == 143
    reference = on_ranks(2, stateful.fit_with, stateful.Repeating, None, None, {})
    for name, value in stateful.fit(stateful.Repeating, tmp_path)["weights"].items():
        torch.testing.assert_close(value, reference["weights"][name], rtol=0, atol=1e-8)


def _rows_of_a_sharding_sampler(folder):
    from timm.data.distributed_sampler import RepeatAugSampler

    seen, model = [], scripts.Quiet()
    model.on_train_batch_start = lambda batch, _: seen.append(len(batch[0]))
    loader = data.DataLoader(rows := scripts.points(256), 8, sampler=RepeatAugSampler(rows))
    samestep.fit(scripts.trainer_for(model, max_epochs=1, limit_val_batches=0), model, loader, folder=folder)
    return sum(Ranks.world().all_gather(sum(seen)))


@pytest.mark.slow
def test_a_sampler_that_shards_is_not_cut_again(tmp_path):
    pytest.importorskip("timm")
    assert on_ranks(2, _rows_of_a_sharding_sampler, tmp_path) == 256
