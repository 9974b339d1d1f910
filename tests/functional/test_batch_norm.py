"""The batch norm's kernels, with the sum and the activation that they may take in."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same_values_and_gradients, random_coords
from torch.autograd import forward_ad
from torch.testing import assert_close

import sparseconv as sc
from sparseconv.backends.interface import leaky_relu
from sparseconv.functional.norm import Norm, normalize_rows


@pytest.mark.parametrize("slope", [None, 0.0, 0.2])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(("rows", "channels"), [(2, 1), (37, 3), (3001, 24), (50, 130), (300, 257)])
def test_a_norm_with_its_sum_and_activation(every_kernel, rows, channels, adds, slope):
    shapes = (rows, channels), (channels,), (channels,), (rows, channels)
    x, weight, bias, residual = leaves = [torch.randn(s).double().requires_grad_() for s in shapes]
    ours, theirs = ([torch.ones(channels).double() for _ in range(2)] for _ in range(2))
    activation = None if slope is None else leaky_relu(slope)
    for training in (True, False):
        norm = Norm(channels, *ours, weight, bias, 1e-3, training, 0.3)
        actual, _ = norm.compute(x, residual if adds else None, activation)
        expected = F.batch_norm(x, *theirs, weight, bias, training, 0.3, 1e-3) + residual * adds
        expected = expected if slope is None else F.leaky_relu(expected, slope)
        assert_same_values_and_gradients(actual, expected, leaves[: 3 + adds])
        assert_close(ours, theirs)
    with torch.no_grad():
        assert_close(norm.compute(x, residual if adds else None, activation)[0], expected)


def test_a_norm_of_values_far_from_zero_on_any_threads(threads):
    x, results = torch.randn(200_000, 8) + 1e4, []
    for count in (1, 3):
        threads(count)
        results.append(normalize_rows(x, None, None, None, None, True, 0.1, 0.0))
    assert torch.equal(*results)
    expected = F.batch_norm(x.double(), None, None, training=True, eps=1e-30)
    assert_close(results[0].double(), expected, atol=2e-3, rtol=0)  # The mean's own rounding.


def test_forward_derivatives_through_a_frozen_norm_and_a_join():
    norm = sc.nn.BatchNorm(4, eps=3).eval().requires_grad_(False)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.randn(30, 4), torch.ones(30, 4))
        y = norm(sc.SparseTensor(dual, random_coords(30, [9, 9])))
        tangent = forward_ad.unpack_dual(sc.cat([y, y]).features).tangent
    assert_close(tangent, torch.full((30, 8), 0.5))
