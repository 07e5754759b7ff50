"""`resume.fork` and `resume.skip_steps`. The independent answer is a plain PyTorch loop over the traced batches."""

import json
import re
import shlex
import shutil

import pytest
import torch
import torch.nn.functional as F
import yaml
from harness import assert_identical
from toy import tunable

import samestep
from samestep.errors import RunError, UserError
from samestep.reporting.console import headline

TUNABLE = ("dataset=tunable", "optimizer.fused=false", "resume.keep_every_n_steps=2")
STEP_LR = ("+scheduler._target_=torch.optim.lr_scheduler.StepLR", "+scheduler.step_size=1")
PLATEAU = ("scheduler=plateau", "scheduler.patience=0", "+scheduler.threshold=0.5", "trainer.max_epochs=6")


def at(run, step):
    return f"resume.fork={run.path(f'step-{step:06}')}"


def rates(run):
    return [float(row["lr"]) for row in run.rows]


def by_hand(run, step, smoothing=0.0, skipped=(), **options):
    """The weights that torch's Adam reaches from the run's kept checkpoint."""
    checkpoint, samples = run.checkpoint(f"step-{step:06}"), tunable.read().train
    net = torch.nn.Linear(4, 3)
    net.load_state_dict({name: checkpoint["state_dict"][f"net.{name}"] for name in ("weight", "bias")})
    optimizer = torch.optim.Adam([{"params": [net.weight]}, {"params": [net.bias]}])
    optimizer.load_state_dict(checkpoint["optimizer_states"][0])
    for group in optimizer.param_groups:
        group.update(options)
    for line in run.trace[step:]:
        if line["step"] not in skipped:
            inputs, labels = torch.utils.data.default_collate([samples[n] for n in line["samples"]["train"]])
            optimizer.zero_grad()
            F.cross_entropy(net(inputs), labels, label_smoothing=smoothing).backward()
            optimizer.step()
    return {f"net.{name}": value for name, value in net.state_dict().items()} | {"scale": torch.tensor(1.0)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["step-000002", "step-000010", "best", "last", "previous"])
def test_with_no_change_it_ends_at_the_parents_bits(name, train):
    settings = ("dataset=toy", "trainer.max_epochs=3", "scheduler=cosine", "resume.keep_every_n_steps=2")
    parent = train(*settings, "callbacks=ema")
    fork = train(*settings, "callbacks=ema", f"resume.fork={parent.path(name)}")
    assert fork.dir != parent.dir and fork.result["parent"]["differences"] == {}
    assert_identical(fork, parent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (["optimizer.lr=0.004"], {"lr": 0.004}),
        (
            ["optimizer.weight_decay=0.3", "+optimizer.betas=[0.5,0.9]"],
            {"weight_decay": 0.3, "betas": (0.5, 0.9)},
        ),
        (["+model.smoothing=0.2"], {"smoothing": 0.2}),
        (["resume.skip_steps=[7,8]"], {"skipped": [7, 8]}),
        (["resume.skip_steps=[[6,6],[9,11]]"], {"skipped": [6, 9, 10, 11]}),
    ],
)
def test_a_change_takes_effect(change, expected, train):
    parent = train(*TUNABLE)
    fork = train(*TUNABLE, at(parent, 6), *change)
    torch.testing.assert_close(fork.weights, by_hand(parent, 6, **expected), rtol=0, atol=0)
    assert not torch.equal(fork.weights["net.weight"], parent.weights["net.weight"])
    assert fork.rows[:6] == parent.rows[:6]
    assert [line["samples"] for line in fork.trace] == [line["samples"] for line in parent.trace]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["scheduler=cosine"], ["scheduler=cosine", "optimizer.lr=0.01"]),
        (["scheduler=cosine"], ["scheduler=cosine", "trainer.max_epochs=5"]),
        (["scheduler=cosine"], []),
        ([], ["scheduler=cosine_in_steps", "scheduler.warmup=2"]),
        (["scheduler=cosine_in_steps", "scheduler.warmup=2"], [*STEP_LR]),
        (STEP_LR, [*STEP_LR, "optimizer.lr=0.01"]),
        (STEP_LR, [*STEP_LR, "+scheduler.gamma=0.5"]),
    ],
)
def test_the_rates_are_those_of_a_run_with_the_new_settings(before, after, train):
    parent, anew = train(*TUNABLE, *before, "best.keep=9"), train(*TUNABLE, *after)
    for name, step in (("step-000004", 4), ("best-000004", 4), ("step-000006", 6)):
        fork = train(*TUNABLE, *after, f"resume.fork={parent.path(name)}")
        assert rates(fork) == rates(parent)[:step] + rates(anew)[step:] != rates(parent)


