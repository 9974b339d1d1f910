"""The pool that the CPU kernels' scratch and large results come from."""

import pytest
import torch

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
