"""replay.py, against the batches that the run's own `training_step` was given."""

import json
import shlex

import pytest
import torch
from harness import Command, replay
from PIL import Image

from samestep.errors import UserError

WATCHED = ("model._target_=toy.tunable.Watched", "trainer.max_epochs=3")


@pytest.fixture
def seen(tmp_path, monkeypatch):
    """The batches of a step, by batch and virtual device."""
    (folder := tmp_path / "seen").mkdir()
    monkeypatch.setenv("TOY_SEEN", str(folder))
    return lambda step: [torch.load(path, weights_only=False) for path in sorted(folder.glob(f"{step}-*"))]


def assert_replayed(checkpoint, step, expected, *more):
    folder = replay(f"checkpoint={checkpoint}", f"step={step}", WATCHED[0], *more)
    batches = torch.load(folder / "batches.pt", weights_only=False)
    assert expected and repr(batches) == repr(expected)
    torch.testing.assert_close(*(tensors_in(each) for each in (batches, expected)), rtol=0, atol=0)
    return folder


def tensors_in(value):
    if isinstance(value, dict | list | tuple):
        return [
            each
            for part in (value.values() if isinstance(value, dict) else value)
            for each in tensors_in(part)
        ]
    return [value] if torch.is_tensor(value) else []


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param("dataset=toy", marks=pytest.mark.slow),
        "dataset=toy virtual_devices=3 trainer.accumulate_grad_batches=2 run.trace=false seed=4",
        pytest.param(
            "dataset=toy virtual_devices=2 loader.per_device=true sampler=weighted", marks=pytest.mark.slow
        ),
        pytest.param(
            "dataset=toy dataset._target_=toy.curriculum trainer.limit_train_batches=3",
            marks=pytest.mark.slow,
        ),
        pytest.param("dataset=toys combine=mix", marks=pytest.mark.slow),
        "dataset=stream virtual_devices=2",
        pytest.param(
            "dataset=streams combine=mix trainer.accumulate_grad_batches=2 run.trace=false trainer.max_steps=7",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_step_is_rebuilt(settings, train, seen):
    run = train(*settings.split(), *WATCHED, "best.split=null", "trainer.limit_test_batches=0")
    own = [each for each in settings.split() if "_target_" in each]
    for step in range(run.result["step"]):
        assert_replayed(run.dir, step, seen(step), *own)
    with pytest.raises(UserError, match=f"beyond the run, whose last step is {step}"):
        replay(f"checkpoint={run.dir}", f"step={step + 1}", WATCHED[0], *own)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["toy", "stream"])
def test_so_is_a_step_that_is_still_to_come(data, train, seen, tmp_path):
    settings = (f"dataset={data}", *WATCHED, "best.split=null", "trainer.limit_test_batches=0")
    train(*settings)
    stopped = train(*settings, dir=tmp_path / "stopped", stop_at="train after 2")
    for step in (1, 2, 3, 9):
        assert_replayed(stopped.dir, step, seen(step))


@pytest.mark.slow
def test_each_step_is_cut_for_the_runs_virtual_devices(train, seen, tmp_path):
    settings = ("dataset=toy", *WATCHED, "best.split=null", "trainer.limit_test_batches=0")
    train(*settings, "trainer.devices=2", dir=tmp_path / "run", stop_at="train after 3")
    run = train(*settings, "loader.num_workers=1", dir=tmp_path / "run")
    assert [len(seen(step)) for step in (2, 3)] == [2, 2]
    for step in (2, 3, 4):
        assert_replayed(run.dir, step, seen(step))


def test_other_samples_than_the_traces_are_an_error(train):
    run = train("dataset=toy")
    lines = run.trace
    lines[3]["samples"]["train"].reverse()
    (run.dir / "trace.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    with pytest.raises(UserError, match="Step 3 now has other samples"):
        replay(f"checkpoint={run.dir}", "step=3")
    with pytest.raises(UserError, match="The data has changed"):
        replay(f"checkpoint={run.dir}", "step=2", "dataset.seed=1")


@pytest.mark.slow
def test_a_fork_replays_its_own_steps_from_its_first_on(train, seen, tmp_path):
    settings = ("dataset=tunable", *WATCHED, "best.split=null", "resume.keep_every_n_steps=5")
    settings += (f"resume.fork={train(*settings).path('step-000005')}", "+dataset.noise=5")
    fork = train(*settings, "resume=epoch", dir=tmp_path / "fork", stop_at="train after 6")
    assert_replayed(fork.dir, 5, seen(5))
    with pytest.raises(UserError, match="The fork began at step 5"):
        replay(f"checkpoint={fork.dir}", "step=4", WATCHED[0])


@pytest.mark.parametrize("hook", ["Louder", "Swapping"])
def test_a_hooks_change_to_the_data_is_warned_of(hook, train, caplog):
    run = train("dataset=tunable", f"+callbacks.own._target_=toy.tunable.{hook}")
    (caveat,) = json.loads((replay(f"checkpoint={run.dir}", "step=9") / "samples.json").read_text())[
        "caveats"
    ]
    assert "A hook has changed train.dataset.dataset." in caveat and caveat in caplog.text


@pytest.mark.slow
def test_the_tasks_picture_is_drawn_and_no_other_file_is_replaced(train, seen, tmp_path):
    run = train("dataset=toy", *WATCHED, "best.split=null", "trainer.limit_test_batches=0")
    for step in (2, 6):
        folder = assert_replayed(run.dir, step, seen(step), f"output={tmp_path}/mine")
        assert Image.open(folder / "batch-0-the-batch.png").format == "PNG"
        (about,) = json.loads((folder / "samples.json").read_text())["batches"]
        assert about["samples"] == run.trace[step]["samples"]
    (folder / "batches.pt").write_text("mine")
    with pytest.raises(UserError, match=r"batches\.pt exists, and is not an unchanged output"):
        replay(f"checkpoint={run.dir}", "step=2", WATCHED[0], f"output={folder}")


@pytest.mark.slow
def test_the_commands_in_the_message_of_a_diverged_run(tmp_path):
    settings = ("dataset=toy", "trainer.max_epochs=1", "trainer.devices=2")
    broken = {"env": {"TOY_BAD": "train:3:nan"}}
    failed = Command(*settings, **broken)
    assert failed.wait() == 1
    _, script, *arguments = shlex.split(failed.output.partition("To see the batch: ")[2])
    assert script.endswith("src/replay.py")
    assert (shown := Command(*arguments, script="replay", quick=False, **broken)).wait() == 0, shown.output
    (file,) = tmp_path.glob("outputs/replay-*/batches.pt")
    assert sum(batch["image"].isnan().flatten(1).any(dim=1).sum() for batch in torch.load(file)) == 1
    more = shlex.split(failed.output.partition("add to this command: ")[2].splitlines()[0])
    assert (skipping := Command(*settings, *more, **broken)).wait() == 0, skipping.output
