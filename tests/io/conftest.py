import pytest

from sparseconv.cli import main
from sparseconv.io import reader


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a file of a few dozen points span several chunks."""
    monkeypatch.setattr(reader, "CHUNK_POINTS", 15)


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and gives its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        return main(["convert", *arguments.split()]), "".join(capsys.readouterr())

    return run
