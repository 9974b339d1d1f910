import pytest

from sparseconv.io import reader


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a file of a few dozen points span several chunks."""
    monkeypatch.setattr(reader, "CHUNK_POINTS", 15)
