"""replay.py train=true, and the comparison of its reports by samestep-runs."""

import json
import os
import re
import shlex
import shutil
import signal
import sys

import pytest
import torch
from harness import ROOT, TOY_CONF, Command, Python, Run, replay
from toy.planted import DEVICE, STEP

from samestep.errors import Diverged, RunError, UserError
from samestep.runs import layers, listing
from samestep.verification.report import NAME, Report

slow = pytest.mark.slow
CODE = (
    "model._target_=toy.planted.Net",
    "dataset._target_=toy.planted.read",
    "optimizer._target_=toy.planted.Adam",
)
PLANTED = ("dataset=toy", *CODE, "virtual_devices=4", "resume.keep_every_n_steps=4")
KERNEL = f"model.body.2 (Kernel) on device {DEVICE}"


def files_of(folder):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")
    }


@pytest.fixture
def again(tmp_path, capsys):
    """Returns all that the command has said, with its error. The run's folder must stay as it is."""

    def run(folder, step, *more, output="report"):
        before, _ = files_of(folder), capsys.readouterr()
        try:
            replay(f"checkpoint={folder}", f"step={step}", "train=true", f"output={tmp_path / output}", *more)
            ending = "exit 0"
        except UserError:
            raise
        except RunError as error:
            ending = f"{error}\nexit {error.exit_code}"
        assert files_of(folder) == before
        return capsys.readouterr().out + ending

    return run


@pytest.fixture
def runs(monkeypatch, capsys):
    """samestep-runs. Its replays are forked from the tests' server, which spares them the imports."""

    def forked(line, **_):
        command = Python(ROOT / "src/replay.py", *line[3:])
        return layers.subprocess.CompletedProcess(line, command.wait(), stderr=command.output)

    def run(*arguments, cold=False):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["samestep-runs", *map(str, arguments)])
            patch.setattr(listing.terminal, "forgive", lambda: None)
            if not cold:
                patch.setattr(layers.subprocess, "run", forked)
            try:
                listing.main()
            except SystemExit as ending:
                print(f"exit {ending.code}")
        return "".join(capsys.readouterr())

    return run


def reproduced(first, last):
    span = f"steps {first} to {last}" if first < last else f"step {last}"
    return f"The run is reproduced: it had the same samples and losses in {span}.\nexit 0"


# Faults in runs of four devices.


