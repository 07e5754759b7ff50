"""The declared hooks of data sets and tasks, and the rows that are current in Lightning's."""

import pytest
import toy
from harness import ROOT
from torchvision.datasets import FakeData

from samestep import Split, Task
from samestep.system.devices import rows
from samestep.system.hooks import warn_of_near_misses


@pytest.mark.parametrize(
    ("cls", "written", "meant"),
    [
        ("Points", "set_epochs", "set_epoch"),
        ("Points", "collate_fn", "collate"),
        ("Points", "load_batches", "load_batch"),
        ("Points", "inmemory", "in_memory"),
        ("Net", "initialise", "initialize"),
        ("Net", "param_groups", "parameter_groups"),
        ("Net", "picture", "pictures"),
    ],
)
def test_a_near_miss_is_warned_of_once(cls, written, meant, train, monkeypatch, caplog):
    monkeypatch.setattr(getattr(toy, cls), written, lambda *_: None, raising=False)
    train("dataset=toy", "trainer.max_steps=1")
    (warning,) = [message for message in caplog.messages if "never uses" in message]
    assert f"{cls}.{written}" in warning and f"`{meant}`" in warning


def test_a_name_beside_its_hook_is_no_near_miss(caplog):
    class Curriculum(FakeData, Split):
        def set_epoch(self, epoch): ...
        def set_epochs(self): ...
        def _collate(self): ...

    class Model(toy.Net):
        def losses(self): ...
        def score_sums(self): ...

    warn_of_near_misses(Curriculum(), Split)
    warn_of_near_misses(Model(2), Task)
    assert not caplog.messages


@pytest.mark.slow
def test_rows_are_current_within_a_step_and_nowhere_else(train, monkeypatch):
    within = ("on_train_batch_start", "on_after_backward", "on_train_batch_end", "on_validation_batch_end")
    between = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_start", "on_validation_end")
    between += ("on_train_end", "on_test_start", "on_test_end", "score")
    seen = {name: set() for name in within + between}

    def watching(name, original):
        def hook(*arguments, **options):
            seen[name].add(rows.current() is not None)
            return original(*arguments, **options)

        return hook

    for name in seen:
        monkeypatch.setattr(toy.Net, name, watching(name, getattr(toy.Net, name)))
    train("dataset=toys", "combine=min_size", "trainer.val_check_interval=1")
    assert seen == {name: {name in within} for name in seen}
    assert rows.current() is None


def test_an_abandoned_loaders_block_does_not_end_a_later_one():
    early, late = rows.Rows((), 0, 1, 1), rows.Rows((), 0, 1, 1)
    early.__enter__()
    with late:
        early.__exit__()
        assert rows.current() is late
    assert rows.current() is None


def test_the_core_names_no_task():
    files = [path for path in (ROOT / "src/samestep").rglob("*.py") if "tasks" not in path.parts]
    words = ("sensor", "pems", "mask_zeros", "gallery", '"query"', "traffic", "irra", "caption")
    found = [(path.name, word) for path in files for word in words if word in path.read_text().lower()]
    # One of Flower's message types, and a default that stored runs keep.
    assert set(found) <= {("flower_apps.py", '"query"'), ("migrations.py", "mask_zeros")}
