"""With nothing set, a run has as many virtual devices as it has ever had real ones."""

import logging

import numpy as np
import pytest
import torch
from harness import assert_equivalent, evaluate, on_ranks
from toy import scripts

import samestep
from samestep.errors import RunError, UserError

EXACT = "trainer.precision=64"


@pytest.mark.parametrize(
    ("dataset", "most_rows"),
    [("toy", 0), *(pytest.param(*each, marks=pytest.mark.slow) for each in (("timm", 4), ("bert", 0)))],
)
def test_a_run_from_four_devices_goes_on_with_one(dataset, most_rows, train, tmp_path, notes, caplog):
    settings = (f"dataset={dataset}", EXACT)
    reference = train(*settings, "trainer.devices=4", dir=tmp_path / "reference")
    train(*settings, "trainer.devices=4", dir=tmp_path / "run", stop_at="train after 2")
    notes("rows")
    with caplog.at_level(logging.INFO, "samestep"):
        run = train(*settings, dir=tmp_path / "run")
    assert_equivalent(run, reference)
    assert "4 virtual devices of up to" in caplog.text and "on 1 device, in 4 turns" in caplog.text
    assert (run.result["virtual_devices"], run.result["device_changes"]) == (4, [])
    assert "mathematics" not in caplog.text
    assert max(map(int, notes("rows")), default=0) == most_rows
    if most_rows:
        trusted = ("model._target_=toy.strangers.ResNet", "dataset._target_=toy.strangers.images")
        evaluate(f"checkpoint={run.path()}", *trusted)
        assert max(map(int, notes("rows"))) == 2  # of 7


@pytest.mark.slow
def test_uneven_shares_weigh_a_plain_mean_by_its_rows(train, tmp_path):
    settings = ("dataset=toy", EXACT, "model._target_=toy.broken.LocalMean")
    assert_equivalent(train(*settings, "trainer.devices=3", dir=tmp_path / "three"), train(*settings))


def test_more_devices_warn_of_what_the_model_was_seen_to_do(train, tmp_path, capsys):
    settings = ("dataset=toy", "model._target_=toy.broken.Normalised", "dataset.size=20")
    train(*settings, dir=tmp_path / "run", stop_at="train after 3")
    run = train(*settings, "trainer.devices=2", dir=tmp_path / "run")
    change = {"step": 3, "virtual_devices": [1, 2], "causes": ["body.4 uses batch statistics"]}
    assert run.result["device_changes"] == [change]
    assert capsys.readouterr().out.count("The mathematics of this run change at step 3") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "causes"), [("toy.Net", []), ("toy.broken.LateNoise", ["the step draws random numbers"])]
)
def test_only_a_model_that_depends_on_them_is_warned_of(model, causes, train, tmp_path, capsys):
    settings = ("dataset=toy", f"model._target_={model}")
    train(*settings, dir=tmp_path / "run", stop_at="train after 3")
    (change,) = train(*settings, "trainer.devices=2", dir=tmp_path / "run").result["device_changes"]
    assert change["causes"] == causes and ("mathematics" in capsys.readouterr().out) == bool(causes)


@pytest.mark.slow
@pytest.mark.parametrize("folder", [True, False], ids=["run.dir", "by its hash"])
def test_a_batch_size_per_device_counts_per_virtual_device(folder, train, tmp_path, capsys):
    settings = ("dataset=toy", EXACT, "loader.per_device=true", "loader.batch_size=2")
    reference = train(*settings, "trainer.devices=3", dir=tmp_path / "reference")
    where = [f"run.dir={tmp_path / 'run'}"] if folder else []
    for devices, moment in ((3, "train after 2"), (4, "train after 5")):
        train(*settings, *where, f"trainer.devices={devices}", dir="", stop_at=moment)
    assert "1 of the 4 devices idle" in capsys.readouterr().out
    run = train(*settings, *where)
    assert_equivalent(run, reference)
    assert train(*settings, *where) == run  # finished already
    if not folder:
        assert train(*settings, "trainer.devices=2") != run  # another experiment


@pytest.mark.slow
@pytest.mark.parametrize("kind", [scripts.Noisy, scripts.Normalised, scripts.Mixing])
def test_an_unchanged_script_moves_between_device_counts(kind, tmp_path):
    case = (kind, None, {"precision": 64, "size": 44})
    reference = on_ranks(4, scripts.fit_until, None, None, *case)
    for ranks, moment in ((4, "train after 2"), (1, "train after 5"), (3, "train after 6")):
        assert on_ranks(ranks, scripts.fit_until, tmp_path, moment, *case) == 143
    moved = on_ranks(4, scripts.fit_until, tmp_path, None, *case)
    for name, value in moved["weights"].items():
        np.testing.assert_allclose(value, reference["weights"][name], rtol=0, atol=1e-8)
    ours, theirs = (float(each["metrics"][-1]["loss_epoch"]) for each in (moved, reference))
    assert ours == pytest.approx(theirs, abs=1e-8)