@pytest.mark.slow
def test_a_plateau_keeps_its_reductions(train):
    parent = train(*TUNABLE, *PLATEAU)
    fork = train(*TUNABLE, *PLATEAU, at(parent, 14), "optimizer.lr=0.025")
    assert rates(parent)[14] < 0.05 and rates(parent)[-1] < rates(parent)[14]
    assert rates(fork)[14:] == pytest.approx([rate / 2 for rate in rates(parent)[14:]], rel=1e-12)


@pytest.mark.slow
def test_its_report_names_the_parent(train):
    parent = train(*TUNABLE, "optimizer.lr=0.05")
    fork = train(*TUNABLE, at(parent, 6), "optimizer.lr=0.025", "run.report=true")
    page = (fork.dir / "report.html").read_text()
    assert "step-000006.ckpt at step 6." in page and "optimizer.lr was 0.05 and is 0.025." in page


@pytest.mark.slow
def test_it_says_when_its_best_weights_are_the_parents(train):
    parent = train(*TUNABLE)
    late, early = (train(*TUNABLE, at(parent, step)).result for step in (6, 2))
    assert late["best"]["step"] == early["best"]["step"] == 4
    assert "They are the PARENT's" in headline(late) and "PARENT" not in headline(early)


@pytest.mark.slow
def test_more_patience_goes_on_where_the_parent_has_stopped(train):
    settings = (*TUNABLE, "optimizer.lr=0", "trainer.max_epochs=9")
    parent = train(*settings, "best.patience=1")
    fork = train(*settings, "best.patience=3", f"resume.fork={parent.path('last')}")
    assert (
        parent.result["step"] < fork.result["step"] == train(*settings, "best.patience=3").result["step"] < 36
    )


@pytest.mark.slow
def test_a_callbacks_argument_and_a_new_callback_take_effect(train):
    stopping = (*TUNABLE, "optimizer.lr=0", "trainer.max_epochs=9", "+callbacks.stop.monitor=val/loss")
    stopping += ("+callbacks.stop._target_=pytorch_lightning.callbacks.EarlyStopping",)
    parent, more = train(*stopping, "+callbacks.stop.patience=2"), (*stopping, "+callbacks.stop.patience=4")
    assert parent.result["step"] == 12
    assert train(*more, at(parent, 6)).result["step"] == train(*more).result["step"] == 20

    parent = train(*TUNABLE)
    last = train(*TUNABLE, "callbacks=ema", at(parent, 6)).checkpoint("last")
    torch.testing.assert_close(last["current_model_state"], parent.weights, rtol=0, atol=0)
    assert not torch.equal(last["state_dict"]["net.weight"], parent.weights["net.weight"])


@pytest.mark.slow
def test_the_augmentation_may_change(train):
    parent = train(*TUNABLE)
    fork = train(*TUNABLE, at(parent, 6), "+dataset.noise=0.5")
    assert fork.trace[:6] == parent.trace[:6] and fork.trace[6]["loss"] != parent.trace[6]["loss"]


