"""Convolution with a filter for each position, against a direct sum."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same_values_and_gradients, read
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import nn


def line(values, **options):
    features = torch.tensor(values, dtype=torch.float32)[:, None].requires_grad_()
    coords = torch.tensor([[0, position] for position in range(len(values))])
    return sc.SparseTensor(features, coords, **options)


def direct_local(x, layer):
    x = F.pad(x, [p for p in reversed(layer.padding) for _ in range(2)])
    outputs = []
    for position in itertools.product(*map(range, layer.output_size)):
        axes = zip(position, layer.stride, layer.kernel_size, strict=True)
        patch = x[(..., *(slice(o * s, o * s + k) for o, s, k in axes))]
        outputs.append(patch.flatten(1) @ layer.weight[position].flatten(1).T)
    return torch.stack(outputs, 2).unflatten(2, layer.output_size) + layer.bias


@pytest.mark.parametrize(
    ("batch", "arguments"),
    [
        (70, (3, 70, (9,), 3, 2, 1)),
        (1, (70, 3, (4, 5), (1, 2))),
        (3, (17, 18, (5, 6), 3, 1, 1)),
        (2, (2, 3, (4, 5, 3), 2, (1, 3, 1), (1, 0, 0))),
        (2, (1, 1, (3, 3, 2, 3), 2)),
        (0, (2, 3, (4, 4), 3)),
        (2, (4, 2, (3, 3), 3)),
        (2, (4, 2, (1,), 2, 1, 1)),
    ],
)
def test_dense_local_convolution(every_kernel, batch, arguments):
    size = arguments[2]
    layer = getattr(nn, f"LocalConv{len(size)}d")(*arguments, dtype=torch.float64)
    x = torch.randn(batch, arguments[0], *size, dtype=torch.float64, requires_grad=True)
    y = layer(x)
    assert y.is_contiguous()
    assert_same_values_and_gradients(y, direct_local(x, layer), [x, *layer.parameters()])
    if batch:
        assert_close(layer(x[0]), y[0])
        sparse = layer(sc.SparseTensor.from_dense(x))
        assert_close(sparse.features, read(y, sparse.coords))


def test_local_convolution_reads_only_the_filters_that_it_needs():
    layer, x = nn.SubmanifoldLocalConv1d(1, 2, 9, 3), line([1, 2])
    expected = layer(x).features
    layer.weight.data[2:] = layer.bias.data[:, 2:] = torch.nan
    assert torch.equal(layer(x).features, expected)
