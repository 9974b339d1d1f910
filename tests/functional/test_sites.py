"""Coordinates: awkward positions, strides and look-ups."""

import itertools
from fractions import Fraction

import pytest
import torch
from oracle import random_coords, site_set
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import functional


def tensor(coords, channels=2, **options):
    coords = torch.as_tensor(coords)
    return sc.SparseTensor(torch.randn(len(coords), channels), coords, **options)


def by_site(y):
    return dict(zip(map(tuple, y.coords.tolist()), y.features, strict=True))


@pytest.mark.parametrize("m", [3, -7, 2**29 - 3])
def test_a_shift_of_two_m_moves_a_strided_output_by_m(backend, m):
    x = tensor(random_coords(200, (11, 11, 11)) - torch.tensor([0, 5, 5, 5]))
    layer, shift = sc.nn.Conv3d(2, 3, 3, stride=2), torch.tensor([0, m, m, m])
    y, moved = layer(x), layer(sc.SparseTensor(x.features, x.coords + 2 * shift))
    assert torch.equal(moved.coords, y.coords + shift)
    assert torch.equal(moved.features, y.features)
    axes = [[[o for o in range(-4, 3) if 0 <= c - 2 * o <= 2] for c in s[1:]] for s in x.coords]
    assert site_set(y.coords) == {(0, *o) for site in axes for o in itertools.product(*site)}


@pytest.mark.parametrize("sites", ["reach", "parent"])
def test_the_far_corner_of_a_large_batch(backend, sites):
    coords = random_coords(500, (9, 9), 32) + torch.tensor([0, 65527, 65527])
    y = sc.nn.Conv2d(2, 2, 2, stride=2, sites=sites)(tensor(coords, spatial_shape=65536))
    assert site_set(y.coords) == {(b, i // 2, j // 2) for b, i, j in coords.tolist()}


@pytest.mark.parametrize("offset", [[0, 10**6, 10**6, -(10**6)], [1, 0, 0, 0], [0, 0, 0, 2**29]])
def test_far_clusters_and_other_samples_do_not_meet(backend, offset):
    coords = random_coords(90, (6, 6, 6))
    parts = [tensor(coords), tensor(coords + torch.tensor(offset))]
    both = sc.SparseTensor(
        *(torch.cat(v) for v in zip(*[(p.features, p.coords) for p in parts], strict=True))
    )
    net = sc.nn.Sequential(sc.nn.SubmanifoldConv3d(2, 3, 3), sc.nn.Conv3d(3, 2, 3, 2, 1))
    assert_close(by_site(net(both)), by_site(net(parts[0])) | by_site(net(parts[1])))


@pytest.mark.parametrize("spacing", [1, 2**16])
@pytest.mark.parametrize("count", [2**k + extra for k in (1, 6, 13) for extra in (-1, 0, 1)])
def test_look_ups_are_exact(backend, count, spacing):
    cells = random_coords(count, (24, 24, 24)) - torch.tensor([0, 12, 12, 12])
    x = sc.SparseTensor(torch.arange(1.0, count + 1)[:, None], cells * spacing)
    weight = torch.zeros(1, 1, 3, 3, 3)
    weight[0, 0, 2, 1, 0] = 1
    y = sc.functional.submanifold_conv(x, weight, dilation=spacing)
    rows = {tuple(cell): row for row, cell in enumerate(cells.tolist(), 1)}
    assert y.features[:, 0].tolist() == [rows.get((0, i + 1, j, k - 1), 0) for _, i, j, k in rows]


@pytest.mark.filterwarnings("ignore:the target is at a level")
def test_nothing_wraps_round_at_the_limits(backend):
    x = sc.SparseTensor(torch.tensor([[1.0], [2.0]]), torch.tensor([[0, -(2**30)], [0, 2**30]]))
    weight = torch.ones(1, 1, 3)
    assert sc.functional.submanifold_conv(x, weight).features.tolist() == [[1], [2]]
    assert sc.functional.conv(x, weight, stride=5, target=x).features.tolist() == [[0], [0]]
    with pytest.raises(ValueError, match=r"limit of 2\^30"):
        sc.functional.conv(x, weight)
    with pytest.raises(ValueError, match=r"limit of 2\^30"):
        sc.functional.conv_transpose(x, weight, stride=4)


def test_strides_multiply_and_divide():
    x = tensor(random_coords(9, (8, 8)))
    down = sc.nn.Conv2d(2, 2, 2, stride=(2, 3))(x)
    up = sc.nn.ConvTranspose2d(2, 2, 2, stride=2)(down)
    assert (x.stride, down.stride, up.stride) == ((1, 1), (2, 3), (1, Fraction(3, 2)))
    assert sc.nn.ConvTranspose2d(2, 2, 2, stride=(2, 3))(down, target=x).stride == (1, 1)


def test_lookup(backend):
    x = sc.SparseTensor(torch.ones(2, 1), torch.tensor([[1, -4], [0, 7]]))
    assert functional.lookup(x, torch.tensor([[0, 7], [0, -4], [5, 7], [1, -4]])).tolist() == [
        1,
        -1,
        -1,
        0,
    ]


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 1, 1), (2, 1, 3), (3, 2, 1), (2, 2, 1)]
)
def test_neighbours_lists_the_row_under_each_tap(backend, size, stride, dilation):
    coords = random_coords(70, (9, 9), 2) - torch.tensor([0, 4, 4])
    x = sc.SparseTensor(torch.ones(70, 1), coords)
    target = sc.functional.max_pool(x, stride)
    options = {"stride": stride, "dilation": dilation, "target": target if stride > 1 else None}
    if stride > 1 and (padding := dilation * (size - 1) // 2):
        with pytest.raises(ValueError, match="needs the padding="):
            sc.functional.neighbours(x, size, **options)
        options["padding"] = padding
    rows = {tuple(site): row for row, site in enumerate(coords.tolist())}
    taps = [tap * dilation - dilation * (size - 1) // 2 for tap in range(size)]
    expected = [
        [rows.get((sample, a * stride + i, b * stride + j), -1) for i in taps for j in taps]
        for sample, a, b in target.coords.tolist()
    ]
    sc.functional.neighbours(x, size, **options).zero_()  # The table is the caller's own.
    assert sc.functional.neighbours(x, size, **options).tolist() == expected