def test_it_records_its_parent_and_outlives_it(train, tmp_path):
    settings = ("dataset=toy", "scheduler=cosine", "trainer.max_epochs=3", "resume.keep_every_n_steps=4")
    parent = train(*settings)
    forked = (*settings, at(parent, 4), "optimizer.lr=0.01", "resume.skip_steps=[8,9]")
    reference = train(*forked)
    assert json.loads((reference.dir / "run.json").read_text())["parent"] == reference.result["parent"]
    assert (
        reference.result["parent"].items()
        >= {
            "checkpoint": str(parent.path("step-000004")),
            "id": json.loads((parent.dir / "run.json").read_text())["id"],
            "step": 4,
            "differences": {"optimizer.lr": [0.05, 0.01], "resume.skip_steps": ["unset", [8, 9]]},
        }.items()
    )
    train(*forked, "trainer.max_time=0.000001", dir=tmp_path / "fork", stop_at="never")
    shutil.rmtree(parent.dir)
    for moment in ("validating after 5", "train after 11"):
        train(*forked, dir=tmp_path / "fork", stop_at=moment)
    assert_identical(train(*forked, dir=tmp_path / "fork"), reference)


def defaults_version(run):
    return yaml.safe_load((run.dir / "config.yaml").read_text())["defaults_version"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["resume.fork={}", "resume.fork={} resume=never", "resume.path={}"])
def test_a_run_from_a_checkpoint_keeps_its_defaults(how, train):
    parent = train(*TUNABLE, "defaults_version=1")
    checkpoint = at(parent, 2).partition("=")[2]
    assert defaults_version(train(*TUNABLE, *how.format(checkpoint).split())) == 1


@pytest.mark.slow
def test_a_fork_keeps_earlier_defaults_once_its_parent_is_gone(train, tmp_path):
    parent = train(*TUNABLE, "defaults_version=1")
    fork = (*TUNABLE, at(parent, 2))
    train(*fork, dir=tmp_path / "fork", stop_at="train after 4")
    shutil.rmtree(parent.dir)
    assert defaults_version(train(*fork, dir=tmp_path / "fork")) == 1


@pytest.mark.slow
def test_a_fork_with_todays_defaults_keeps_them_and_passes_them_to_no_other(train):
    fork = (*TUNABLE, at(parent := train(*TUNABLE, "defaults_version=1"), 2))
    train(*fork, dir="", stop_at="train after 4")
    (begun,) = set(parent.dir.parent.iterdir()) - {parent.dir}
    config = begun / "config.yaml"
    config.write_text(config.read_text().replace("defaults_version: 1", "defaults_version: 2"))
    assert (run := train(*fork)).dir == begun and defaults_version(run) == 2
    assert defaults_version(train(*fork, "optimizer.lr=0.003")) == 1


@pytest.mark.slow
def test_a_fork_of_a_fork_keeps_what_was_skipped(train):
    parent = train(*TUNABLE)
    first = train(*TUNABLE, at(parent, 2), "resume.skip_steps=[3,4]")
    second = train(*TUNABLE, at(first, 6), "resume.skip_steps=[[3,4],[9,9]]")
    torch.testing.assert_close(second.weights, by_hand(parent, 2, skipped=[3, 4, 9]), rtol=0, atol=0)


OWN_COSINE, HYPER = (f"model._target_=toy.tunable.{name}" for name in ("OwnCosine", "WithHyperparameters"))
LOUDER = "+callbacks.louder._target_=toy.tunable.Louder"
OWN = "model._target_=toy.tunable.OwnOptimizer"
ONE_CYCLE = (
    "+scheduler._target_=torch.optim.lr_scheduler.OneCycleLR",
    "+scheduler.max_lr=0.1",
    "+scheduler.total_steps=9",
)


