import os
from pathlib import Path

# One thread everywhere, so that runs in this process and in others round alike.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(__file__).parents[1] / name) for name in ("src", "tests"))
os.environ["WANDB_MODE"] = "offline"

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

import harness  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SAMESTEP_OUTPUTS", str(tmp_path / "outputs"))
    monkeypatch.setenv("SAMESTEP_LOCAL", str(tmp_path / "disk"))
    for name in ("DATA", "CACHE"):  # shared, so that generated data is made once
        monkeypatch.setenv(f"SAMESTEP_{name}", str(tmp_path_factory.getbasetemp() / name.lower()))


@pytest.fixture
def train():
    return harness.train


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """Reads, and clears, the lines that the toy task has noted under a name."""
    monkeypatch.setenv("TOY_NOTES", str(tmp_path))

    def take(name):
        lines = (tmp_path / name).read_text().splitlines() if (tmp_path / name).exists() else []
        (tmp_path / name).unlink(missing_ok=True)
        return lines

    return take


@pytest.fixture(scope="session")
def shared():
    """Real data and reference values that cannot be distributed with the project."""
    folder = Path(os.environ.get("SAMESTEP_SHARED", harness.ROOT.parent / "shared"))
    if not folder.is_dir():
        pytest.skip(f"there is no {folder}")
    return folder
