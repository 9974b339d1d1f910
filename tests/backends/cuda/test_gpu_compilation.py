"""What the real compilers make of the kernels, and how the launcher treats the driver."""

import ctypes
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from emulator import STREAM, kernel_names

pytestmark = pytest.mark.emulated

CONSUMER_SHARED_MEMORY = 99 * 1024  # of a block, on sm_86, sm_89 and sm_120


def python(*arguments, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    from sparseconv.backends.cuda import compiler

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return compiler


@pytest.fixture(scope="module")
def triton_kernels():
    def compile_for(architecture):
        output = python(Path(__file__).with_name("compile_triton.py"), str(architecture))
        return architecture, [json.loads(line) for line in output.splitlines()]

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(compile_for, (80, 90)))


@pytest.mark.parametrize("architecture", [80, 90])
def test_triton_kernels(triton_kernels, compiler, architecture):
    kernels, declared = triton_kernels[architecture], set()
    for path in Path(compiler.__file__).parent.glob("*.py"):
        declared |= {
            f"{path.stem}.{n}" for n in re.findall(r"@kernel\ndef (\w+)", path.read_text())
        }
    assert {kernel["name"] for kernel in kernels} == declared
    for kernel in kernels:
        assert not kernel["spilled"] and not kernel["float atomics"], kernel
        assert kernel["shared"] <= CONSUMER_SHARED_MEMORY, kernel
        if kernel["name"] in ("convolution._multiply", "convolution._outer_products"):
            exact = kernel["dtype"] == "torch.float32" and not kernel["tf32"]
            assert bool(kernel["tensor cores"]) != exact, kernel
            assert kernel["async copies"] or kernel["ragged"], kernel
    assert any(kernel["tf32"] for kernel in kernels)
    assert any("wgmma" in kernel["tensor cores"] for kernel in kernels) == (architecture == 90)


@pytest.mark.parametrize(
    ("architecture", "dimensions"),
    [(75, 3), (80, 3), (90, 3), (120, 3), *((90, d) for d in (1, 2, 4, 5, 6))],
)
def test_cuda_kernels(compiler, architecture, dimensions):
    code = compiler.image(architecture, dimensions)
    # The ELF header's flags hold it: in their first byte, or from ABI version 8 in their second.
    assert code.startswith(b"\x7fELF") and code[48 + (code[8] >= 8)] == architecture
    assert all(f".text.{name}\0".encode() in code for name in kernel_names())


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_an_error(compiler):
    ptx = compiler.image(999, 3)
    assert ptx.endswith(b"\0") and not re.search(rb"\b(atom|red)\.\S*\.f\d\d", ptx)
    entries = re.findall(rb"\.entry (\w+)\((.*?)\)", ptx, re.DOTALL)
    assert sorted(name.decode() for name, _ in entries) == sorted(kernel_names())
    assert {t for _, list_ in entries for t in re.findall(rb"\.param (\.\w+)", list_)} == {b".u64"}
    with pytest.raises(RuntimeError, match="sm_20; install"):
        compiler.image(20, 3)


def test_the_cache_under_several_processes_and_damage(compiler, tmp_path, monkeypatch):
    script = "from sparseconv.backends.cuda import compiler; print(compiler.image(80, 2).hex())"
    with ThreadPoolExecutor() as pool:
        (code,) = {bytes.fromhex(out) for out in pool.map(lambda _: python("-c", script), range(3))}
    (file,) = (tmp_path / "sparseconv").iterdir()
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_compile", None)
        assert compiler.image(80, 2) == code
    file.write_bytes(file.read_bytes()[:-100])
    assert compiler.image(80, 2) == code and file.read_bytes().endswith(code)
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # No folder can be made there.
    assert compiler.image(80, 2) == code


def test_a_compile_error_shows_the_log(compiler):
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC_ERROR_COMPILATION.*error"):
        compiler.image(80, 0)


def test_launches_use_the_stream_restore_the_context_and_raise(emulator, monkeypatch):
    from sparseconv.backends import cuda

    emulator.install(monkeypatch)
    coords = torch.zeros(1, 4, dtype=torch.int32)
    cuda.hash_grid(coords)
    assert ctypes.c_void_p.in_dll(emulator.driver, "last_stream").value == STREAM
    forced = ctypes.c_int.in_dll(emulator.driver, "forced_result")
    for code, error, words in (
        (700, RuntimeError, "ILLEGAL"),
        (2, torch.OutOfMemoryError, "MEMORY"),
    ):
        monkeypatch.setattr(forced, "value", code)
        with pytest.raises(error, match=f"cuLaunchKernel failed with CUDA_ERROR_.*{words}"):
            cuda.hash_grid(coords)
        assert emulator.driver.context_depth() == 0


def test_importing_touches_no_gpu_library_and_a_missing_one_is_named():
    script = """
import sys, torch
before = set(sys.modules)
import sparseconv
print([m for m in set(sys.modules) - before if m.split(".")[0] in ("triton", "cuda")])
sys.modules["triton"] = None
try:
    sparseconv.backends.for_device(torch.device("cuda"))
except ImportError as error:
    print(error)
"""
    imported, error = python("-c", script).splitlines()
    assert imported == "[]" and "pip install triton" in error
