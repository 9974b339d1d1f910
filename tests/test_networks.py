"""Norms, blocks and whole networks, at awkward sizes and in every mode."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same_values_and_gradients, densify, random_coords, read
from torch.testing import assert_close

import sparseconv as sc


def cloud(count, channels=3, **options):
    features = torch.randn(count, channels, requires_grad=True)
    return sc.SparseTensor(features, random_coords(count, (9, 9, 9), 2), **options)


def small_unet(**options):
    return sc.models.UNet(3, 4, stem_channels=5, down_channels=[6, 7], **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"affine": False, "eps": 0.1}, {"track_running_stats": False}],
)
def test_batch_norm_is_torchs(options):
    theirs, ours = torch.nn.BatchNorm1d(3, **options), sc.nn.BatchNorm(3, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    for training, count in ((True, 40), (True, 7), (False, 20)):
        x = cloud(count)
        actual, expected = ours.train(training)(x).features, theirs.train(training)(x.features)
        assert_close(actual, expected)
        upstream = torch.randn_like(actual)
        assert_close(
            torch.autograd.grad(actual, [x.features, *ours.parameters()], upstream),
            torch.autograd.grad(expected, [x.features, *theirs.parameters()], upstream),
        )
        assert_close(ours.state_dict(), theirs.state_dict())


def test_batch_norm_with_a_strided_weight():
    x, weight = cloud(50), torch.randn(6, requires_grad=True)
    actual = sc.functional.batch_norm(x, None, None, weight[::2], None, True).features
    expected = F.batch_norm(x.features, None, None, training=True) * weight[::2]
    assert_same_values_and_gradients(actual, expected, [x.features, weight])


def dense_unet(net, features, coords):
    """The network's own weights through dense layers, masked to the active sites after each."""

    def norm(layer, x, mask):
        sites = mask[:, 0].nonzero()
        rows = F.batch_norm(read(x, sites), None, None, layer.weight, layer.bias, training=True)
        return densify(rows, sites, mask.shape[2:], len(mask))

    def blocks(layers, x, mask):
        for block in layers:
            y = norm(block.norm1, F.conv3d(x, block.conv1.weight, padding=1), mask).relu()
            y = norm(block.norm2, F.conv3d(y, block.conv2.weight, padding=1), mask)
            if x.shape != y.shape:
                x = norm(block.shortcut[1], F.conv3d(x, block.shortcut[0].weight), mask)
            x = (x + y).relu()
        return x

    x, mask = (densify(f, coords, (12, 12, 12), 2) for f in (features, features[:, :1] * 0 + 1))
    x, skips = norm(net.stem[1], F.conv3d(x, net.stem[0].weight, padding=1), mask).relu(), []
    for stage in net.down:
        skips.append((x, mask))
        mask = F.max_pool3d(mask, 2)
        x = norm(stage.norm, F.conv3d(x, stage.conv.weight, stride=2), mask).relu()
        x = blocks(stage.blocks, x, mask)
    for stage in net.up:
        skip, mask = skips.pop()
        x = norm(stage.norm, F.conv_transpose3d(x, stage.conv.weight, stride=2), mask).relu()
        x = blocks(stage.blocks, torch.cat([x, skip], 1), mask)
    return F.linear(read(x, coords), net.head.weight, net.head.bias)


@pytest.mark.parametrize("spatial_shape", [None, 9])
def test_a_unet_equals_its_dense_definition(backend, spatial_shape):
    net = small_unet(blocks=[1, 2, 2, 1]).double()
    x = cloud(150, spatial_shape=spatial_shape).to(torch.float64)
    y = net(x)
    assert y.metadata is x.metadata
    expected = dense_unet(net, x.features, x.coords)
    assert_same_values_and_gradients(y.features, expected, [x.features, *net.parameters()])


@pytest.mark.parametrize("dimensions", [1, 2, 4])
def test_a_unet_in_other_dimensions(dimensions):
    x = sc.SparseTensor(torch.randn(9, 3), random_coords(9, [20] * dimensions))
    assert small_unet(dimensions=dimensions)(x).features.shape == (9, 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sc.nn.SubmanifoldConv3d(3, 4, 3),
        lambda: sc.nn.Conv3d(3, 4, 3, stride=2),
        lambda: sc.nn.Conv3d(3, 4, 3, stride=2, sites="parent"),
        lambda: sc.nn.ConvTranspose3d(3, 4, 2, stride=2),
        lambda: sc.nn.Sequential(sc.nn.BatchNorm(3), sc.nn.ReLU(), sc.nn.Linear(3, 4)),
        lambda: sc.nn.ResidualBlock(3, 4),
        small_unet,
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_no_sites(backend, make, training):
    layer, x = make().train(training), cloud(0)
    before, y = copy.deepcopy(layer.state_dict()), layer(x)
    y.features.sum().backward()
    assert y.features.shape == (0, 4) and x.features.grad.shape == (0, 3)
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in layer.parameters())
    assert_close(layer.state_dict(), before)


def test_an_empty_input_onto_a_target_gives_the_bias(backend):
    layer = sc.nn.ConvTranspose3d(3, 4, 2, stride=2)
    assert torch.equal(layer(cloud(0), target=cloud(5)).features, layer.bias.expand(5, 4))


def test_one_point_trains_and_leaves_the_statistics_alone(backend):
    net = small_unet()
    before, y = copy.deepcopy(net.state_dict()), net(cloud(1)).features
    y.sum().backward()
    assert y.isfinite().all() and all(p.grad.isfinite().all() for p in net.parameters())
    assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("grad", [True, False])
def test_autocast(dtype, training, grad):
    net, x = small_unet().train(training), cloud(300)
    expected = copy.deepcopy(net)(x).features
    with torch.set_grad_enabled(grad), torch.autocast("cpu", dtype):
        y = net(x).features
    assert y.dtype == dtype
    assert (y - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()
    if grad:
        y.square().mean().backward()
        assert all(p.grad.dtype == p.dtype and p.grad.isfinite().all() for p in net.parameters())


def test_containers_give_plain_modules_the_features():
    class Doubled(torch.nn.Module):
        def forward(self, features):
            return 2 * features

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = sc.nn.SubmanifoldConv3d(3, 3, 3)

        def forward(self, x):
            return x + self.conv(x)

    x, wrapper = cloud(30), Wrapper()
    y = sc.nn.Sequential(wrapper, torch.nn.Sequential(torch.nn.Tanh()), Doubled())(x)
    assert_close(y.features, 2 * wrapper(x).features.tanh())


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


@pytest.mark.parametrize("runs", [3, pytest.param(20, marks=pytest.mark.huge)])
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
