"""CI's check on skipped tests, run on a small project of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPS = {
    "in_the_body": "def test(): pytest.skip('no scanner')",
    "by_a_mark": "@pytest.mark.skipif(True, reason='no scanner')\ndef test(): pass",
    "at_collection": "pytest.importorskip('a_missing_module', reason='no scanner')",
    "as_expected_failure": "def test(): pytest.xfail('no scanner')",
}


def run_pytest(folder, allowed, workers):
    (folder / "pytest.ini").touch()  # It is a project of its own, even inside another.
    (folder / ".ci").mkdir()
    (folder / ".ci/allowed-skips.txt").write_text(f"# A comment.\n\n{allowed}\n")
    (folder / "test_passing.py").write_text("def test(): pass")
    for name, code in SKIPS.items():
        (folder / f"test_{name}.py").write_text(f"import pytest\n{code}")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_ADDOPTS": ""}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Other packages' are slow to import.
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-p", "listed_skips", f"-n{workers}"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_listed_skips_pass(tmp_path, workers):
    done = run_pytest(tmp_path, "test_* | no scanner", workers)
    assert done.returncode == 0 and "1 passed, 3 skipped, 1 xfailed" in done.stdout


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("allowed", ["test_* | another reason", "test_other.py* | no scanner"])
def test_each_unlisted_skip_is_named_and_fails_the_run(tmp_path, allowed, workers):
    done = run_pytest(tmp_path, allowed, workers)
    _, named = done.stdout.split("does not list")
    assert done.returncode == 1
    assert all(f"test_{name}.py" in named for name in SKIPS)
