"""The cases of cases.py, without a GPU."""

import pytest
from devices import cases
from harness import in_a_fresh_process
from strategy.test_same_bits import PACKAGES

TURNS = "virtual_devices=4"


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def run(case, *arguments):
    if package := PACKAGES.get(next(each for each in arguments if each in cases.TASKS)):
        pytest.importorskip(f"samestep.tasks.{package}")
    return in_a_fresh_process(case, *arguments)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, []) for name in ("toy", "retrieval", "stid", "agcrn", "gpt")),
        ("stid", [TURNS]),
        *(slow(name, [TURNS]) for name in ("toy", "retrieval", "gpt", "timm", "bert")),
        *(slow(name, []) for name in ("ddgcrn", "timm", "bert")),
    ],
    ids=str,
)
def test_a_run_resumes_exactly_on_a_second_device(name, options):
    run(cases.resumes_exactly, "pretend", name, " ".join(options))


@pytest.mark.parametrize(
    ("name", "options", "waits"),
    [
        *((name, [], 0) for name in ("retrieval", "stid", "agcrn", "ddgcrn", "gpt")),
        slow("toy", [], 0),
        ("stid", [TURNS], 0),
        # torch's own average of the weights asks twice how many it has seen.
        slow("timm", [], 2),
        slow("timm", [TURNS], 2),
        slow("toy", [TURNS], 0),
        slow("retrieval", [TURNS], 0),
    ],
    ids=str,
)
def test_how_often_a_step_waits_for_the_device(name, options, waits):
    found = run(cases.waits_in_a_step, name, *options)
    assert sum(found.values()) == waits, found


@pytest.mark.slow
def test_a_study_on_a_second_device_is_that_on_the_cpu():
    pytest.importorskip("samestep.federated")
    on_it, on_the_cpu = (run(cases.study, device, "stid") for device in ("pretend", "cpu"))
    assert on_it == pytest.approx(on_the_cpu, rel=1e-5)


def test_the_stand_in_counts_each_kind_of_wait():
    assert in_a_fresh_process(cases.waits_of_each_kind) == dict.fromkeys(cases.WAITING, True) | {
        "none": False
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "message"), [("Stray", "on one device, but found pretend:0 and cpu"), ("Impatient", None)]
)
def test_the_stand_in_notices_mistakes(mistake, message):
    arguments = (cases.waits_in_a_step, "toy", f"model._target_=toy.broken.{mistake}")
    if message:
        with pytest.raises(RuntimeError, match=message):
            run(*arguments)
    else:
        assert run(*arguments) == {"aten._local_scalar_dense": 1, "aten.nonzero": 1}


@pytest.mark.parametrize(
    "options",
    [
        ["trainer.precision=16-mixed"],
        slow(["trainer.precision=16-mixed", TURNS]),
        slow(["trainer.precision=bf16-mixed"]),
        slow(["compile=true"]),
    ],
    ids=str,
)
def test_a_run_resumes_exactly_on_the_cpu(options):
    run(cases.resumes_exactly, "cpu", "toy", " ".join(options))


@pytest.mark.slow
def test_a_run_moves_exactly_on_the_cpu():
    run(cases.resumes_exactly, "cpu", "toy", TURNS, "trainer.devices=2")
