import json
import shutil

import pytest

from samestep.tasks.retrieval.pedestrians import draw_set


@pytest.fixture(scope="session")
def drawn_folder(tmp_path_factory):
    """A small set in CUHK-PEDES's layout. Do not change it: take `folder`."""
    folder = tmp_path_factory.mktemp("drawn") / "CUHK-PEDES"
    draw_set(folder, [12, 3, 4])
    return folder


@pytest.fixture
def folder(drawn_folder, tmp_path):
    return shutil.copytree(drawn_folder, tmp_path / "CUHK-PEDES")


@pytest.fixture
def records(drawn_folder):
    return json.loads((drawn_folder / "reid_raw.json").read_text())


@pytest.fixture
def reference(shared):
    """Inputs with the outputs of IRRA's own code."""
    return json.loads((shared / "reference" / "irra_values.json").read_text())
