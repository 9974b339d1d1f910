"""The pool that the CPU kernels' scratch and large results come from."""

import json

import pytest
import torch
from cheaper import in_new_process

from sparseconv.backends import cpu


def test_reused_memory_is_never_shared_or_lost():
    held = {}
    for mark, size in enumerate(torch.randint(2**18, 2**22, (200,)).tolist()):
        held[mark] = cpu.empty(torch.empty(0), size).fill_(mark)
        if len(held) > 6:
            oldest = list(held)[mark % 5]
            assert held.pop(oldest).aminmax() == (oldest, oldest)
    with pytest.raises(ValueError, match="GiB"):
        cpu.empty(torch.empty(0), 2**30, 2**30)


def test_memory_goes_back_to_the_system_as_sizes_change():
    code = """
import psutil, torch
from sparseconv.backends import cpu

before = psutil.Process().memory_info().rss
for size in range(2**22, 2**24, 2**18):  # Each is too large for what the last one left.
    cpu.empty(torch.empty(0), size).fill_(1)
    parts = [cpu.empty(torch.empty(0), size // 5).fill_(n) for n in range(3)]
    assert all(part.aminmax() == (n, n) for n, part in enumerate(parts))
    del parts
print((psutil.Process().memory_info().rss - before) >> 20)
"""
    assert 60 < int(in_new_process(code, SPARSECONV_POOL="on")) < 120  # MiB; the largest took 63.


# Prints what new blocks hold. It runs in a process of its own, since the mode is read only once.
PROBE = """
import json, os, torch
from sparseconv.backends import _native

def block(size, floating=True, item_size=4):
    return torch.from_dlpack(_native.allocate([size], floating, item_size))

LARGE = 2**24  # 64 MiB, which the heap hands back to the system once it is freed.
block(LARGE).fill_(7)
os.environ["SPARSECONV_POOL"] = "read too late to matter"
reused = block(LARGE)[LARGE // 2].item() == 7
sizes = 1, 1001, 2**18 + 1, LARGE
print(json.dumps({
    "reused": reused,
    "nan": [block(n, item_size=width).isnan().all().item() for n in sizes for width in (4, 8)],
    "huge": [(block(n, floating=False) == 2**31 - 1).all().item() for n in sizes],
    "aligned": all(block(n).data_ptr() % 64 == 0 for n in sizes),
}))
"""


def new_blocks(mode):
    return json.loads(in_new_process(PROBE, SPARSECONV_POOL=mode))


@pytest.mark.parametrize(("mode", "reused"), [("", True), ("on", True), ("off", False)])
def test_a_freed_block_is_reused_unless_the_pool_is_off(mode, reused):
    found = new_blocks(mode)
    assert found["reused"] == reused
    assert found["aligned"] and not all(found["nan"])


def test_the_nan_mode_fills_small_large_and_reused_blocks():
    found = new_blocks("nan")
    assert all(found["nan"]) and all(found["huge"])
    assert found["aligned"] and not found["reused"]


def test_an_unknown_mode_is_refused_by_the_first_layer():
    code = "import torch, sparseconv as sc\n"
    code += "sc.nn.Conv1d(1, 1, 1)(sc.SparseTensor.from_dense(torch.ones(1, 1, 3)))"
    with pytest.raises(ValueError, match="SPARSECONV_POOL must be on, off or nan, got 'of'"):
        in_new_process(code, SPARSECONV_POOL="of")
