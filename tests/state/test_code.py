"""Which edits of a project count as edits of the code that a fit uses."""

import sys
from importlib import import_module, invalidate_caches
from types import SimpleNamespace

import pytest
from torch import nn

from samestep.state.code import Code, edits

FILES = {
    "__init__.py": "",
    "constants.py": "WEIGHT = 1\nUNUSED = 2\n",
    "losses.py": "def hinge(x):\n    return x.relu()\n\ndef other(x):\n    return x + 7\n",
    "model.py": '''
import lab.losses
from .constants import WEIGHT as W
from torch import nn

trainer = "a script's own, with devices=2"

class Base(nn.Module):
    """Its docstring."""
    width = 3

def activation(slope):
    return lambda x: slope * x

class Model(Base):
    def forward(self, x, trainer=None):
        return W * lab.losses.hinge(x), trainer
''',
}


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "lab").mkdir()

    def own_code(old="", new=""):
        for name, text in FILES.items():
            (tmp_path / "lab" / name).write_text(text.replace(old, new))
        invalidate_caches()
        module = import_module("lab.model")
        model = nn.Sequential(module.Model())
        model.activation = module.activation(2)
        nothing = dict.fromkeys(("lr_scheduler_configs", "optimizers", "callbacks", "loggers"), ())
        loaders = SimpleNamespace(train=[], val=[])
        found = Code(SimpleNamespace(lightning_module=model, datamodule=None, loaders=loaders, **nothing)).own
        for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
            del sys.modules[name]
        return found

    return own_code


@pytest.mark.parametrize(
    ("old", "new", "edited"),
    [
        ("WEIGHT = 1", "WEIGHT = 3", ["lab.constants.WEIGHT"]),
        ("x.relu()", "x.abs()", ["lab.losses.hinge"]),
        ("width = 3", "width = 4", ["lab.model.Base"]),
        ("slope * x", "slope + x", ["lab.model.activation.<locals>.<lambda>"]),
        ("UNUSED = 2", "UNUSED = 3", []),
        ("x + 7", "x + 8", []),
        ("devices=2", "devices=4", []),
        ("Its docstring.", "Another.", []),
        ("W * lab.losses.hinge(x), trainer", "(\n W*lab.losses.hinge( x ),  # a comment\n trainer)", []),
    ],
)
def test_an_edit(old, new, edited, own_code):
    assert any(old in text for text in FILES.values())
    assert edits(own_code(), own_code(old, new), is_upgraded=False) == edited
