"""The typed settings, and what adding one takes."""

import ast
import inspect
from dataclasses import dataclass, is_dataclass
from pathlib import Path

import pytest
from harness import job

from samestep.config import settings
from samestep.config.fields import declared_keys, parse, setting
from samestep.config.settings import Settings
from samestep.errors import UserError
from samestep.runs.identity import counted
from samestep.system.nodes import flattened
from samestep.system.types import Count, OptionalPath, Seconds, checked


@dataclass(frozen=True, kw_only=True)
class Extended(Settings):
    smoothing: float = setting(identity="if changed", default=0.1)
    warn_after: Count = setting(identity="never", default=100)


def test_a_new_setting_is_one_field_and_renames_no_folder():
    old = job("dataset=toy").cfg
    assert parse(Extended, old).smoothing == 0.1
    assert counted(old | {"smoothing": 0.1, "warn_after": 5}, Extended) == counted(old)
    assert counted(old | {"smoothing": 0.2}, Extended) == counted(old) | {"smoothing": 0.2}
    with pytest.raises(UserError, match="warn_after=0 must be a whole number from 1"):
        parse(Extended, old | {"warn_after": 0})


def test_every_key_of_the_core_is_declared():
    """An undeclared key would count in the identity, and so rename every run's folder."""
    declared = dict(declared_keys(Settings))
    users_own = ("dataset.", "model.", "sampler.", "scheduler.", "logger.", "optimizer.")
    keys = [key for key, _ in flattened(job("dataset=toy").cfg) if not key.startswith(users_own)]
    assert [key for key in keys if key not in declared] == []


def test_every_field_is_documented():
    """But for groups, users' own nodes, and Lightning's arguments."""
    missing = []
    for node in ast.parse(inspect.getsource(settings)).body:
        if isinstance(node, ast.ClassDef) and node.name != "TrainerSettings":
            fields = dict(declared_keys(getattr(settings, node.name)))
            for line, following in zip(node.body, [*node.body[1:], None], strict=True):
                field = fields.get(line.target.id) if isinstance(line, ast.AnnAssign) else None
                own = field and not is_dataclass(field.type) and "Config" not in ast.unparse(line.annotation)
                missing += [field.name] if own and not isinstance(following, ast.Expr) else []
    assert missing == []


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (Seconds, "01:02:03:04", 93784),
        (OptionalPath, "~/a", Path.home() / "a"),
        (OptionalPath, "", None),
        (OptionalPath, 0, Path("0")),
        (str | None, 2024, "2024"),
        (float, 1, 1),
    ],
)
def test_a_value_becomes_its_type(hint, value, expected):
    assert repr(checked("key", hint, value)) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "value"), [(Count, True), (Count, 1.0), (bool, 1), (float, "1"), (str, None)]
)
def test_a_value_of_another_type_is_refused(hint, value):
    with pytest.raises(UserError, match=f"key={value!r} must be"):
        checked("key", hint, value)


def test_a_deleted_setting_is_named():
    with pytest.raises(UserError, match=r"lacks loader\.batch_size"):
        _ = job("dataset=toy", "~loader.batch_size").settings


def test_what_lightning_and_the_first_release_take_is_taken(train):
    unused = ("best.split=null", "best.metric=null", "verify=null")
    lenient = ("trainer.precision=null", "trainer.enable_progress_bar=0", "trainer.gradient_clip_val=inf")
    assert train("dataset=toy", *unused, *lenient).result["step"] == 10
