import gc
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

# One thread everywhere, so that runs in this process and in others round alike.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(__file__).parents[1] / name) for name in ("src", "tests"))
os.environ["WANDB_MODE"] = "offline"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or it starts an interpreter to try each instruction set

# Where ranks share cores, gloo's thread would interrupt the one whose lock it needs, and then spin. That doubles
# their time. Under this policy, which child processes inherit, a thread that wakes up waits for its turn.
with suppress(AttributeError, OSError):  # only Linux has it
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

import clock  # noqa: E402
import harness  # noqa: E402
from mock_bucket import MockBucket  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk through all that has been imported


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SAMESTEP_OUTPUTS", str(tmp_path / "outputs"))
    monkeypatch.setenv("SAMESTEP_LOCAL", str(tmp_path / "disk"))
    for name in ("DATA", "CACHE"):  # shared, so that generated data is made once
        monkeypatch.setenv(f"SAMESTEP_{name}", str(tmp_path_factory.getbasetemp() / name.lower()))


@pytest.fixture
def train():
    return harness.train


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """Like `train`, but once for all tests. Change nothing in the run, and call it before the test sets a trap."""
    return cache(lambda *overrides: harness.train(*overrides, dir=tmp_path_factory.mktemp("whole") / "run"))


@pytest.fixture
def mock(monkeypatch):
    """A `MockBucket`, to which every S3 client of this test goes."""
    s3fs = pytest.importorskip("s3fs")
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    with MockBucket() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server


@pytest.fixture
def quick_clock(tmp_path, monkeypatch):
    """Timeouts pass quickly, here and in forked commands."""
    with clock.skipping_waits(tmp_path / "clock", monkeypatch):
        yield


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
