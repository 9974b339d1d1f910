"""Pooling, unfolding and local convolution against dense torch and worked tables."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same_values_and_gradients, read
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import functional, nn
from sparseconv.compat import caffe, torch7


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


def test_unfold_and_fold_equal_torchs(backend):
    dense, window = torch.randn(2, 3, 7, 8), ((2, 3), (2, 1), (1, 0), (1, 2))
    columns, expected = (
        functional.unfold(sc.SparseTensor.from_dense(dense), *window),
        F.unfold(dense, *window),
    )
    assert_close(columns.to_dense().flatten(2), expected)
    assert_close(
        functional.fold(columns, (7, 8), *window).to_dense(), F.fold(expected, (7, 8), *window)
    )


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


def test_torch7_shapes_and_initialisation():
    layer = torch7.SpatialConvolutionLocal(3, 8, 20, 11, 5, 2, 3, 1, 1)
    assert (layer.weight.shape, layer.bias.shape) == ((12, 6, 8, 3, 2, 5), (8, 12, 6))
    for std, bound in ((None, 30**-0.5), (2, 2 * 3**0.5)):
        layer.reset(std)
        assert all(0.98 * bound < p.abs().max() <= bound for p in layer.parameters())
    with pytest.raises(ValueError, match=r"takes \[3, 11, 20\].*got \[3, 20, 11\]"):
        layer(torch.zeros(3, 20, 11))


@pytest.mark.parametrize("count", [1, 2])
def test_caffe_blobs_both_ways(count):
    random = np.random.default_rng(0)
    blobs = [random.normal(size=(4, 1, 18, 12)), random.normal(size=(1, 1, 4, 12))][:count]
    layer, x = caffe.from_blobs(blobs, (5, 7), 3, 2, 1), torch.randn(1, 2, 5, 7).double()
    expected = (blobs[0][:, 0] * F.unfold(x, 3, 1, 1, 2).numpy()).sum(1) + sum(
        b[0, 0] for b in blobs[1:]
    )
    assert_close(layer(x)[0].flatten(1), torch.from_numpy(expected))
    assert_close(caffe.to_blobs(layer), blobs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LocalConv3d(64, 64, 512, 3), r"weight of shape \[510, .*54,650.\d GiB"),
        (lambda: nn.LocalConv1d(1, 1, 2, 3), "which is empty"),
        (lambda: nn.LocalConv1d(1, 1, 4, 3)(line([1], spatial_shape=5)), r"\(4,\).*\(5,\)"),
        (lambda: nn.SubmanifoldLocalConv1d(1, 1, 2, 3)(line([1, 2, 3])), "outside.*input_size"),
        (lambda: nn.LocalConv1d(1, 1, 3, 3)(line([1]), target=line([1, 2])), "target must lie"),
        (lambda: nn.LocalConv1d(2, 1, 3, 3)(torch.zeros(1, 3)), "takes 2 channels"),
        (lambda: nn.MaxPool2d(2)(line([1])), "needs 3 columns"),
        (lambda: nn.AvgPool1d(2, overlap_grad="max"), "overlap_grad must be one of"),
        (lambda: functional.fold(line([1]), kernel_size=2), "no multiple of the 2 taps"),
        (lambda: functional.fold(line([1], spatial_shape=3), 9, 1), r"has \(9,\) windows"),
        (
            lambda: functional.interpolate(line([1]), torch.ones(1, 1), 1, batch=torch.tensor([1])),
            "batch_size is 1",
        ),
        (lambda: functional.prune(line([1]), torch.ones(1)), "mask must be torch.bool"),
        (lambda: functional.broadcast_add(line([1]), torch.ones(2, 1)), r"must be \[1, 1\]"),
        (lambda: nn.OffsetConv(1, 1, [(0,), (0,)]), "1 repeat"),
        (lambda: nn.OffsetConv(1, 1, [(0,), (0, 1)]), "an offset must be"),
        (lambda: nn.InstanceNorm(2)(line([1])), "takes 2 channels"),
        (lambda: caffe.from_blobs([np.zeros((4, 1, 18, 12))], 5, 3), r"needs \[4, 1, 18, 9\]"),
        (lambda: caffe.to_blobs(nn.LocalConv2d(1, 1, 5, (2, 3))), "square kernel"),
        (lambda: caffe.to_blobs(nn.LocalConv2d(1, 1, 2, 3, 1, 1)), "no larger than the input"),
    ],
)
def test_the_error_names_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
