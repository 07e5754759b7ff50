"""No hang: ranks and loader workers that block, freeze or die."""

from types import SimpleNamespace

import pytest
from harness import Command, Python, Run, assert_identical
from toy.mishaps import TASK, spawn_ranks

from samestep.errors import Crash, Lost, Stopped
from samestep.system import heartbeat, watchdog
from samestep.system.stacks import Whereabouts

TWO = (*TASK, "trainer.devices=2")
WORKERS = "loader.num_workers=1"
STALL, STOP = "run.stall_timeout=5", "resume.stop_timeout=6"
slow, real_time = pytest.mark.slow, pytest.mark.real_time


@pytest.fixture(autouse=True)
def _by_the_quick_clock(request):
    if "real_time" not in request.keywords:
        request.getfixturevalue("quick_clock")


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


@pytest.fixture
def mishap(monkeypatch):
    return lambda plan: monkeypatch.setenv("TOY_MISHAP", plan)


@pytest.fixture
def reference(uninterrupted):
    return uninterrupted(*TWO)


@pytest.fixture
def sample(reference):
    """One that the last rank loads for step 3."""
    return reference.trace[3]["samples"]["train"][-1]


@pytest.mark.parametrize(
    ("plan", "blame", "saved"),
    [
        pytest.param("loss 3 freeze", "Rank 1 is frozen", 4, marks=slow),  # it is woken, and ends its step
        pytest.param("loss 3 freeze first", "Rank 0 is frozen", 4, marks=slow),
        pytest.param(
            "loss 3 block", r"Rank 1 is stuck at .*mishaps.py.* in _block", 0, marks=[slow, real_time]
        ),
        pytest.param("evaluate 5 block", r"Rank 1 is stuck at .*mishaps.py.* in _block", 0, marks=slow),
        pytest.param(
            "sample {} block",
            r"Rank 1 waits for a loader worker. Its child, process \d+, is stuck at .* in _block",
            3,
            marks=real_time,  # it has a second to spare, which the quick clock could skip
        ),
    ],
)
def test_a_stall_names_the_process_at_fault(
    plan, blame, saved, train, run, mishap, reference, sample, capsys
):
    mishap(plan.format(sample))
    with pytest.raises(Lost, match=f"No progress for 5 s, at step .. {blame}") as stall:
        train(*TWO, WORKERS, STALL, STOP, dir=run.dir)
    waiting = 1 if "first" in plan else 0
    assert f"Rank {waiting} is here:" in capsys.readouterr().out and f"Rank {waiting} is stuck" not in str(
        stall.value
    )
    assert stall.value.exit_code == 1
    assert (run.result["status"], run.result["error"]) == ("interrupted", str(stall.value))
    assert run.checkpoint("last")["global_step"] == saved
    assert_identical(train(*TWO, dir=run.dir), reference)


@pytest.mark.parametrize(
    ("plan", "saved"),
    [
        ("loss 3 signal first; loss 3 freeze", 4),
        pytest.param("batch-end 3 signal first; sample {} block", 3, marks=[slow, real_time]),
        pytest.param("loss 3 signal first; loss 3 block", 0, marks=slow),
        pytest.param("loss 3 signal+block", 0, marks=[slow, real_time]),
    ],
)
def test_a_stop_ends_the_job_and_saves_if_it_can(plan, saved, train, run, mishap, reference, sample, capsys):
    mishap(plan.format(sample))
    with pytest.raises(Stopped) as stop:
        train(*TWO, WORKERS, STOP, dir=run.dir)
    assert ("has not stopped within resume.stop_timeout=6 s" in capsys.readouterr().out) == (saved == 0)
    assert (stop.value.exit_code, run.result["status"], run.result["step"]) == (143, "interrupted", saved)
    assert_identical(train(*TWO, dir=run.dir), reference)


@slow
@pytest.mark.parametrize("plan", ["sample {} block", pytest.param("loss 3 block", marks=real_time)])
def test_max_time_holds_whatever_blocks(plan, train, run, mishap, sample):
    mishap(plan.format(sample))
    with pytest.raises(Stopped):
        train(*TWO, WORKERS, STOP, "trainer.max_time=5", dir=run.dir)


