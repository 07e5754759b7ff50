"""A command names the folder that a release gave it, and stored configs name code that is still there."""

import json
from pathlib import Path

import pytest
from harness import job
from hydra.utils import get_object
from released.checks import need_packages_in

from samestep.commands.launch.command_line import for_a_checkpoint
from samestep.commands.sweep import identify
from samestep.runs.identity import Identity

FIRST, SECOND = (
    json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("*/folders.json"))
)

# Presets that were not the published recipes, and what CHANGELOG.md says to add for a run that they began.
CORRECTED = {
    "experiment=ddgcrn_pems03": "~model.weekdays trainer.max_epochs=300",
    "experiment=ddgcrn_pems07": "trainer.max_epochs=300 best.patience=15",
}
RUNS = {f"{line} {CORRECTED.get(line, '')}".strip(): name for line, name in FIRST["runs"].items()}


@pytest.mark.slow
@pytest.mark.parametrize(("line", "name"), sorted({*RUNS.items(), *SECOND["runs"].items()}))
def test_a_runs_folder_keeps_its_name(line, name):
    # A stored run's defaults are put in by runs/earlier.py, as the tests of each format show.
    composed = job(*line.split(), *(["dataset.mask_zeros=true"] if "traffic_file" in line else []))
    need_packages_in(str(composed.cfg))
    assert f"{composed.name}-{Identity.of(composed.cfg, 'fingerprint', None, '').digest}" == name


@pytest.mark.parametrize(("line", "name"), [*FIRST["sweeps"].items(), *SECOND["sweeps"].items()])
def test_a_sweeps_folder_keeps_its_name(line, name):
    assert identify(line.split()) == name


def test_a_sweep_of_evaluations_keeps_its_folder():
    arguments = ["-m", "checkpoint=a b.ckpt", "dataset.test=3,4"]
    assert identify(for_a_checkpoint(arguments)) == "212db13811"


@pytest.mark.parametrize(
    "name", [*SECOND["targets"], "samestep.resume.store.read", "samestep.errors.UserError"]
)
def test_what_configs_and_docs_name_imports(name):
    need_packages_in(name)
    assert callable(get_object(name))