@pytest.mark.parametrize(
    ("fault", "devices", "fails_at", "named"),
    [
        ("nan", 1, STEP, f"the output of {KERNEL}, at step {STEP}."),
        pytest.param("nan", 4, STEP, f"the output of {KERNEL}, at step {STEP}.", marks=slow),
        pytest.param(
            "overflow", 1, STEP, f"the output of {KERNEL}, at step {STEP}.\nThe first NaN", marks=slow
        ),
        pytest.param("nan in loss", 1, STEP, f"the loss on device {DEVICE}, at step {STEP}.", marks=slow),
        (
            "nan in backward",
            1,
            STEP + 1,
            f"the gradient of the output of model.body.1 (Linear) on device {DEVICE}, at step {STEP}. It arises in "
            "the backward pass of model.body.2.",
        ),
        pytest.param(
            "nan in update",
            1,
            STEP + 1,
            f"the weights of head.bias after the update, at step {STEP}. It arises in the optimiser's update.",
            marks=slow,
        ),
    ],
)
def test_a_value_that_is_not_finite_is_found(
    fault, devices, fails_at, named, train, again, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOY_FAULT", fault)
    with pytest.raises(Diverged, match=f"To find the layer: .* step={fails_at} .*train=true"):
        train(*PLANTED, f"trainer.devices={devices}", dir=tmp_path / "run")
    said = again(tmp_path / "run", fails_at, *CODE)
    assert said.endswith(reproduced(5, fails_at))
    if fails_at != STEP:
        assert f"run this again with step={STEP}" in said
        said = again(tmp_path / "run", STEP, *CODE)
    assert f"The first value that is not finite is in {named}" in said
    with pytest.raises(UserError, match=f"beyond the run, which diverges at step {STEP}"):
        again(tmp_path / "run", STEP + 2, *CODE)
    monkeypatch.delenv("TOY_FAULT")
    assert f"step {fails_at}: the loss is" in (said := again(tmp_path / "run", fails_at, *CODE))
    assert (
        "the run's was not finite" in said
        and "either machine may be faulty" in said
        and said.endswith("exit 1")
    )


@slow
def test_so_is_a_gradient_that_a_save_has_noticed(train, again, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "nan in backward")
    with pytest.raises(Diverged, match=f"(?s)not finite after step {STEP}.* step={STEP} "):
        train(*PLANTED, f"resume.every_n_steps={STEP + 1}", dir=tmp_path / "run")
    said = again(tmp_path / "run", STEP, *CODE)
    assert "the backward pass of model.body.2." in said and said.endswith(reproduced(5, STEP))
    monkeypatch.delenv("TOY_FAULT")
    assert "the weights are finite, and the run's were not" in again(tmp_path / "run", STEP, *CODE)


@slow
def test_so_is_a_sample_that_is_not_finite(uninterrupted, train, again, tmp_path, monkeypatch):
    sample = uninterrupted(*PLANTED).trace[1]["samples"]["train"][-1]
    monkeypatch.setenv("TOY_BAD", f"train:{sample}:nan")
    with pytest.raises(Diverged, match="step=1 "):
        train(*PLANTED, dir=tmp_path / "run")
    assert "not finite is in the data on device 3, at step 1." in again(tmp_path / "run", 1, *CODE)
    said = again(uninterrupted(*PLANTED).dir, 3, *CODE)
    assert "first at step 1: the loss is not finite, and the run's was." in said and "Report" not in said


@pytest.mark.parametrize(
    ("fault", "devices", "shows_at", "named"),
    [
        (
            "kernel",
            1,
            STEP,
            "the output of model.body.2 (Kernel) on device 0. It arises in model.body.2 (Kernel), whose",
        ),
        pytest.param("flipped bit", 4, STEP, f"the output of {KERNEL}.", marks=slow),
        pytest.param(
            "backward kernel",
            1,
            STEP + 1,
            f"(Linear) on device {DEVICE}. It arises in the backward pass of model.body.2.",
            marks=slow,
        ),
        ("update", 1, STEP + 1, "the weights of head.bias after the update. The gradients are the same"),
        pytest.param("data", 1, STEP, "in the data on device 3.", marks=slow),
        pytest.param(
            "loss",
            1,
            STEP,
            f"in the loss on device {DEVICE}. The layers' outputs are the same",
            marks=slow,
        ),
        pytest.param(
            "hook", 1, STEP + 1, "the gradient of head.bias after Net.on_before_optimizer_step.", marks=slow
        ),
    ],
)
def test_a_silent_fault_is_found(
    fault, devices, shows_at, named, uninterrupted, train, again, runs, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOY_SAMPLE", str(uninterrupted(*PLANTED).trace[STEP]["samples"]["train"][-1]))
    monkeypatch.setenv("TOY_FAULT", fault)
    run = train(*PLANTED, f"trainer.devices={devices}")
    assert again(run.dir, STEP, *CODE, output="faulty").endswith(reproduced(5, STEP))
    monkeypatch.delenv("TOY_FAULT")
    said = again(run.dir, 9, *CODE, "from_step=0")
    assert f"NOT reproduced. It differs first at step {shows_at}: the loss" in said and said.endswith(
        "exit 1"
    )
    again(run.dir, STEP, *CODE, output="sound")
    said = runs(tmp_path / "sound" / NAME, tmp_path / "faulty" / NAME)
    assert f"They differ first at step {STEP}, in " in said and named in said and "exit 1" in said


# Sound runs.


@pytest.mark.parametrize(
    "settings",
    [
        "dataset=toy virtual_devices=3 trainer.accumulate_grad_batches=2 trainer.max_epochs=3 callbacks=ema",
        "dataset=stream virtual_devices=2 trainer.max_steps=7",
        *(
            pytest.param(each, marks=slow)
            for each in (
                "dataset=toy scheduler=plateau scheduler.patience=0 trainer.val_check_interval=2 best.keep=3",
                "dataset=toy trainer.devices=2 loader.per_device=true sampler=weighted loader.num_workers=1",
                "dataset=toy trainer.devices=2 trainer.use_distributed_sampler=false loader.per_device=true",
                "dataset=toy model._target_=toy.large.Deep trainer=fsdp trainer.devices=2 "
                "trainer.gradient_clip_val=0.1",
                "dataset=toy model._target_=toy.large.Deep trainer.activation_checkpointing=true virtual_devices=2",
                "dataset=toy model._target_=toy.tasks.Gan virtual_devices=2 +optimizers.generator.lr=0.1 "
                "+optimizers.critic.lr=0.01",
                "dataset=toy +callbacks.noise._target_=toy.Noise trainer.precision=bf16-mixed resume=epoch",
                "dataset=toy resume.skip_steps=[3,4] trainer.num_sanity_val_steps=1",
                "dataset=toys combine=mix trainer.max_steps=8",
                "dataset=template model=template trainer.max_steps=5 virtual_devices=2",
            )
        ),
    ],
)
def test_every_step_is_reproduced(settings, train, again):
    run = train(*settings.split(), "resume.keep_every_n_steps=3")
    code, last = [each for each in settings.split() if "_target_" in each], run.result["step"] - 1
    for step in range(last + 1):
        said = again(run.dir, step, *code)
        assert re.search(
            rf"All values of step {step} are finite.\nThe run is reproduced.* {step}.\nexit 0", said
        )
    assert again(run.dir, last, *code, "from_step=0").endswith(reproduced(0, last))
    with pytest.raises(UserError, match=f"beyond the run, whose last step is {last}"):
        again(run.dir, last + 1, *code)


@pytest.mark.slow
def test_the_report_has_each_device_and_is_the_same_from_any_start(uninterrupted, again, runs, tmp_path):
    run = uninterrupted(*PLANTED)
    said = again(run.dir, 9, *CODE, output="near")
    assert said.endswith(reproduced(8, 9))
    assert re.search(r"model.head \(Linear\) +output( +[\d.e-]+){4} *\n +gradient( +[\d.e-]+){4}", said)
    assert re.search(r"head.bias( +[\d.e-]+){6}", said)
    (update,) = [each for each in Report.read(tmp_path / "near" / NAME).events if each["kind"] == "update"]
    again(run.dir, 0, *CODE, output="first")
    (first,) = [each for each in Report.read(tmp_path / "first" / NAME).events if each["kind"] == "update"]
    assert first["values"]["the update of head.bias"][1] == pytest.approx(
        0.05, rel=1e-4
    )  # Adam's is its rate
    assert update["values"] != first["values"]
    again(run.dir, 9, *CODE, "from_step=0", output="far")
    assert (
        runs(tmp_path / "near" / NAME, tmp_path / "far" / NAME)
        == "The reports agree in every bit of step 9.\n"
    )
    (tmp_path / "cut.jsonl").write_text("".join((tmp_path / "far" / NAME).read_text().splitlines(True)[:9]))
    for other, message in {
        tmp_path / "first" / NAME: "of the steps 9 and 0",
        tmp_path / "cut.jsonl": "not a whole report",
        run.dir / "trace.jsonl": "not a whole report",
        tmp_path / "gone.jsonl": "Cannot read",
    }.items():
        assert message in (said := runs(tmp_path / "near" / NAME, other)) and "exit 2" in said


@pytest.mark.slow
def test_a_stopped_run_from_a_damaged_checkpoint_and_from_none(train, again, tmp_path):
    settings = ("dataset=toy", "virtual_devices=2", "trainer.accumulate_grad_batches=2", "best.split=null")
    run = train(*settings, dir=tmp_path / "run", stop_at="train after 7")
    assert again(run.dir, 3).endswith(reproduced(3, 3))
    assert "No step could be checked against the run. Its trace.jsonl lacks step 5." in again(run.dir, 5)
    with pytest.raises(UserError, match="beyond the run, whose last step is 5"):
        again(run.dir, 6)
    run.path("previous").write_bytes(run.path("previous").read_bytes()[:-99])
    assert again(run.dir, 3).endswith(reproduced(0, 3))
    shutil.rmtree(run.dir / "checkpoints")
    assert again(run.dir, 3).endswith(reproduced(0, 3))


@slow
def test_a_run_that_was_made_longer(train, again, tmp_path):
    settings = ("dataset=toy", "scheduler=cosine_by_step", "best.split=null", "resume.keep_every_n_steps=5")
    train(*settings, dir=tmp_path / "run")
    run = train(*settings, "trainer.max_epochs=4", dir=tmp_path / "run")
    assert again(run.dir, 9).endswith(reproduced(5, 9)) and again(run.dir, 14).endswith(reproduced(10, 14))
    assert "The run was made longer" in again(run.dir, 14, "from_step=0")


@pytest.mark.slow
def test_a_fork(train, again, tmp_path):
    parent = train("dataset=toy", "resume.keep_every_n_steps=3", "best.split=null")
    fork = train(
        "dataset=toy", f"resume.fork={parent.path('step-000003')}", "optimizer.lr=0.01", "best.split=null"
    )
    assert again(fork.dir, 9).endswith(reproduced(5, 9))
    assert again(fork.dir, 6, "from_step=0").endswith(reproduced(3, 6))
    with pytest.raises(UserError, match="The fork began at step 3"):
        again(fork.dir, 2)
    shutil.rmtree(parent.dir)
    with pytest.raises(UserError, match="no checkpoint from step 4 or before"):
        again(fork.dir, 4)


@slow
def test_a_compiled_run_takes_only_the_step_eagerly(train, again):
    code = "model._target_=toy.large.Deep"
    said = again(
        train("dataset=toy", code, "compile=true", "trainer.max_steps=3", "best.split=null").dir, 2, code
    )
    assert "in steps 0 to 1. Step 2 ran uncompiled" in said and "model.blocks.2.inner.1 (Tanh)" in said


@pytest.mark.slow
def test_no_hook_writes_into_the_run(train, again, tmp_path):
    code = ["+callbacks.diary._target_=toy.planted.Diary"]
    code += ["+callbacks.saver._target_=pytorch_lightning.callbacks.ModelCheckpoint"]
    more = (f"+callbacks.diary.file={tmp_path}/run/diary.txt", "+callbacks.saver.every_n_train_steps=1")
    run = train("dataset=toy", *code, *more, "logger=csv", dir=tmp_path / "run")
    assert (run.dir / "diary.txt").exists() and list(run.dir.glob("model_checkpoints/*.ckpt"))
    assert again(run.dir, 9, *code).endswith("9.\nexit 0")
    assert [each.name for each in tmp_path.glob("outputs/[!.]*")] == []
    with pytest.raises(UserError, match=r"asks to run 'toy\.planted\.Diary'"):
        again(run.dir, 9, code[1])


@pytest.mark.slow
def test_the_published_weights_are_compared_too(train, again, tmp_path, caplog):
    run = train("dataset=toy", dir=tmp_path / "run")
    assert again(run.dir, 9, "from_step=0").endswith(reproduced(0, 9))
    assert "WARNING  samestep" not in caplog.text
    checkpoint = run.checkpoint("last")
    checkpoint["state_dict"]["head.bias"][0] += 1e-3
    torch.save(checkpoint, run.path("last"))
    assert "step 9: head.bias is then not as in last.ckpt." in again(run.dir, 9, output="other")
    (run.dir / "trace.jsonl").unlink()
    assert again(run.dir, 2, output="third").endswith("exit 1")


@pytest.mark.slow
def test_what_has_changed_is_named(uninterrupted, again, tmp_path, monkeypatch):
    run = Run(shutil.copytree(uninterrupted(*PLANTED).dir, tmp_path / "run"))
    said = again(run.dir, 4, *CODE, "dataset.seed=1", "from_step=0")
    assert "These are not the run's: data, dataset.seed." in said and "faulty" not in said
    lines = run.trace
    lines[2]["samples"]["train"].reverse()
    (run.dir / "trace.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    monkeypatch.setattr("numpy.__version__", "9.0")
    said = again(run.dir, 3, *CODE)
    assert "first at step 2: the batch holds other samples" in said and re.search(r"NumPy \S+ -> 9.0", said)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train=true optimizer.lr=0.1", "The run has optimizer.lr=0.05, and the command asks for 0.1"),
        ("train=true debug=anomaly", "debug=anomaly has no effect"),
        ("train=true from_step=4", "from_step=4 is after step=3"),
        ("train=true model._target_=toy.planted.Fetching from_step=0", "takes dataloader_iter"),
        ("from_step=0", "Add train=true"),
        ("train=true output={run}/report", "lies within the run"),
        ("train=true checkpoint={run}/provenance", "needs the folder of a run"),
    ],
)
def test_a_mistake_is_named(arguments, message, uninterrupted):
    run = uninterrupted(*PLANTED)
    with pytest.raises(UserError, match=message):
        replay(f"checkpoint={run.dir}", "step=3", *CODE, *arguments.format(run=run.dir).split())


# As a user types it.


@slow
def test_the_command_in_the_message_of_a_diverged_run(tmp_path):
    broken = {"env": {"TOY_FAULT": "nan"}}
    code = (
        "+callbacks.noise._target_=toy.Noise",
        "scheduler=cosine",
        "scheduler._target_=samestep.schedules.cosine",
    )
    failed = Command(*PLANTED, *code, f"run.dir={tmp_path}/my run", **broken)
    assert failed.wait() == 1
    _, script, *arguments = shlex.split(failed.output.partition("To find the layer: ")[2].splitlines()[0])
    assert (shown := Python(script, *arguments, **broken)).wait() == 0, shown.output
    assert f"not finite is in the output of {KERNEL}" in shown.output and "warning" not in shown.output
    assert (tmp_path / f"outputs/replay-my run-{STEP}" / NAME).is_file()
    assert Python(script, *arguments).wait() == 1


def at_a_breakpoint(run, keys, tmp_path):
    arguments = (f"checkpoint={run.dir}", f"step={STEP}", "train=true", *CODE)
    environment = {"TOY_FAULT": "breakpoint", "TMPDIR": str(tmp_path / "tmp")}
    (tmp_path / "tmp").mkdir()
    return Command(
        *arguments,
        script="replay",
        env=environment,
        prefix=("bash", "-c", f'exec "$@" <{keys}', "bash", sys.executable),
    )


@slow
def test_a_debugger_stops_in_the_step(uninterrupted, tmp_path):
    (keys := tmp_path / "keys").write_text(
        "p 'at', os.getpid(), now['step'], dist.get_rank(), x.shape[1]\nc\n"
    )
    command = at_a_breakpoint(uninterrupted(*PLANTED), keys, tmp_path)
    assert command.wait() == 0, command.output
    assert f"(Pdb) ('at', {command.process.pid}, {STEP}, {DEVICE}, 8)" in command.output
    assert "The run is reproduced" in command.output


@slow
def test_ctrl_c_ends_it_at_once_and_leaves_nothing(uninterrupted, tmp_path):
    os.mkfifo(keys := tmp_path / "keys")
    command = at_a_breakpoint(uninterrupted(*PLANTED), keys, tmp_path)
    with keys.open("w"):
        command.until(lambda: "(Pdb)" in command.output)
        assert list(tmp_path.glob("tmp/*/probe"))
        command.process.send_signal(signal.SIGINT)
        assert command.wait(timeout=30) == 130
    assert not list(tmp_path.glob("tmp/*/probe"))


# Two runs.

WITH = (f"--replay-with=--config-dir={TOY_CONF}", "--replay-with=trainer.accelerator=cpu")


@slow
def test_two_runs_part_in_an_update(train, runs):
    parent = train("dataset=toy", "resume.keep_every_n_steps=4")
    fork = train("dataset=toy", f"resume.fork={parent.path('step-000004')}", "optimizer.lr=0.01")
    said = runs(parent.dir, fork.dir, "--layers", *WITH, cold=True)
    assert "They part at step 5, in loss" in said and "exit" not in said
    assert (
        "They differ first at step 4, in the weights of body.1.weight after the update. The gradients are"
        in said
    )


@slow
def test_two_runs_whose_weights_part_long_before_their_losses(train, runs):
    code = ("model._target_=toy.planted.Late", "+callbacks.own._target_=toy.planted.Unnoticed")
    one, other = (train("dataset=toy", *code, f"+callbacks.own.by={by}").dir for by in (0, 1))
    said = runs(one, other, "--layers", *WITH)
    assert "asks to run 'toy.planted." in said and "--replay-with=ARGUMENT" in said and "exit 2" in said
    said = runs(one, other, "--layers", *WITH, *(f"--replay-with={each}" for each in code))
    assert "They part at step 7" in said
    assert "They differ first at step 2, in the weights of spare after Unnoticed.on_train_batch_end." in said


@slow
def test_two_runs_that_part_by_their_machines(uninterrupted, train, runs, monkeypatch):
    sound = uninterrupted(*PLANTED)
    monkeypatch.setenv("TOY_FAULT", "kernel")
    faulty = train(*PLANTED)
    monkeypatch.delenv("TOY_FAULT")
    said = runs(sound.dir, faulty.dir, "--layers", *WITH, *(f"--replay-with={each}" for each in CODE))
    assert f"{faulty.dir}: The run is NOT reproduced" in said and f"{sound.dir}: The" not in said
    assert "by their code, their data or their machines" in said


def test_layers_needs_two_runs_and_a_list_needs_no_torch(uninterrupted, runs):
    run = uninterrupted(*PLANTED)
    assert "--layers compares two runs, and these are 1" in runs(run.dir, "--layers")
    assert "is for --layers" in runs(run.dir, *WITH)
    code = "import sys; from samestep.runs import listing; listing.main(); sys.exit('torch' in sys.modules)"
    assert (command := Python("-c", code, run.dir, prefix=(sys.executable,))).wait() == 0, command.output
