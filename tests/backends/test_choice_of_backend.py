"""Which kernels a processor gets, and a CUDA device that lacks Triton or cuda-bindings."""

import pytest
import torch
from cheaper import in_new_process

from sparseconv.backends import cpu

SCRIPT = """
import os, sys, warnings, torch, sparseconv
sys.modules[os.environ["MISSING"]] = None  # It cannot be imported now.
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for index in (0, 1, 0):
        backend = sparseconv.backends.for_device(torch.device("cuda", index))
print(backend.gather_multiply.__module__, backend.neighbours.__module__)
print(*(each.message for each in caught if "sparseconv" in str(each.message)), sep="\\n")
"""


def without(package):
    """The modules that multiply and that find neighbours, and the warnings."""
    printed = in_new_process(SCRIPT, MISSING=package)
    homes, *warnings = printed.replace("sparseconv.backends.", "").splitlines()
    return homes.split(), warnings


def test_the_processors_vectors_are_found_as_torch_finds_them():
    widest = torch.backends.cpu.get_cpu_capability()
    expected = {"AVX2": {"avx2"}, "AVX512": {"avx2", "avx512"}}.get(widest, set())
    assert expected <= set(cpu.SIMD_LEVELS)


def test_without_triton_the_reference_serves_with_one_warning():
    homes, (warning,) = without("triton")
    assert homes == ["reference", "reference"] and "without Triton" in warning


@pytest.mark.emulated
def test_triton_alone_serves_for_features_with_one_warning():
    pytest.importorskip("triton", reason="Triton is not installed")
    homes, (warning,) = without("cuda")
    assert homes == ["cuda.convolution", "reference"] and "pip install 'cuda-bindings" in warning
