import pytest
from harness import execute, in_a_fresh_process, job
from toy import stateful

from samestep.commands import main
from samestep.errors import RunError
from samestep.verification import trials


def layer(target):
    return f"model._target_=toy.faults.With +model.layer._target_={target}"


def transform(name):
    return f"dataset._target_=toy.faults.transformed +dataset.transform._target_=toy.faults.{name}"


# By fault: its settings, and the trial that finds it, the culprit and the way out, as the output must name them.
FAULTS = {
    "an iterator": (
        layer("toy.faults.Warming"),
        "Stopped",
        "model.body.4 (Warming)",
        "model.body.4.clock",
        "state_dict",
    ),
    "a global": (layer("toy.faults.Counted"), "Stopped", "(Counted)", "toy.faults.CALLS", "attribute"),
    "validation's state": (
        layer("toy.faults.Remembering"),
        "the validation after",
        "(Remembering)",
        "body.4.count",
    ),
    "no seed": (layer("toy.faults.Unseeded"), "Run twice", "(Unseeded)", "global generators"),
    "a late callback": (
        "+callbacks.decay._target_=toy.faults.LateDecay trainer.max_epochs=6",
        *("of epoch 4", "LateDecay.on_train_epoch_end", "LateDecay.factors", "state_dict"),
    ),
    "the clock": (
        "+callbacks.clock._target_=toy.faults.ByTheClock",
        "Run twice",
        "ByTheClock.on_before_optimizer_step",
        "clock",
    ),
    "a rank's own list": (
        "+callbacks.listing._target_=toy.faults.Listing",
        *("times: the same", "On two devices: differs", "Listing.on_train_epoch_end", "each process's"),
    ),
    "a model's generator": (
        "model._target_=toy.broken.PrivateGenerator",
        *("times: the same", "On two devices: differs", "global generators"),
    ),
    "a transform without a seed": (transform("Jitter"), "Run twice", "Jitter.__call__", "global generators"),
    "a transform's counter": (transform("Cycling"), "Stopped", "Cycling.__call__", "global generators"),
}
QUICK = ("a transform's counter",)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FAULTS]
)
def test_a_fault_is_found_and_named(name, capsys):
    settings, *named = FAULTS[name]
    with pytest.raises(RunError, match="does not hold"):
        execute(job("dataset=toy", "debug=verify", *settings.split()))
    findings = capsys.readouterr().out.rpartition(" ...\n")[2].partition("Not covered")[0]
    assert [each for each in named if each not in findings] == [], findings


SOUND = [
    "trainer.accumulate_grad_batches=2 trainer.val_check_interval=1 trainer.precision=bf16-mixed",
    "callbacks=ema model._target_=toy.broken.LocalNoise virtual_devices=3",
    "callbacks=finetune callbacks.finetune.frozen=[body] trainer.max_epochs=5",
    "+callbacks.mixing._target_=toy.faults.Mixing virtual_devices=4",
    f"{layer('toy.faults.RankNoise')} virtual_devices=2",
    "callbacks=swa trainer.max_epochs=5",
    "model._target_=toy.tasks.Gan +optimizers.generator.lr=0.1 +optimizers.critic.lr=0.01",
]


@pytest.mark.parametrize(
    "settings", [SOUND[0], *(pytest.param(each, marks=pytest.mark.slow) for each in SOUND[1:])]
)
def test_sound_code_passes_and_the_gaps_are_named(settings, capsys):
    execute(job("dataset=toy", "debug=verify", *settings.split()))
    output = capsys.readouterr().out
    assert "The promise holds" in output and "batches of an epoch" in output.partition("Not covered")[2]
    assert "On two devices: the same" in output


@pytest.mark.slow
def test_a_script_is_verified_too(capsys):
    assert in_a_fresh_process(stateful.verify, stateful.Swapping, {"virtual_devices": 2, "size": 24}) == 0
    assert "On two devices: the same" in capsys.readouterr().out
    with pytest.raises(RunError, match="does not hold"):
        in_a_fresh_process(stateful.verify, stateful.Faulty, {})
    output = capsys.readouterr().out
    assert "model.backbone.4 (Warming)" in output


EFFECTS = {
    "toy.broken.Normalised": ["body.4 uses batch statistics", "sync_batchnorm"],
    "toy.broken.Queueing": ["The buffer model.queue differs", "samestep.gather"],
    "toy.broken.Contrasting": ["In-batch negatives", "samestep.gather(features)"],
    "toy.broken.Ignoring": ["A mean over tokens", "samestep.mean(losses, mask=valid)"],
    "toy.broken.LocalNoise": ["LocalNoise draws random numbers"],
    "toy.Net": [],
    "toy.broken.Normalised trainer.sync_batchnorm=true": [],
}


@pytest.mark.parametrize(
    "model", [pytest.param(each, marks=[pytest.mark.slow] * ("Queue" not in each)) for each in EFFECTS]
)
def test_what_the_virtual_devices_change_is_named_with_its_mend(model, capsys):
    verifying = job("dataset=toy", "debug=verify", "virtual_devices=2", *f"model._target_={model}".split())
    in_a_fresh_process(_without_the_other_trials, verifying)
    output = capsys.readouterr().out
    assert [each for each in EFFECTS[model] if each not in output] == [], output
    assert ("on one: the same" in output) == ("But 2 virtual devices" not in output) == (not EFFECTS[model])


def _without_the_other_trials(verifying):
    trials._findings = lambda *_: ({}, [])
    main.start(verifying)
