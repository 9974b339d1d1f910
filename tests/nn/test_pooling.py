"""Pooling and depthwise convolution against dense torch and worked tables."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same_values_and_gradients, read
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import functional, nn


def line(values, **options):
    features = torch.tensor(values, dtype=torch.float32)[:, None].requires_grad_()
    coords = torch.tensor([[0, position] for position in range(len(values))])
    return sc.SparseTensor(features, coords, **options)


@pytest.mark.parametrize("channels", [1, 7, 17, 130])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_channelwise_layers_equal_torchs(every_kernel, channels, dtype):
    mask = torch.rand(2, 1, 9, 8) < 0.4
    dense = ((0.5 + torch.rand(2, channels, 9, 8, dtype=dtype)) * mask).requires_grad_()
    weight = torch.randn(channels, 1, 3, 2, dtype=dtype, requires_grad=True)
    pairs = [
        (lambda x: functional.avg_pool(x, 3, 2, 1), lambda t: F.avg_pool2d(t, 3, 2, 1)),
        (lambda x: functional.max_pool(x, 3, 2, 1), lambda t: F.max_pool2d(t, 3, 2, 1)),
        (lambda x: functional.max_pool(x, 3, 1, 1, target=x), lambda t: F.max_pool2d(t, 3, 1, 1)),
        (
            lambda x: functional.conv(x, weight, groups=channels),
            lambda t: F.conv2d(t, weight, groups=channels),
        ),
    ]
    for ours, theirs in pairs:
        y, leaves = (
            ours(sc.SparseTensor.from_dense(dense)),
            [dense] + [weight] * (ours is pairs[-1][0]),
        )
        assert_same_values_and_gradients(y.features, read(theirs(dense * mask), y.coords), leaves)


@pytest.mark.parametrize(
    ("values", "best", "grad"),
    [
        ([-3, -1], -1, [0, 1]),
        ([2, 2, 2], 2, [1, 0, 0]),
        ([-torch.inf], -torch.inf, [1]),
        ([1, torch.nan, 5], torch.nan, [0, 1, 0]),
    ],
)
def test_a_maximum_ignores_inactive_sites_and_has_one_winner(every_kernel, values, best, grad):
    for pool in (lambda x: nn.MaxPool1d(4)(x).features, nn.GlobalMaxPool()):
        x = line(values)
        y = pool(x)
        y.sum().backward()
        assert_close(y, torch.tensor([[float(best)]]), equal_nan=True)
        assert x.features.grad[:, 0].tolist() == grad


@pytest.mark.parametrize(
    ("overlap_grad", "grad"), [("sum", [1, 3, 6, 5, 3]), ("mean", [1, 1.5, 2, 2.5, 3])]
)
def test_overlapping_gradients_by_hand(backend, overlap_grad, grad):
    x = line([3, 6, 9, 12, 15], spatial_shape=5)  # Windows cover it 1, 2, 3, 2 and 1 times.
    y = nn.AvgPool1d(3, 1, overlap_grad=overlap_grad)(x).to_dense()[0, 0]
    y.backward(torch.tensor([3.0, 6.0, 9.0]))
    assert y.tolist() == [6, 9, 12]
    assert_close(x.features.grad[:, 0], torch.tensor(grad).float())


def test_a_mean_does_not_overflow_float16():
    x = line([60_000, 60_000]).to(torch.float16)
    assert nn.AvgPool1d(2)(x).features.item() == nn.GlobalAvgPool()(x).item() == 60_000
