import pytest

from samestep.tasks.traffic.readers.layout import read_series
from samestep.tasks.traffic.readers.options import Options


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes as a CSV file."""

    def read(content, **options):
        path = tmp_path / "flow.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_series(path, Options(**options))

    return read
