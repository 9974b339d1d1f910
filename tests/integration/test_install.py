"""The committed tree, installed each way that users install it, runs the demo elsewhere."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_installed_package_runs_the_demo(tmp_path, source):
    def run(*command):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    package = f"git+{ROOT.as_uri()}"
    if source != "git":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", f"--{source}", "--outdir", "dist", "clone")
        (package,) = (tmp_path / "dist").iterdir()
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--constraint", ROOT / "constraints.txt", package)
    assert "mIoU" in run("env/bin/sparseconv", "demo", "--steps", "5")
    assert (tmp_path / "sparseconv-demo.png").exists()
    (cuda,) = tmp_path.glob("env/lib/*/site-packages/sparseconv/backends/cuda")
    assert all(
        (cuda / n).is_file() for n in ("tiles.json", "csrc/cuda/sites.cu", "csrc/grid/voxel.h")
    )
