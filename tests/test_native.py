"""Kernels for processors that this machine may not have, and the memory that results get."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from sparseconv.backends import cpu

ROOT = Path(__file__).parents[1]
PARTS = "gather_multiply weight_gradient norm memory sites simd_baseline"


def built_and_run(folder, compiler, flags, runner=()):
    sources = [
        ROOT / "tests/native/kernels.cpp",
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


def test_reused_memory_is_never_shared_or_lost():
    held = {}
    for mark, size in enumerate(torch.randint(2**18, 2**22, (200,)).tolist()):
        held[mark] = cpu.empty(torch.empty(0), size).fill_(mark)
        if len(held) > 6:
            oldest = list(held)[mark % 5]
            assert held.pop(oldest).aminmax() == (oldest, oldest)
    with pytest.raises(MemoryError):
        cpu.empty(torch.empty(0), 2**30, 2**30)


def test_a_million_scattered_sites_stay_apart():
    sites = torch.randint(2**30, (2**20, 4), dtype=torch.int32)
    first, inverse = cpu.distinct(torch.cat([sites, sites.flip(0)]))
    rows = torch.arange(len(sites))
    assert torch.equal(first, rows) and torch.equal(inverse, torch.cat([rows, rows.flip(0)]))
