"""The way in: flags, and the process in which one device trains."""

import pstats
import subprocess
import sys

import pytest
from harness import ROOT, TOY_CONF, Command, job, with_defaults
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from samestep.commands.launch.command_line import FLAGS_WITH_A_VALUE, flags_last, for_hydra

OVERRIDES = ["dataset=roads", "~seed", "+a=--b", "seed=0,1"]


@pytest.mark.parametrize(
    "flag",
    ["--multirun", "-m", "--cfg job", "--cfg=job", "--info", "--info config", "--config-dir a=b", "-cn eval"],
)
def test_a_flag_works_in_any_position(flag):
    expected = get_args_parser().parse_args([*OVERRIDES, *flag.split()])
    for at in range(len(OVERRIDES) + 1):
        arguments = [*OVERRIDES[:at], *flag.split(), *OVERRIDES[at:]]
        assert get_args_parser().parse_args(flags_last(arguments)) == expected


NAMES = ["données.csv", "flow (1).csv", "flow(1)", "it's.csv", "Müller", "流量.csv", "year=2020/a&b#1;c.csv"]
NAMES += ["[2020] flow.csv", "~/a b/{x}!.csv", 'say "hi"', "ü\\", "range (old).csv"]


def parsed(*arguments):
    return OverridesParser.create().parse_override(for_hydra(list(arguments), "train")[0])


@pytest.mark.parametrize("name", NAMES)
def test_a_name_needs_no_quotes_for_hydra(name):
    assert parsed(f"a={name}").value() == name
    assert parsed(f"a=[{name},b]").value() == [name, "b"]
    assert list(parsed(f"a=b,{name}", "-m").sweep_iterator(lambda each: getattr(each, "text", each))) == [
        "b",
        name,
    ]


@pytest.mark.parametrize(
    "value", ["null", "1e-3", "[1,[2]]", "{a:1}", "'ü'", "${seed}", "1,2", "range(1,3)", "a b", ""]
)
def test_what_hydra_can_read_is_left_alone(value):
    arguments = [f"a={value}", "--config-dir", "ü=ü", "--cfg=job"]
    assert for_hydra(arguments, "train") == arguments


@pytest.mark.parametrize("value", ["linspace(0,1,5)", "(384,128)", "[64,128", "{a:1,b:ü}", "1,2)"])
@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_a_slip_does_not_become_text(value, flags):
    with pytest.raises(HydraException):
        parsed(f"a={value}", *flags)


def test_nested_lists_keep_their_form():
    assert parsed("a=[a,[ü,b]]").value() == ["a", ["ü", "b"]]
    assert for_hydra(["a=[é,b],[c]", "hydra.mode=MULTIRUN"], "train")[0] == "a=['é',b],[c]"


def test_a_quoted_name_reaches_the_config():
    cfg = job("dataset=toy", "run.name=Müller", "dataset.root=${paths.outputs}/flow (1), né").cfg
    assert (cfg["run"]["name"], cfg["dataset"]["root"]) == (
        "Müller",
        f"{cfg['paths']['outputs']}/flow (1), né",
    )


def test_the_way_in_imports_no_torch():
    code = "import sys, samestep.commands.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_hydra_has_no_other_flag_that_needs_a_value():
    flags = [
        name
        for action in get_args_parser()._actions
        if action.nargs is None
        for name in action.option_strings
    ]
    assert sorted(flags) == sorted(FLAGS_WITH_A_VALUE)


@pytest.mark.slow
def test_a_profiler_sees_the_training_steps(tmp_path):
    command = Command("dataset=toy", launcher=["-m", "cProfile", "-o", tmp_path / "profile"])
    assert command.wait() == 0, command.output
    calls = {
        name: counts[0] for (_, _, name), counts in pstats.Stats(str(tmp_path / "profile")).stats.items()
    }
    assert calls["save_if_due"] == 10


@pytest.mark.slow
def test_a_debugger_stops_in_the_loss_and_after_a_crash():
    line = [sys.executable, "-m", "pdb", ROOT / "src/train.py", f"hydra.searchpath=[{TOY_CONF}]"]
    crash = (
        "+callbacks.crash._target_=toy.Events",
        "+callbacks.crash.at=train after 1",
        "+callbacks.crash.how=crash",
    )
    source = ROOT / "tests/toy/__init__.py"
    number = next(n for n, text in enumerate(source.read_text().splitlines(), 1) if "odd = batch" in text)
    typed = f"break {source}:{number}\ncontinue\np features.shape\ncontinue\np moment\nquit\nquit\n"
    line += with_defaults(["dataset=toy", *crash])
    done = subprocess.run(line, input=typed, capture_output=True, text=True, timeout=300)
    assert "torch.Size([5, 8])" in done.stdout and "'train after 1'" in done.stdout, done.stdout + done.stderr
