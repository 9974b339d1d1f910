"""The U-Net against its dense definition, and in other dimensions."""

import pytest
import torch
import torch.nn.functional as F
from module_trees import disturbed
from oracle import assert_same_values_and_gradients, densify, random_coords, read
from torch.testing import assert_close

import sparseconv as sc


def cloud(count, channels=3, **options):
    features = torch.randn(count, channels, requires_grad=True)
    return sc.SparseTensor(features, random_coords(count, (9, 9, 9), 2), **options)


def small_unet(**options):
    return sc.models.UNet(3, 4, stem_channels=5, down_channels=[6, 7], **options)


def dense_unet(net, features, coords, activation=F.relu, stem_activation=F.relu):
    """The network's own weights through dense layers, masked to the active sites after each."""

    def norm(layer, x, mask):
        sites = mask[:, 0].nonzero()
        running = (None, None) if net.training else (layer.running_mean, layer.running_var)
        rows = F.batch_norm(read(x, sites), *running, layer.weight, layer.bias, net.training)
        return densify(rows, sites, mask.shape[2:], len(mask))

    def blocks(layers, x, mask):
        for block in layers:
            y = activation(norm(block.norm1, F.conv3d(x, block.conv1.weight, padding=1), mask))
            y = norm(block.norm2, F.conv3d(y, block.conv2.weight, padding=1), mask)
            if x.shape != y.shape:
                x = norm(block.shortcut[1], F.conv3d(x, block.shortcut[0].weight), mask)
            x = activation(x + y)
        return x

    x, mask = (densify(f, coords, (12, 12, 12), 2) for f in (features, features[:, :1] * 0 + 1))
    x = stem_activation(norm(net.stem[1], F.conv3d(x, net.stem[0].weight, padding=1), mask))
    skips = []
    for stage in net.down:
        skips.append((x, mask))
        mask = F.max_pool3d(mask, 2)
        x = activation(norm(stage.norm, F.conv3d(x, stage.conv.weight, stride=2), mask))
        x = blocks(stage.blocks, x, mask)
    for stage in net.up:
        skip, mask = skips.pop()
        x = activation(norm(stage.norm, F.conv_transpose3d(x, stage.conv.weight, stride=2), mask))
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


def hooked(net):
    for module in net.modules():
        module.register_forward_hook(lambda *_: None)
    return net


WAYS = {
    "as it is": lambda net: net,
    "hooked": hooked,
    "synchronised": sc.nn.SyncBatchNorm.convert_sync_batchnorm,
    "synchronised by torch": torch.nn.SyncBatchNorm.convert_sync_batchnorm,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("leaky", [False, True])
@torch.no_grad()
def test_a_unet_with_other_activations_is_one_function(way, leaky):
    net, x = disturbed(small_unet()), cloud(150).to(torch.float64)
    for module in list(net.modules()):
        if leaky and hasattr(module, "relu"):
            module.relu = sc.nn.LeakyReLU(0.3)
    net.stem[2] = sc.nn.GELU()
    net, activation = WAYS[way](net), (lambda f: F.leaky_relu(f, 0.3)) if leaky else F.relu
    for training in (True, False):
        actual = net.train(training)(x).features
        assert_close(actual, dense_unet(net, x.features, x.coords, activation, F.gelu))
    assert_close(sc.fuse(net)(x).features, actual)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_second_derivatives_equal_those_of_the_dense_definition(backend, checkpoint):
    net, x = disturbed(small_unet(checkpoint=checkpoint)), cloud(150).to(torch.float64)
    leaves, results = [x.features, *net.parameters()], []
    for y in (net(x).features, dense_unet(net, x.features, x.coords)):
        first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in first), leaves))
    assert_close(*results)


@pytest.mark.parametrize("dimensions", [1, 2, 4])
def test_a_unet_in_other_dimensions(dimensions):
    x = sc.SparseTensor(torch.randn(9, 3), random_coords(9, [20] * dimensions))
    assert small_unet(dimensions=dimensions)(x).features.shape == (9, 4)
