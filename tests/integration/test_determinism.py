"""Results depend neither on the thread count nor on what memory held before."""

import os
import subprocess
import sys

import pytest
import torch
from oracle import assert_same_values_and_gradients, random_coords
from torch.testing import assert_close

import sparseconv as sc


def cloud(count, channels=3, **options):
    features = torch.randn(count, channels, requires_grad=True)
    return sc.SparseTensor(features, random_coords(count, (9, 9, 9), 2), **options)


def small_unet(**options):
    return sc.models.UNet(3, 4, stem_channels=5, down_channels=[6, 7], **options)


def test_outputs_do_not_depend_on_the_thread_count(threads):
    x = sc.SparseTensor(torch.randn(20_000, 9), random_coords(20_000, (40, 40, 40)))
    net = sc.nn.Sequential(sc.nn.Conv3d(9, 70, 3, 2), sc.nn.ConvTranspose3d(70, 3, 2, 2))
    results = []
    for count in (1, 2, 7):
        threads(count)
        y = net(sc.SparseTensor(x.features, x.coords))
        results.append([y.coords, y.features])
    assert_close(results[1:], results[:2], rtol=0, atol=0)


DIGEST = """
import hashlib, torch, sparseconv as sc
torch.manual_seed(0)
features = torch.randn(130_000, 3, requires_grad=True)
x, _ = sc.voxelize(torch.rand(130_000, 3) * 64, features, 1)
net = sc.nn.Sequential(
    sc.nn.ResidualBlock(3, 5), sc.nn.Conv3d(5, 17, 3, 2), sc.nn.ConvTranspose3d(17, 3, 2, 2)
)
y = net(x)
y.features.square().sum().backward()
results = [y.coords, y.features, features.grad, *(p.grad for p in net.parameters())]
assert len(x.coords) > 100_000 and all(result.isfinite().all() for result in results)
print(hashlib.sha256(b"".join(r.detach().numpy().tobytes() for r in results)).hexdigest())
"""


@pytest.mark.parametrize("runs", [2, pytest.param(20, marks=pytest.mark.huge)])
def test_fresh_processes_repeat_bit_for_bit_whatever_their_memory_held(runs):
    def digest(run):
        # glibc fills each new block with the complement of this byte: here, floats near 1e38.
        environment = {**os.environ, "MALLOC_PERTURB_": str(0x80 + run)}
        return subprocess.check_output([sys.executable, "-c", DIGEST], env=environment)

    assert len({digest(run) for run in range(runs)}) == 1


def test_outputs_allocated_full_of_nan(every_kernel):
    net, x = small_unet().double(), cloud(200).to(torch.float64)
    expected = net(x).features
    torch.use_deterministic_algorithms(True)  # torch.empty now gives NaN, or the largest integer.
    try:
        y = net(sc.SparseTensor(x.features, x.coords)).features
        assert_same_values_and_gradients(y, expected, [x.features, *net.parameters()])
    finally:
        torch.use_deterministic_algorithms(False)