@pytest.mark.slow
def test_a_script_that_divides_its_own_batch_size_still_moves(tmp_path):
    def options(ranks):
        return scripts.Quiet, None, {"precision": 64, "batch_size": 12 // ranks}

    assert scripts.fit_until(tmp_path, "train after 2", *options(1)) == 143
    assert on_ranks(2, scripts.fit_until, tmp_path, "train after 5", *options(2)) == 143
    moved, reference = (scripts.fit_until(folder, None, *options(1)) for folder in (tmp_path, None))
    for name, value in moved["weights"].items():
        np.testing.assert_allclose(value, reference["weights"][name], rtol=0, atol=1e-8)


@pytest.mark.slow
def test_a_sequence_as_long_as_the_rows_are_many_keeps_its_dropout(tmp_path, capsys):
    def options(kind, ranks):
        return kind, None, {"precision": 64, "batch_size": 6 // ranks, "size": 36}

    for kind, warned in ((scripts.TimeFirst, False), (scripts.UnclearAtFirst, True)):
        folder = tmp_path / kind.__name__
        assert scripts.fit_until(folder, "train after 1", *options(kind, 1)) == 143
        moved = on_ranks(2, scripts.fit_until, folder, None, *options(kind, 2))
        reference = scripts.fit_until(None, None, *options(kind, 1))
        same = np.allclose(moved["weights"]["head.weight"], reference["weights"]["head.weight"], 0, 1e-8)
        assert same != warned and ("on the second axis" in capsys.readouterr().out) == warned


@pytest.mark.slow
def test_a_collective_that_first_shows_after_a_move_does_not_hang(tmp_path, capsys):
    case = (scripts.TalkingInValidation, None, {"num_sanity_val_steps": 0, "limit_val_batches": 1})
    assert on_ranks(4, scripts.fit_until, tmp_path, "train after 1", *case) == 143
    with pytest.raises(UserError, match="Go on with 4 devices, or with one"):
        on_ranks(3, scripts.fit_until, tmp_path, None, *case)
    assert on_ranks(2, scripts.fit_until, tmp_path, None, *case)["metrics"][-1]["devices"] == "2.0"
    assert "covers one turn of each device" in capsys.readouterr().out


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_loader_hooks_draw_from_the_generators_in_lightnings_order(sanity_steps, tmp_path):
    class Drawing(scripts.Quiet):
        def train_dataloader(self):
            self.for_training = torch.rand(()).item()
            return scripts.DataLoader(scripts.points(4), 4)

        def val_dataloader(self):
            self.for_validation = torch.rand(()).item()
            return scripts.DataLoader(scripts.points(4), 4)

    scripts.pl.seed_everything(0, verbose=False)
    trainer = scripts.trainer_for(model := Drawing(), num_sanity_val_steps=sanity_steps)
    with scripts.pl.utilities.seed.isolate_rng():
        first, second = (torch.rand(()).item() for _ in range(2))
    samestep.fit(trainer, model, folder=tmp_path)
    # Lightning puts the generators back after a sanity check.
    assert (model.for_training, model.for_validation) == (first, first if sanity_steps else second)


def test_each_device_has_its_own_noise_and_a_script_its_rows_dropout():
    first, second = on_ranks(2, scripts.noise_by_rank)
    (whole,) = scripts.noise_by_rank(batch_size=6)
    assert not set(first["normal"]) & set(second["normal"])
    assert first["dropout"] + second["dropout"] == whole["dropout"]
    assert first["hook"] == second["hook"]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(scripts.Manual, "steps its optimisers itself"), (scripts.Talking, "its loss calls all_gather")],
)
def test_code_that_cannot_take_turns_is_refused_before_it_trains(kind, cause, tmp_path):
    with pytest.raises(UserError, match=rf"virtual_devices=2 needs a model that can take turns.*{cause}"):
        scripts.fit(kind, 2, tmp_path)
    assert all(torch.load(path)["global_step"] == 0 for path in tmp_path.glob("*.ckpt"))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Manual", "Talking", "GatheringInAHook"])
def test_but_not_if_nothing_was_set(model, train, tmp_path, caplog):
    settings = ("dataset=toy", f"model._target_=toy.broken.{model}")
    train(*settings, "trainer.devices=2", dir=tmp_path / "run", stop_at="train after 3")
    run = train(*settings, dir=tmp_path / "run")
    assert run.result["status"] == "finished" and run.result["device_changes"][0]["virtual_devices"] == [2, 1]
    assert "cannot stand in for them in turns" in caplog.text


