"""The folder that `make gpu-bundle` makes, and its script, here with stubs to build and run."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.emulated

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
STAGES = """
import os, pathlib, sys, peer, built_module
cloud = pathlib.Path(os.environ["SPARSECONV_DATA"], "clouds", "aerial.npy").read_text()
pathlib.Path(sys.argv[2], "summary.txt").write_text(" ".join([cloud, *sys.argv[3:]]))
sys.exit("fails" in sys.argv)
"""


@pytest.fixture
def pack(tmp_path, monkeypatch):
    """`pack(setup)` bundles a small project that has this `setup.py`."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu_bundle

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def packed(setup):
        write("project/setup.py", setup)
        gpu_bundle.pack(tmp_path / "a bundle", tmp_path / "peers.tar.xz", tmp_path / "clouds")

    write("project/benchmarks/gpu_run.sh", (BENCHMARKS / "gpu_run.sh").read_text())
    write("project/benchmarks/gpu_check.py", STAGES)
    write("clouds/aerial.npy", "cloud")
    write("peers/peer.py", "")
    with tarfile.open(tmp_path / "peers.tar.xz", "w:xz") as tar:
        tar.add(tmp_path / "peers", "peers")
    subprocess.run(["git", "init", "--quiet", tmp_path / "project"], check=True)
    monkeypatch.setattr(gpu_bundle, "ROOT", tmp_path / "project")
    return packed


def run(folder, *stages):
    environment = os.environ | {"PYTHON": sys.executable, "XDG_CACHE_HOME": str(folder / "cache")}
    command = ["bash", "a bundle/run", "the results", *stages]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True).returncode


def test_it_builds_once_and_runs_the_stages_that_it_is_given(pack, tmp_path):
    pack("open('built_module.py', 'x')")  # A second build would fail.
    summary = tmp_path / "the results" / "summary.txt"
    assert run(tmp_path) == 0 and summary.read_text() == "cloud quick"
    assert run(tmp_path, "values", "fails") == 1 and summary.read_text() == "cloud values fails"


def test_a_failed_build_is_in_the_results_and_is_tried_again(pack, tmp_path):
    pack("raise SystemExit('no compiler')")
    for _ in range(2):
        assert run(tmp_path) != 0
        (log,) = (tmp_path / "the results").iterdir()
        assert "no compiler" in log.read_text()
        log.unlink()


def test_a_bundle_that_is_too_large_is_an_error(pack, monkeypatch):
    monkeypatch.setattr("gpu_bundle.MAX_BYTES", 1000)
    with pytest.raises(SystemExit, match="must stay under"):
        pack("")
