"""With nothing set, a run has the virtual devices of its first start, and so the same bits on any real ones."""

import logging
import os
import re
import shlex

import pytest
import torch
from harness import ROOT, Command, Run, assert_equivalent, assert_identical, evaluate, on_ranks
from strategy.test_same_bits import PACKAGES, RUNS
from toy import scripts

import samestep
from samestep.errors import RunError, UserError

EXACT = "trainer.precision=64"
GAN = f"hydra.searchpath=[{ROOT}/examples/conf] dataset=gan dataset.size=800 trainer.max_epochs=2"


@pytest.mark.slow
def test_a_run_from_four_devices_goes_on_with_one(train, tmp_path, caplog):
    reference = train("dataset=toy", "trainer.devices=4", dir=tmp_path / "reference")
    train("dataset=toy", "trainer.devices=4", dir=tmp_path / "run", stop_at="train after 2")
    with caplog.at_level(logging.INFO, "samestep"):
        run = train("dataset=toy", dir=tmp_path / "run")
    assert_identical(run, reference)
    assert "4 virtual devices of up to" in caplog.text and "on 1 device, in 4 turns" in caplog.text
    assert (run.result["virtual_devices"], run.result["device_changes"]) == (4, [])
    scores = {name: value for name, value in run.result["metrics"].items() if name.startswith("test/")}
    assert evaluate(f"checkpoint={run.path()}")["metrics"] == scores


@pytest.mark.slow
@pytest.mark.parametrize("name", ["retrieval", "stid", "gpt", "gan"])
def test_a_sweep_over_devices_and_a_run_that_moves_give_one_hash(name, train, tmp_path, monkeypatch):
    pytest.importorskip(f"samestep.tasks.{PACKAGES[name]}" if name in PACKAGES else "samestep")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{ROOT / 'examples'}")
    monkeypatch.chdir(ROOT / "examples")
    settings = (RUNS | {"gan": GAN})[name].split()
    sweep = Command("--multirun", *settings, "trainer.devices=1,2,4", f"hydra.sweep.dir={tmp_path / 'sweep'}")
    assert sweep.wait() == 0, sweep.output
    runs = [Run(each) for each in (tmp_path / "sweep").glob("?-*")]
    for devices, step in ((4, 1), (1, 3), (3, 4), (6, 5)):
        train(*settings, f"trainer.devices={devices}", dir=tmp_path / "moved", stop_at=f"train after {step}")
    runs.append(train(*settings, "trainer.devices=2", dir=tmp_path / "moved"))
    assert [run.result["world_size"] for run in sorted(runs, key=lambda run: run.dir.name)] == [1, 2, 4, 2]
    for run in runs[1:]:
        assert_identical(run, runs[0])


@pytest.mark.slow
def test_further_devices_idle_and_the_warning_has_both_commands(tmp_path, train):
    train("dataset=toy", dir=tmp_path / "run", stop_at="train after 3")
    command = Command("dataset=toy", "trainer.devices=2", f"run.dir={tmp_path / 'run'}")
    assert command.wait() == 0 and "1 of the 2 devices idle" in command.output, command.output
    assert_identical(Run(tmp_path / "run"), train("dataset=toy", dir=tmp_path / "reference"))
    fork, fresh = (
        shlex.split(line) for line in re.findall(r"^  (\S*python.*)", command.output, re.MULTILINE)
    )
    assert fork == [*fresh, f"resume.fork={tmp_path / 'run/checkpoints/last.ckpt'}"]
    assert fresh[-2:] == ["trainer.devices=2", "virtual_devices=2"]


@pytest.mark.slow
def test_only_a_fork_changes_the_count(train, tmp_path):
    parent = train("dataset=toy", dir=tmp_path / "run", stop_at="train after 3")
    fork = train("dataset=toy", "virtual_devices=2", f"resume.fork={parent.path('last')}")
    assert fork.result["device_changes"] == [{"step": 3, "virtual_devices": [1, 2], "causes": []}]


@pytest.mark.slow
def test_a_run_that_died_before_any_checkpoint_keeps_its_count(train, tmp_path):
    train("dataset=toy", "trainer.devices=2", dir=tmp_path / "run", stop_at="train after 1")
    run = Run(tmp_path / "run")
    for path in (run.dir / "checkpoints").iterdir():
        path.unlink()
    (run.dir / "result.json").write_text(
        re.sub(r'"step": \d+', '"step": 0', (run.dir / "result.json").read_text())
    )
    assert train("dataset=toy", dir=run.dir).result["virtual_devices"] == 2


