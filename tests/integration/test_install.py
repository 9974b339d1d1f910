"""The committed tree, installed each way that users install it, runs the demo elsewhere."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(folder, *command, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=folder, env=environment | variables, text=True)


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
    assert_it_works(tmp_path, venv)


@pytest.mark.wheel
def test_the_manylinux_wheel_needs_no_compiler_and_shares_torchs_openmp(tmp_path, venv):
    version = min(sys.version_info[:2], (3, 12))
    (wheel,) = ROOT.glob("dist/*-cp{}{}-*manylinux_2_28_*.whl".format(*version))
    assert [n for n in zipfile.ZipFile(wheel).namelist() if ".so" in n and "_native" not in n] == []
    install = venv / "bin/pip", "install", "--constraint", ROOT / "constraints.txt", wheel
    run(tmp_path, *install, PATH=str(venv / "bin"))
    assert_it_works(tmp_path, venv)
    (module,) = venv.glob("lib/*/site-packages/sparseconv/backends/_native*.so")
    assert "PATH)" not in run(tmp_path, "readelf", "--dynamic", module)  # of the build's machine
    assert "(OpenMP)" in run(tmp_path, venv / "bin/sparseconv", "info")
    code = "import sparseconv; print(open('/proc/self/maps').read())"
    (openmp,) = set(re.findall(r"\S*libgomp\S*", run(tmp_path, venv / "bin/python", "-c", code)))
    assert "/torch/" in openmp


def assert_it_works(folder, venv):
    def command(*arguments):  # with no other program in reach, and so no compiler
        return run(folder, venv / "bin/sparseconv", *arguments, PATH=str(venv / "bin"))

    assert "mIoU" in command("demo", "--steps", "5")
    assert (folder / "sparseconv-demo.png").exists()
    command("predict", "aerial", ROOT / "tests/released/model-1.npz", "--out", "labelled")
    assert (folder / "labelled/model-1.npz").exists()
    (package,) = venv.glob("lib/*/site-packages/sparseconv")
    assert (package / "backends/cuda/tiles.json").is_file()
    assert_it_has_the_gpus_sources(package)


def assert_it_has_the_gpus_sources(package):
    copied = {path.relative_to(package): path for path in package.glob("csrc/*/*")}
    wanted = [*ROOT.glob("csrc/cuda/*"), *ROOT.glob("csrc/grid/*")]
    assert set(copied) == {path.relative_to(ROOT) for path in wanted}
    assert not any(path.is_symlink() for path in copied.values())