@pytest.mark.parametrize(
    ("both", "change", "reason"),
    [
        ((), "seed=1", "place in the data"),
        ((), "loader.batch_size=4", "place in the data"),
        ((), "trainer.accumulate_grad_batches=2", "place in the data"),
        ((), "best.mode=max", "judged in another way"),
        ((), "optimizer._target_=torch.optim.AdamW", "belongs to the earlier"),
        ((), "+optimizer.amsgrad=true", "another kind of update"),
        ((), "+model.scale=2.0", "the tensor scale"),
        ((), "+model.temperature=2.0", "model.temperature, which training has changed"),
        ((), "+model.head_factor=2.0", "how the optimiser is set up"),
        ((), "+dataset.held_out=4", "other samples"),
        ((), "+dataset.classes=4", "other facts"),
        (("+dataset.fingerprint=null",), "+dataset.noise=0.5", "without a fingerprint"),
        ((), "resume.skip_steps=[4,7]", "trained up to step 5"),
        ((), "trainer.max_steps=6", "nothing is left to train"),
        ((OWN,), "optimizer.lr=0.3", "own configure_optimizers"),
        ((OWN_COSINE,), "trainer.max_epochs=6", "T_max would keep to the parent's length"),
        (("callbacks=swa",), "trainer.max_epochs=6", "StochasticWeightAveraging would keep"),
        ((HYPER,), "+model.smoothing=0.5", "model._hparams, which training has changed"),
        ((HYPER,), "+model.aux=0.5", "model.weights, which training has changed"),
        ((HYPER,), "+model.freeze=true", "whether net.weight is frozen"),
        ((LOUDER,), "+dataset.noise=0.5", "a hook has changed train.dataset.dataset.noise"),
        (ONE_CYCLE, "optimizer.lr=0.3", "rates of its own"),
    ],
)
def test_a_change_that_cannot_apply_is_refused_by_name(both, change, reason, train, tmp_path):
    parent = train(*TUNABLE, *both)
    key = change.lstrip("+").partition("=")[0]
    with pytest.raises(UserError, match=rf"\n  {re.escape(key)}: .*{reason}"):
        train(*TUNABLE, *both, at(parent, 6), change, dir=tmp_path / "fork")
    assert not (tmp_path / "fork").exists()


@pytest.mark.slow
def test_a_rate_of_the_models_own_goes_on_under_its_schedule(train):
    parent, whole = train(*TUNABLE, OWN), train(*TUNABLE, OWN, "+model.lr=0.3")
    fork = train(*TUNABLE, OWN, at(parent, 6), "+model.lr=0.3")
    rates = [[float(row["lr"]) for row in run.rows if int(row["step"]) >= 6] for run in (fork, whole)]
    assert rates[0] == pytest.approx(rates[1], rel=1e-12) and len(set(rates[0])) > 1


@pytest.mark.slow
def test_a_forgotten_part_of_the_parents_command_is_named(train, caplog):
    parent = train(*TUNABLE, "optimizer.weight_decay=0.1")
    train(*TUNABLE, at(parent, 6), "optimizer.lr=0.01")
    (warning,) = (record.message for record in caplog.records if "The fork also" in record.message)
    assert "add optimizer.weight_decay=0.1" in warning
    with pytest.raises(UserError, match=r"Repeat the parent's command \(dataset=tunable"):
        train("dataset=toy", at(parent, 6))


@pytest.mark.slow
def test_what_may_keep_the_parents_value_is_named(train, caplog):
    train(*TUNABLE, HYPER, at(train(*TUNABLE, HYPER), 6), "+model.alpha=0.5")
    assert re.search(r"The fork takes .*model\.derived.* computed them from model\.alpha", caplog.text)
    train(*TUNABLE, at(train(*TUNABLE, "resume.skip_steps=[8,9]"), 4))
    assert "add resume.skip_steps=[8, 9]" in caplog.text
    train(*TUNABLE, OWN_COSINE, "trainer.max_epochs=4", dir=train(*TUNABLE, OWN_COSINE).dir)
    assert "the scheduler's T_max keeps to the earlier one" in caplog.text


@pytest.mark.slow
def test_the_parents_best_counts_only_if_the_model_scores_alike(train):
    parent = train(*TUNABLE)
    assert parent.result["best"]["step"] == 4
    alike = train(*TUNABLE, at(parent, 6), "optimizer.lr=0.06", "best.keep=3")
    assert alike.result["best"] == parent.result["best"] and alike.path("best-000004").exists()
    assert [entry["step"] for entry in alike.result["kept_best"]] == [4, 8, 12]
    other = train(*TUNABLE, at(parent, 6), "+model.smoothing=0.1")
    assert other.result["best"]["step"] > 6 and samestep.load(other.dir).smoothing == 0.1