@slow
def test_a_save_that_makes_progress_is_waited_for(train, run, mishap):
    mishap("loss 3 slow+signal first")
    with pytest.raises(Stopped):
        train(*TWO, "resume.stop_timeout=4", dir=run.dir)
    assert run.checkpoint("last")["global_step"] == 4


@slow
@pytest.mark.parametrize("plan", ["prepare 0 dawdle first", "loss 3 debug"])
@pytest.mark.parametrize("devices", [1, 2])
def test_preparing_data_and_debugging_are_no_stall(plan, devices, run):
    settings = (*TASK, f"trainer.devices={devices}", f"run.dir={run.dir}", "run.stall_timeout=4")
    command = Command(*settings, env={"TOY_MISHAP": plan})
    assert command.wait() == 0, command.output
    assert run.dir.with_name(plan).exists() and "No progress" not in command.output


@pytest.mark.parametrize(
    ("plan", "code", "said"),
    [
        pytest.param("loss 3 block later", 1, "in _block", marks=slow),
        pytest.param("backward 3 block later", 1, "in _block", marks=slow),
        pytest.param("loss 3 debug later", 0, "(Pdb)", marks=slow),
        ("backward 3 signal later", 143, "continue from step 4"),
    ],
)
def test_a_later_turn_is_watched_debugged_and_stopped_like_the_first(plan, code, said, run):
    settings = (
        "dataset=toy",
        "model._target_=toy.mishaps.Waiting",
        "virtual_devices=3",
        f"run.dir={run.dir}",
    )
    command = Command(*settings, "run.stall_timeout=4", "resume.stop_timeout=4", env={"TOY_MISHAP": plan})
    assert command.wait() == code and said in command.output, command.output
    assert ("is stuck at" in command.output) == ("block" in plan)


@slow
@real_time
def test_ranks_that_are_spawned_as_on_macos_train_and_are_watched(run, reference):
    def command(*more, **options):
        return Command(*TWO, f"run.dir={run.dir}", *more, before=[spawn_ranks], **options)

    stalled = command("run.stall_timeout=3", "resume.stop_timeout=2", env={"TOY_MISHAP": "loss 3 block"})
    assert stalled.wait(linger=5) == 1 and "Rank 1 is stuck at" in stalled.output, stalled.output
    assert (again := command()).wait(linger=5) == 0, again.output
    assert_identical(run, reference)


@pytest.mark.parametrize(
    ("plan", "options"),
    [
        ("sample {} die; loss 7 die first", [WORKERS]),
        pytest.param("loss 3 freeze; loss 7 block", [STALL, STOP], marks=slow),
        pytest.param("loss 3 die; evaluate 10 die", ["resume=never"], marks=slow),
    ],
)
def test_restarts_reach_the_same_model(plan, options, train, run, mishap, reference, sample, capsys):
    mishap(plan.format(sample))
    assert_identical(train(*TWO, *options, "run.max_restarts=2", dir=run.dir), reference)
    assert "Restarting (2 of run.max_restarts=2)" in capsys.readouterr().out
    assert run.result["error"] is None and not run.dir.with_name("run~2").exists()


@pytest.mark.parametrize(
    "plan",
    [
        "loss 3 kill-workers-in-a-save first",
        pytest.param("loss 3 kill-workers", marks=slow),
        pytest.param("evaluate 5 kill-workers first", marks=slow),
        pytest.param("batch-end 3 kill-workers", marks=slow),
    ],
)
def test_a_workers_death_cuts_no_step_or_save_short(plan, train, run, mishap, reference):
    mishap(plan)
    with pytest.raises(Lost, match="A loader worker was killed"):
        train(*TWO, WORKERS, dir=run.dir)
    assert run.checkpoint("last")["global_step"] >= 3 and run.result["status"] == "interrupted"
    assert_identical(train(*TWO, dir=run.dir), reference)


@pytest.mark.parametrize(
    ("plan", "kind", "message", "restarts"),
    [
        ("loss 3 die always", Lost, "Rank 1 was killed by SIGKILL.*\n.*twice at the same step", 1),
        pytest.param("loss 1 die; loss 2 die; loss 3 die", Lost, "killed by SIGKILL", 2, marks=slow),
        pytest.param("loss 3 raise", Crash, "PlannedCrash", 0, marks=slow),
    ],
)
def test_restarts_give_up(plan, kind, message, restarts, train, run, mishap, capsys):
    mishap(plan)
    with pytest.raises(kind, match=message):
        train(*TWO, "run.max_restarts=2", dir=run.dir)
    assert capsys.readouterr().out.count("Restarting") == restarts


