"""Coordinates: awkward positions and counts, their order, and the caches built on them."""

import collections
import gc
import itertools
import weakref
from fractions import Fraction

import pytest
import torch
from oracle import random_coords, site_set
from torch.testing import assert_close

import sparseconv as sc
from sparseconv.backends import cpu, reference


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


def test_nothing_wraps_round_at_the_limits(backend):
    x = sc.SparseTensor(torch.tensor([[1.0], [2.0]]), torch.tensor([[0, -(2**30)], [0, 2**30]]))
    weight = torch.ones(1, 1, 3)
    assert sc.functional.submanifold_conv(x, weight).features.tolist() == [[1], [2]]
    assert sc.functional.conv(x, weight, stride=5, target=x).features.tolist() == [[0], [0]]
    with pytest.raises(ValueError, match=r"limit of 2\^30"):
        sc.functional.conv(x, weight)
    with pytest.raises(ValueError, match=r"limit of 2\^30"):
        sc.functional.conv_transpose(x, weight, stride=4)


@pytest.mark.parametrize("dimensions", range(1, 7))
@pytest.mark.parametrize("count", [1, 5])
def test_threaded_primitives_match_the_reference_exactly(threads, dimensions, count):
    threads(count)
    extent = round(9000 ** (1 / dimensions))
    repeated = torch.randint(-extent // 2, extent // 2, (20_000, 1 + dimensions), dtype=torch.int32)
    repeated[:, 0] &= 1
    stride = torch.randint(1, 4, (dimensions,)).tolist()
    offsets = (random_coords(7, [9] * dimensions)[:, 1:] - 4).flatten().tolist()
    results = []
    for backend in (cpu, reference):
        first, inverse = backend.distinct(repeated)
        coords = repeated[first]
        grid, size = backend.hash_grid(coords)
        table = backend.neighbours(coords, grid, coords, stride, offsets)
        results.append([first, inverse, size, table, backend.reverse(table, size)])
        results[-1] += [
            backend.parents(coords, stride, shape) for shape in (None, [3] * dimensions)
        ]
        for transposed, shape in itertools.product((False, True), (None, [3] * dimensions)):
            results[-1].append(backend.reach(coords, stride, offsets, transposed, shape))
    assert_close(*results, rtol=0, atol=0)


def test_strides_multiply_and_divide():
    x = tensor(random_coords(9, (8, 8)))
    down = sc.nn.Conv2d(2, 2, 2, stride=(2, 3))(x)
    up = sc.nn.ConvTranspose2d(2, 2, 2, stride=2)(down)
    assert (x.stride, down.stride, up.stride) == ((1, 1), (2, 3), (1, Fraction(3, 2)))
    assert sc.nn.ConvTranspose2d(2, 2, 2, stride=(2, 3))(down, target=x).stride == (1, 1)


def test_rulebooks_are_built_once_per_window_and_target(monkeypatch):
    calls, neighbours = [], cpu.neighbours
    monkeypatch.setattr(cpu, "neighbours", lambda *a: calls.append(a) or neighbours(*a))
    x = tensor(random_coords(200, (9, 9, 9)), spatial_shape=9)
    net = sc.models.UNet(2, 2, stem_channels=4, down_channels=[4, 4])
    net(x), net(x)
    assert len(calls) == 3 + 2  # 3x3x3 on three levels, and two strides

    weight = torch.randn(2, 2, 3, 3, 3)
    targets = [None, tensor(random_coords(9, (9, 9, 9))), tensor(random_coords(9, (9, 9, 9)))]
    for *window, target in itertools.product((1, 2), (0, 1), (1, 2), targets):
        fresh = sc.SparseTensor(x.features, x.coords, spatial_shape=9)
        a, b = (sc.functional.conv(t, weight, None, *window, target=target) for t in (x, fresh))
        assert torch.equal(a.features, b.features)


def test_caches_die_without_the_cycle_collector():
    x = tensor(random_coords(50, (8, 8, 8)))
    gc.disable()
    try:
        down = sc.nn.Conv3d(2, 2, 2, stride=2)(x)
        up = sc.nn.ConvTranspose3d(2, 2, 2, stride=2)
        results = [up(down), up(down, target=x), sc.models.UNet(2, 2)(x), down, x]
        watched = [weakref.ref(y.metadata) for y in results]
        watched += [weakref.ref(rules.table) for *_, rules in x.metadata._rulebooks]
        del x, down, results
        assert [ref() for ref in watched] == [None] * len(watched)
    finally:
        gc.enable()


def test_passing_targets_leave_no_pile_of_rulebooks():
    x, layer = tensor(random_coords(50, (8, 8))), sc.nn.Conv2d(2, 2, 3)
    for _ in range(5):
        layer(x, target=tensor(random_coords(9, (8, 8))))
    assert len(x.metadata._rulebooks) == 1


@pytest.mark.parametrize("dimensions", range(1, 7))
@pytest.mark.parametrize("reach", [3, 255, 2**30])
def test_merging_tells_apart_sites_whose_packed_keys_are_equal(dimensions, reach):
    """Each column takes values around the powers of two, where a key's fields overflow."""
    torch.manual_seed(dimensions)
    values = torch.tensor([2**bit + step for bit in range(30) for step in (-1, 0, 1)])
    values = values[values <= reach]
    field = 2 ** (56 // dimensions)
    coords = values[torch.randint(len(values), (20_000, 1 + dimensions))]
    carried = coords.clone()
    if field < reach // 2:
        carried[:, -2] += 1
        carried[:, -1] -= field
    coords = torch.cat([coords, carried])
    x = sc.SparseTensor(torch.ones(len(coords), 1), coords, reduce="sum")
    counts = collections.Counter(map(tuple, coords.tolist()))
    assert x.coords.tolist() == [list(site) for site in counts]
    assert x.features[:, 0].tolist() == list(counts.values())
