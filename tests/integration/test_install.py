"""The committed tree, installed each way that users install it, runs the demo elsewhere."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(folder, *command):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


@pytest.fixture(scope="module")
def shared_venv(tmp_path_factory):
    """An empty virtual environment. The first install fills it with the declared dependencies."""
    folder = tmp_path_factory.mktemp("venv")
    run(folder, sys.executable, "-m", "venv", folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def venv(shared_venv):
    """That environment without sparseconv. Its dependencies stay: torch is slow to install."""
    run(shared_venv, "bin/pip", "uninstall", "--yes", "sparseconv")
    assert not list(shared_venv.glob("lib/*/site-packages/sparseconv*"))
    return shared_venv


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_installed_package_runs_the_demo(tmp_path, venv, source):
    package = f"git+{ROOT.as_uri()}"
    if source != "git":
        run(tmp_path, "git", "clone", "--quiet", ROOT, "clone")
        run(tmp_path, sys.executable, "-m", "build", f"--{source}", "--outdir", "dist", "clone")
        (package,) = (tmp_path / "dist").iterdir()
    run(tmp_path, venv / "bin/pip", "install", "--constraint", ROOT / "constraints.txt", package)
    assert "mIoU" in run(tmp_path, venv / "bin/sparseconv", "demo", "--steps", "5")
    assert (tmp_path / "sparseconv-demo.png").exists()
    labelling = "predict", "aerial", ROOT / "tests/released/model-1.npz", "--out", "labelled"
    run(tmp_path, venv / "bin/sparseconv", *labelling)
    assert (tmp_path / "labelled/model-1.npz").exists()
    (cuda,) = venv.glob("lib/*/site-packages/sparseconv/backends/cuda")
    assert all(
        (cuda / n).is_file() for n in ("tiles.json", "csrc/cuda/sites.cu", "csrc/grid/voxel.h")
    )
