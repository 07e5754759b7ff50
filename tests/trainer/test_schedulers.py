"""Under manual optimisation, a task's schedulers are stepped once: by the task, or else by the run."""

import pytest

from samestep.errors import UserError


def rates(run):
    return [float(row["lr"]) for row in run.rows]


def settings(name, scheduler="cosine"):
    return "dataset=toy", f"model._target_=toy.{name}", f"scheduler={scheduler}", "trainer.max_epochs=4"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("StepsUnderADecorator", "cosine_by_step"),
        ("StepsAtTheEpochsEnd", "cosine"),
        ("OnlyReadsItsRate", "cosine"),
    ],
)
def test_the_rates_are_those_of_automatic_optimisation(name, scheduler, train, tmp_path):
    own = settings(f"tunable.{name}", scheduler)
    train(*own, dir=tmp_path / "run", stop_at="validating after 10")
    assert rates(train(*own, dir=tmp_path / "run")) == rates(train(*settings("Net", scheduler)))


@pytest.mark.slow
def test_a_task_that_steps_them_in_its_own_rhythm_must_say_so(train):
    with pytest.raises(UserError, match="steps_schedulers = True"):
        train(*settings("tunable.StepsRarely"))
    assert len(set(rates(train(*settings("tunable.DeclaresIt"))))) == 2
