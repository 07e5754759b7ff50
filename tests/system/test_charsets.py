import pytest

from samestep.system.charsets import encoding_of


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["plain", "é", "€", "ÄÖÜ", "µg/m³", "charset=cp1252 ü"])
def test_a_table_reads_as_it_was_saved(name, encoding):
    """By the library's own ranking, some of these in UTF-8 would be Windows-1252, and some in that no text at all."""
    rows = [f"2024-03-01 {hour % 24:02}:00\t{hour}.5\t" for hour in range(3000)]
    for text in (f"{name}\n{rows[0]}", "\n".join(row + name for row in rows), "\n".join(rows) + name):
        data = text.encode(encoding)
        assert data.decode(encoding_of(data)) == text