def test_a_step_that_fetches_its_own_batches_still_trains():
    assert scripts.fit(scripts.Fetching, None)["hash"] == scripts.fit(scripts.Quiet, None)["hash"]


@pytest.mark.parametrize("virtual_devices", [None, 2])
def test_callbacks_and_hooks_find_the_model_as_it_was_written(virtual_devices):
    class Exported(scripts.Noisy):
        def loss(self, x, y):
            jacobian = torch.func.jacrev(self.head)(self.body(x)[0])
            noise = torch.vmap(self.body[2], randomness="different")(x)
            return super().loss(x + 0.1 * noise, y) + jacobian.square().mean()

        def on_train_batch_end(self, *_):
            assert type(self.body[2]) is torch.nn.Dropout

    averaging = scripts.pl.callbacks.WeightAveraging()
    averaged, plain = (scripts.fit(Exported, virtual_devices, callbacks=own) for own in ([averaging], []))
    assert averaged["hash"] != plain["hash"] and averaged["metrics"][0] == plain["metrics"][0]


def test_gather_in_a_hook_is_explained(train):
    with pytest.raises(UserError, match="A hook calls samestep"):
        train("dataset=toy", "model._target_=toy.broken.GatheringInAHook", "virtual_devices=2")


def test_what_a_step_changes_in_every_turn_is_warned_of(caplog):
    class Meddling(scripts.Normalised):
        def loss(self, x, y):
            self.head.bias.data.mul_(0.9)
            self.hidden = (x, x)
            return super().loss(x, y)

        def validation_step(self, batch, batch_idx):
            self.body[1].running_mean += 1

    scripts.fit(Meddling, 2, max_epochs=1)
    assert "train step itself changes head.bias" in caplog.text and "values in self.hidden" in caplog.text
    assert "val step itself changes body.1.running_mean" in caplog.text


@pytest.mark.parametrize("value", ["0", "true", "2.0", "auto", "5000"])
def test_a_count_that_is_none_is_refused(value, train):
    with pytest.raises(UserError, match=r"virtual_devices=.* must be a whole number from 1 to 4096"):
        train("dataset=toy", f"virtual_devices={value}")


def test_nothing_new_starts_under_false(train, tmp_path):
    with pytest.raises(UserError, match="virtual_devices=false only continues an unfinished run"):
        train("dataset=toy", "virtual_devices=false")
    assert not (tmp_path / "outputs").exists()
    with pytest.raises(UserError, match="virtual_devices=false only continues an unfinished run"):
        scripts.fit(scripts.Quiet, False)
    with pytest.raises(UserError, match="virtual_devices=false only continues an unfinished run"):
        evaluate(f"checkpoint={train('dataset=toy').path()}", "virtual_devices=false")


def test_a_number_is_part_of_the_identity(train, tmp_path):
    assert train("dataset=toy") != train("dataset=toy", "virtual_devices=1")
    assert scripts.fit_until(tmp_path / "script", "train after 2") == 143
    for other in (None, 2):
        with pytest.raises(UserError, match=f"virtual_devices=4, and this script says {other}"):
            scripts.fit(scripts.Accumulating, other, tmp_path / "script")


@pytest.mark.parametrize(("model", "warned"), [("toy.Net", True), ("toy.broken.LocalMean", False)])
def test_accumulation_warns_where_it_changes_a_losss_meaning(model, warned, train, caplog):
    train("dataset=toy", f"model._target_={model}", "trainer.accumulate_grad_batches=2")
    assert caplog.text.count("covers one batch and not the whole optimiser step") == warned


def test_running_out_of_memory_names_the_key():
    class Greedy(scripts.Quiet):
        def loss(self, x, y):
            return torch.empty(2**58)

    with pytest.raises(
        RunError, match=r"out of memory with 3 rows at a time. Start a run with virtual_devices=2"
    ):
        scripts.fit(Greedy, None)


def test_batch_norm_on_a_single_row_is_explained():
    with pytest.raises(UserError, match="Batch 0 has 4 rows for 4 virtual devices, and BatchNorm needs two"):
        scripts.fit(scripts.Normalised, 4, batch_size=1)


def test_a_step_that_cannot_be_repeated_is_refused():
    generator = torch.Generator()

    class Private(scripts.GlobalContrast):
        def loss(self, x, y):
            return super().loss(x + torch.randn(x.shape, generator=generator), y)

    with pytest.raises(UserError, match="changes each time that a turn is run again"):
        scripts.fit(Private, 2)


def test_an_uneven_deal_is_pointed_out(train, capsys):
    train("dataset=toy", "virtual_devices=3", "trainer.devices=2", "trainer.max_steps=1")
    assert (
        "3 virtual devices of up to 2 rows on 2 devices, in 2 turns. The deal is uneven, which wastes 25%"
        in capsys.readouterr().out
    )
