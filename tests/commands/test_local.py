"""What a command sets before it imports torch."""

import os
import sys

import psutil
import pytest

from samestep.commands.launch import local


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's cores")
@pytest.mark.parametrize(
    ("busy", "is_shared"), [([0, 20, 100], False), ([100, 0, 0], True), ([40, 40, 0], True)]
)
def test_only_work_on_its_own_cores_makes_threads_sleep(busy, is_shared, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(psutil, "cpu_percent", lambda **_: busy)
    assert local._cores_are_shared() == is_shared
