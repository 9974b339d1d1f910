"""Small networks with no sites, with one site, and under autocast."""

import copy

import pytest
import torch
from oracle import random_coords
from torch.testing import assert_close

import sparseconv as sc


def cloud(count, channels=3, **options):
    features = torch.randn(count, channels, requires_grad=True)
    return sc.SparseTensor(features, random_coords(count, (9, 9, 9), 2), **options)


def small_unet(**options):
    return sc.models.UNet(3, 4, stem_channels=5, down_channels=[6, 7], **options)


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


@pytest.mark.filterwarnings("ignore:the target is at a level")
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
