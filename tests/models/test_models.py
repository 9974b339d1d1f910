import copy

import pytest
import torch
from oracle import random_coords
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import models


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: models.MinkUNet14(3, 20), 11_580_852),
        (lambda: models.MinkUNet18(3, 20), 21_704_244),
        (lambda: models.MinkUNet34(3, 20), 37_856_052),
        (lambda: models.SECONDBackbone(4), 711_872),
    ],
)
def test_published_sizes(make, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in make().parameters()) == count


def test_second_on_the_kitti_grid():
    shape = (41, 1600, 1408)
    coords = (torch.rand(300, 4) * torch.tensor([1, *shape])).long()
    x = sc.SparseTensor(torch.randn(300, 4), coords, spatial_shape=shape, reduce="mean")
    levels = models.SECONDBackbone(4).levels(x)
    assert [y.spatial_shape for y in levels[:4]] == [
        shape,
        (21, 800, 704),
        (11, 400, 352),
        (5, 200, 176),
    ]
    assert levels[4].to_dense().flatten(1, 2).shape == (1, 256, 200, 176)


SMALL = {"stem_channels": 4, "down_channels": (5, 6)}
MAKERS = [
    lambda **o: models.UNet(3, 2, **SMALL, **o),
    lambda **o: models.UNet(3, 2, **SMALL, norm=torch.nn.BatchNorm1d, **o),
    lambda **o: models.ResNet(3, 2, stem_channels=4, channels=(5, 6), **o),
    lambda **o: models.SECONDBackbone(3, **o),
    lambda **o: models.PointVoxelUNet(3, 2, 1.5, **SMALL, **o),
]


def scores(net, features, coords):
    if isinstance(net, models.PointVoxelUNet):
        return net(coords[:, 1:], features, coords[:, 0])
    y = net(sc.SparseTensor(features, coords))
    return y if isinstance(y, torch.Tensor) else y.features


@pytest.mark.parametrize("make", MAKERS)
def test_checkpointing_keeps_less_and_changes_nothing(make):
    features, coords = torch.randn(300, 3), random_coords(300, (12, 12, 12), 2)
    plain, thrifty = make(), make(checkpoint=True)
    thrifty.load_state_dict(copy.deepcopy(plain.state_dict()))
    results, saved = [], []

    def keep(tensor):
        saved[-1] += tensor.numel()
        return tensor.detach()

    for net in (plain, thrifty):
        saved.append(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            y = scores(net, features, coords)
        results.append(
            [y, torch.autograd.grad(y.square().sum(), list(net.parameters())), net.state_dict()]
        )
    assert_close(*results, rtol=0, atol=0)
    assert saved[1] < saved[0] / 2


@pytest.mark.parametrize("make", MAKERS)
def test_a_sample_is_scored_as_if_alone(make):
    net, features, coords = make().eval(), torch.randn(300, 3), random_coords(300, (12, 12, 12), 2)
    own = coords[:, 0] == 0
    alone = scores(net, features[own], coords[own])
    both = scores(
        net, torch.cat([features[own], features[~own]]), torch.cat([coords[own], coords[~own]])
    )
    assert_close(both[: len(alone)], alone)


@pytest.mark.parametrize("make", [make for make in MAKERS if make is not MAKERS[1]])
@pytest.mark.parametrize("count", [0, 1])
def test_one_site_or_none(make, count):
    net = make()
    scores(net, torch.randn(count, 3), torch.zeros(count, 4).long()).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())
