"""A run of format 4, whose frozen weights lie in a folder of their own, opens and goes on to where it once led."""

import shutil
from pathlib import Path

import torch
from harness import TOY_CONF, Run
from released import cases
from released.checks import assert_same_course, continued

import samestep

KEPT = Path(__file__).with_name("format-4")


def test_a_stopped_run_is_found_and_continues(tmp_path, monkeypatch, notes):
    monkeypatch.chdir(tmp_path)
    (stopped,) = map(Run, shutil.copytree(KEPT / "stopped", tmp_path / "outputs").iterdir())
    expected = Run(KEPT / "finished" / stopped.dir.name)
    assert torch.load(stopped.path("last"))["samestep"]["format"] == 4
    continued([*cases.FORMAT_4.split(), cases.EXACT], stopped.path("last"), notes)
    assert_same_course(stopped, expected.trace, expected.rows)
    for ours in (
        stopped.checkpoint("best")["state_dict"],
        samestep.load(expected.dir, TOY_CONF).state_dict(),
    ):
        torch.testing.assert_close(ours, expected.checkpoint("best")["state_dict"], rtol=0, atol=1e-8)
