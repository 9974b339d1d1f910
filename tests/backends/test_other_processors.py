"""The matrix kernels, built for processors that this machine may not have."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PARTS = "gather_multiply weight_gradient norm memory sites simd_baseline"


def built_and_run(folder, compiler, flags, runner=()):
    sources = [
        ROOT / "tests/backends/native/kernels.cpp",
        *(ROOT / f"csrc/cpu/{n}.cpp" for n in PARTS.split()),
    ]
    command = [compiler, "-std=c++17", "-pthread", "-fno-strict-aliasing", "-Wno-psabi", *flags]
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda path: subprocess.run([*command, "-c", path], cwd=folder, check=True), sources
            )
        )
    subprocess.run([*command, *folder.glob("*.o"), "-o", folder / "kernels"], check=True)
    return subprocess.run([*runner, folder / "kernels"], capture_output=True, text=True).stdout


def test_the_widest_tile_shapes_on_any_processor(tmp_path):
    printed = built_and_run(tmp_path, "c++", ["-O0", "-DWIDE"])
    assert re.fullmatch(r"16 lanes by 4 vectors: (\d{3}) of \1 cases pass\n", printed)


@pytest.mark.arm
def test_the_neon_build(tmp_path):
    flags = ["-O3", "-ffp-contract=fast", "-static"]
    printed = built_and_run(tmp_path, "aarch64-linux-gnu-g++", flags, ["qemu-aarch64"])
    assert re.fullmatch(r"4 lanes by 4 vectors: (\d{3}) of \1 cases pass\n", printed)
