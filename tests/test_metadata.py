"""The caches of sites and rulebooks: what is built once, and when it is freed."""

import cProfile
import gc
import itertools
import pstats
import weakref

import pytest
import torch
from oracle import random_coords

import sparseconv as sc
from sparseconv.backends import cpu, reference
from sparseconv.functional.windowed import regular_rules, transposed_rules
from sparseconv.metadata import caches_of
from sparseconv.window import make_window


def tensor(coords, channels=2, **options):
    coords = torch.as_tensor(coords)
    return sc.SparseTensor(torch.randn(len(coords), channels), coords, **options)


@pytest.mark.filterwarnings("ignore:the target is at a level")
def test_rulebooks_are_built_once_per_window_and_target(monkeypatch):
    calls, neighbours = [], cpu.neighbours
    monkeypatch.setattr(cpu, "neighbours", lambda *a: calls.append(a) or neighbours(*a))
    x = tensor(random_coords(200, (9, 9, 9)), spatial_shape=9)
    net = sc.models.UNet(2, 2, stem_channels=4, down_channels=[4, 4])
    net(x), net(x)
    assert len(calls) == 3  # 3x3x3 on three levels. The two strides' tables need no search.

    weight = torch.randn(2, 2, 3, 3, 3)
    targets = [None, tensor(random_coords(9, (9, 9, 9))), tensor(random_coords(9, (9, 9, 9)))]
    for *window, target in itertools.product((1, 2), (0, 1), (1, 2), targets):
        fresh = sc.SparseTensor(x.features, x.coords, spatial_shape=9)
        a, b = (sc.functional.conv(t, weight, None, *window, target=target) for t in (x, fresh))
        assert torch.equal(a.features, b.features)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_builds_a_reverse_table_only_when_it_is_needed(monkeypatch, mode):
    calls, reverse = [], cpu.reverse
    monkeypatch.setattr(cpu, "reverse", lambda *a: calls.append(a) or reverse(*a))
    x = tensor(random_coords(50, (8, 8)))
    window, fresh = make_window(2, 3, 2, 1, 1), sc.SparseTensor(x.features, x.coords)
    with mode():
        coarse, down = regular_rules(x, window, "parent", None)
        y = sc.SparseTensor(torch.ones(len(coarse.coords), 2), coarse)
        assert not calls
        up, again = (transposed_rules(y, window, 0, x)[1] for _ in range(2))
    assert len(calls) == 1 and up.table is again.table is down.reverse
    assert not up.table.is_inference()
    assert torch.equal(up.table, reference.reverse(down.table, 50))
    assert torch.equal(up.table, regular_rules(fresh, window, "parent", None)[1].reverse)


def test_a_cached_rulebook_costs_few_calls_and_checks_each_side_once():
    x, window = tensor(random_coords(50, (8, 8))), make_window(2, 2, 2, 0, 1)
    y = sc.nn.Conv2d(2, 2, 2, 2)(x)
    for find in (
        lambda: regular_rules(x, window, "reach", None),
        lambda: transposed_rules(y, window, 0, x),
    ):
        find()
        with cProfile.Profile() as profile:
            find()
        calls = {name: entry[1] for (*_, name), entry in pstats.Stats(profile).stats.items()}
        assert calls["is_unchanged"] == 2 and sum(calls.values()) <= 30


def test_caches_die_without_the_cycle_collector():
    x = tensor(random_coords(50, (8, 8, 8)))
    gc.disable()
    try:
        down = sc.nn.Conv3d(2, 2, 2, stride=2)(x)
        up = sc.nn.ConvTranspose3d(2, 2, 2, stride=2)
        results = [up(down), up(down, target=x), sc.models.UNet(2, 2)(x), down, x]
        watched = [weakref.ref(y.metadata) for y in results]
        watched += [weakref.ref(rules.table) for *_, rules in caches_of(x.metadata).rulebooks]
        del x, down, results
        assert [ref() for ref in watched] == [None] * len(watched)
    finally:
        gc.enable()


def test_passing_targets_leave_no_pile_of_rulebooks():
    x, layer = tensor(random_coords(50, (8, 8))), sc.nn.Conv2d(2, 2, 3)
    for _ in range(5):
        layer(x, target=tensor(random_coords(9, (8, 8))))
    assert len(caches_of(x.metadata).rulebooks) == 1


def test_a_one_tap_layer_builds_no_table_in_inference_but_makes_its_checks():
    x, layer = tensor(random_coords(50, (8, 8))), sc.nn.SubmanifoldConv2d(2, 3, 1)
    expected = x.features @ layer.weight.flatten(1).T + layer.bias
    with torch.no_grad():
        torch.testing.assert_close(layer(x).features, expected)
        assert not caches_of(x.metadata).rulebooks
        with pytest.raises(ValueError, match="3-dimensional"):
            sc.nn.SubmanifoldConv3d(2, 3, 1)(x)
        x.coords.numpy()[0, 1] += 20
        with pytest.raises(RuntimeError, match="edited in place"):
            layer(x)


@pytest.mark.parametrize("name", ["stride", "padding", "dilation"])
def test_a_layer_follows_its_window_attributes_between_calls(name):
    x, layer = tensor(random_coords(50, (8, 8))), sc.nn.Conv2d(2, 2, 3)
    layer(x)
    setattr(layer, name, (2, 2))
    expected = sc.functional.conv(x, layer.weight, layer.bias, **{name: 2})
    assert torch.equal(layer(x).coords, expected.coords)
    assert torch.equal(layer(x).features, expected.features)
    setattr(layer, name, (1.0, 1.0))
    with pytest.raises(TypeError, match=f"{name} must be an integer"):
        layer(x)