@slow
@pytest.mark.parametrize(
    ("plan", "option", "code", "message"),
    [
        ("loss 3 block", STALL, 1, "Rank 0 is stuck at"),
        ("sample 0 block", STALL, 1, "Rank 0 waits for a loader worker"),
        ("sample 0 block", f"{STALL} resume.stop_timeout=null", 1, "No progress"),
        ("sample 0 die", STALL, 1, "A loader worker was killed"),
        ("loss 3 signal+block", "seed=0", 143, "has not stopped within"),
        ("loss 3 die", "run.max_restarts=1", 0, "Restarting"),
    ],
)
def test_one_device(plan, option, code, message, train, run):
    command = Command(*TASK, WORKERS, STOP, *option.split(), f"run.dir={run.dir}", env={"TOY_MISHAP": plan})
    assert command.wait(linger=10) == code, command.output
    assert message in command.output and "Traceback" not in command.output
    assert run.result["status"] == ("interrupted" if code else "finished")
    again = Command(*TASK, f"run.dir={run.dir}")
    assert again.wait() == 0, again.output
    assert_identical(run, train(*TASK))


@slow
def test_a_stall_in_an_evaluation_is_no_pre_emption(train):
    checkpoint = f"checkpoint={train(*TASK).path()}"
    settings = (checkpoint, *TASK[1:], STALL)
    command = Command(*settings, script="eval", quick=False, env={"TOY_MISHAP": "evaluate 0 block"})
    assert command.wait() == 1 and "Rank 0 is stuck at" in command.output, command.output


SCRIPT = """
import sys, torch, samestep
from pytorch_lightning import Trainer
from pytorch_lightning.demos.boring_classes import BoringModel
from toy import mishaps

class Model(BoringModel):
    def training_step(self, batch, batch_idx):
        mishaps.reach("loss", self.global_step)
        return super().training_step(batch, batch_idx)

trainer = Trainer(max_epochs=1, accelerator="cpu", devices=2, logger=False, enable_checkpointing=False)
loader = torch.utils.data.DataLoader(torch.zeros(40, 32), 2)
samestep.fit(trainer, Model(), loader, folder=sys.argv[1], stall_timeout=5, stop_timeout=6)
"""


@slow
@real_time  # Lightning starts a new interpreter, which has no other clock
def test_a_script_ends_with_its_frozen_rank(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = Python(tmp_path / "script.py", tmp_path / "run", env={"TOY_MISHAP": "loss 3 freeze"})
    assert command.wait(linger=10) == 1, command.output
    assert "No progress for 5 s, at step 3" in command.output and "is frozen" in command.output


class Looks:
    """A watchdog of one rank, with a clock and a survey that the test controls."""

    def __init__(self, monkeypatch):
        self.now, self.stack, self.meanwhile = 0, "in work", lambda: None
        monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(heartbeat, "own", heartbeat.shared())
        self.dog = watchdog.Watchdog(stall_timeout=4)
        self.dog.heartbeats[0], self.dog.pids[0] = heartbeat.own, None
        monkeypatch.setattr(self.dog, "_send", lambda number: None)

    def survey(self, pids):
        self.meanwhile()
        return [Whereabouts("Rank 0", "running", self.stack)]

    def stalls_within(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.dog.is_overdue(self)
        return self.dog.stall is not None


@pytest.mark.parametrize("before", [heartbeat.rest, heartbeat.beat])
def test_a_batch_that_comes_while_the_watchdog_looks_is_progress(before, monkeypatch):
    looks = Looks(monkeypatch)
    before()
    looks.meanwhile = heartbeat.beat
    assert not looks.stalls_within(6)
    looks.meanwhile = lambda: None
    assert looks.stalls_within(6)


def test_a_step_may_end_after_the_debugger_has_let_go(monkeypatch):
    looks = Looks(monkeypatch)
    heartbeat.beat()
    looks.stack = "in interaction"
    assert not looks.stalls_within(10)
    looks.stack = "in work"  # a second before the next look
    assert not looks.stalls_within(4)
    assert looks.stalls_within(4)