@pytest.mark.slow
def test_the_advice_of_a_diverged_run_leads_past_an_infinite_gradient(train, tmp_path):
    settings = (
        "dataset=tunable",
        "model._target_=toy.tunable.InfiniteGradient",
        LOUDER,
        f"run.dir={tmp_path}/run",
    )
    with pytest.raises(RunError, match="at step 6") as failure:
        train(*settings)
    advice = shlex.split(str(failure.value).partition("add to this command: ")[2].splitlines()[0])
    assert [row["step"] for row in train(*settings, *advice).rows if "train/loss" not in row] == ["5", "6"]


def test_a_checkpoint_cannot_choose_code(train, tmp_path):
    checkpoint = train(*TUNABLE).checkpoint("step-000006")
    call = {"_target_": "os.mkdir", "_args_": [str(tmp_path / "ran")]}
    checkpoint["samestep"]["run"]["settings"]["model.smoothing"] = call
    torch.save(checkpoint, tmp_path / "forged.ckpt")
    with pytest.raises(UserError, match="names other code"):
        train(*TUNABLE, f"resume.fork={tmp_path}/forged.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("value", ["5", "[5]", "[7,5]", "[1,2,3]", "[-1,2]", "[[1,2],3]", "[1.0,2]"])
def test_other_skipped_steps_than_pairs_are_refused(value, train):
    with pytest.raises(UserError, match=r"resume\.skip_steps=.* must be a first and a last step"):
        train("dataset=toy", f"resume.skip_steps={value}")


@pytest.mark.parametrize(
    "more",
    [
        ["trainer.accumulate_grad_batches=2"],
        ["model._target_=toy.tunable.Manual"],
        ["virtual_devices=3"],
        pytest.param(["trainer.devices=2"], marks=pytest.mark.slow),
        pytest.param(["trainer.devices=2", "trainer.fsdp=true"], marks=pytest.mark.slow),
    ],
)
def test_a_skipped_step_leaves_the_model_and_the_optimiser_alone(more, train):
    run = train("dataset=toy", *more, "resume.skip_steps=[2,3]", "resume.keep_every_n_steps=1")
    before, after, later = (run.checkpoint(f"step-00000{step}") for step in (2, 4, 5))
    torch.testing.assert_close(after["state_dict"], before["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(
        *(each["optimizer_states"][0]["state"] for each in (after, before)), rtol=0, atol=0
    )
    assert not torch.equal(later["state_dict"]["head.bias"], after["state_dict"]["head.bias"])
    assert [int(row["step"]) for row in run.rows if "train/loss" not in row] == [2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dataset=timm", "dataset=bert", "dataset=stream"])
def test_strangers_models_and_streams_fork_on_other_devices(task, train):
    settings = (task, "virtual_devices=2", "resume.keep_every_n_steps=2")
    parent = train(*settings, "trainer.devices=2")
    assert train(*settings, at(parent, 2)).result["weights_sha256"] == parent.result["weights_sha256"]
    changed = (*settings, at(parent, 2), "optimizer.lr=1e-4")
    assert_identical(one := train(*changed), train(*changed, "trainer.devices=2", "resume=never"))
    assert set(rates(one)[2:]) == {1e-4}


@pytest.mark.slow
def test_a_sharded_parent_forks_to_the_bits_of_a_plain_one(train):
    settings = (*TUNABLE, "virtual_devices=2")
    sharded = ("trainer.devices=2", "trainer.fsdp=true")
    parent, plain = train(*settings, *sharded), train(*settings, "resume=never")
    change = ("optimizer.lr=0.01", "+model.smoothing=0.1")
    expected = train(*settings, *change, at(plain, 6)).result["weights_sha256"]
    for devices in (sharded, ("resume=never",)):
        assert train(*settings, *change, at(parent, 6), *devices).result["weights_sha256"] == expected