def test_a_run_keeps_the_threads_of_its_first_start(tmp_path):
    class Counting(scripts.Quiet):
        def loss(self, x, y):
            counts.add(torch.get_num_threads())
            return super().loss(x, y) + samestep.mean(x)

    counts = set()
    torch.set_num_threads(2)
    try:
        assert scripts.fit_until(tmp_path, "train after 2", Counting, 3) == 143
    finally:
        torch.set_num_threads(1)
    scripts.fit_until(tmp_path, None, Counting, 3)
    assert counts == {2} and torch.get_num_threads() == 1


@pytest.mark.slow
def test_without_determinism_the_batches_are_the_same_and_the_sum_is_the_back_ends(train, tmp_path):
    settings = ("dataset=toy", EXACT, "virtual_devices=5")
    fast = train(*settings, "trainer.devices=3", "trainer.deterministic=false", dir=tmp_path / "fast")
    assert_equivalent(fast, run := train(*settings))
    assert fast.result["weights_sha256"] != run.result["weights_sha256"]
    assert train(*settings, "trainer.deterministic=false") == run


@pytest.mark.slow
def test_uneven_shares_weigh_a_plain_mean_by_its_rows(train, tmp_path):
    settings = ("dataset=toy", EXACT, "model._target_=toy.broken.Noiseless")
    assert_equivalent(train(*settings, "trainer.devices=3", dir=tmp_path / "three"), train(*settings))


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
    case = (kind, None, {"size": 44})
    reference = on_ranks(4, scripts.fit_until, None, None, *case)
    for ranks, moment in (
        (4, "train after 2"),
        (1, "train after 4"),
        (3, "train after 5"),
        (6, "train after 6"),
    ):
        assert on_ranks(ranks, scripts.fit_until, tmp_path, moment, *case) == 143
    moved = on_ranks(2, scripts.fit_until, tmp_path, None, *case)
    assert (moved["hash"], moved["metrics"][-1]) == (reference["hash"], reference["metrics"][-1])


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(1, 2, 1), (4, 2, 1)], ids=str)
def test_a_script_that_divides_its_own_batch_size_still_moves(counts, tmp_path):
    def fit(ranks, folder, moment=None):
        return on_ranks(
            ranks, scripts.fit_until, folder, moment, scripts.Noisy, None, {"batch_size": 12 // ranks}
        )

    assert fit(counts[0], tmp_path, "train after 2") == fit(counts[1], tmp_path, "train after 5") == 143
    assert fit(counts[2], tmp_path)["hash"] == fit(counts[0], None)["hash"]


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


@pytest.mark.slow
def test_a_step_that_fetches_its_own_batches_still_trains():
    assert scripts.fit(scripts.Fetching, None)["hash"] == scripts.fit(scripts.Quiet, None)["hash"]
    assert on_ranks(2, scripts.fit, scripts.Fetching, None)["hash"] == scripts.fit(scripts.Quiet, 2)["hash"]
    with pytest.raises(UserError, match="dataloader_iter needs a device for each of the run's 2"):
        scripts.fit(scripts.Fetching, 2)


@pytest.mark.slow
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


@pytest.mark.parametrize("value", ["0", "true", "2.0", "auto", "5000"])
def test_a_count_that_is_none_is_refused(value, train):
    with pytest.raises(UserError, match=r"virtual_devices=.* must be a whole number from 1 to 4096"):
        train("dataset=toy", f"virtual_devices={value}")


@pytest.mark.slow
def test_nothing_new_starts_under_false(train, tmp_path):
    with pytest.raises(UserError, match="virtual_devices=false only continues an unfinished run"):
        train("dataset=toy", "virtual_devices=false")
    assert not (tmp_path / "outputs").exists()
    with pytest.raises(UserError, match="virtual_devices=false only continues an unfinished run"):
        scripts.fit(scripts.Quiet, False)
    with pytest.raises(UserError, match="virtual_devices=false only continues an unfinished run"):
        evaluate(f"checkpoint={train('dataset=toy').path()}", "virtual_devices=false")


@pytest.mark.slow
def test_a_number_is_part_of_the_identity(train, tmp_path):
    assert train("dataset=toy") != train("dataset=toy", "virtual_devices=1")
    assert scripts.fit_until(tmp_path / "script", "train after 2") == 143
    for other in (None, 2):
        with pytest.raises(UserError, match=f"virtual_devices=4, and this script says {other}"):
            scripts.fit(scripts.Accumulating, other, tmp_path / "script")


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_uneven_deal_is_pointed_out(train, capsys):
    train("dataset=toy", "virtual_devices=3", "trainer.devices=2", "trainer.max_steps=1")
    assert (
        "3 virtual devices of up to 2 rows on 2 devices, in 2 turns. The deal is uneven, which wastes 25%"
        in capsys.readouterr().out
    )
