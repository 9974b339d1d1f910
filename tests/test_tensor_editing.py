"""Rebuilding a tensor, choosing its sites, and arithmetic."""

import operator
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
import pytest
import torch
from oracle import assert_same_values_and_gradients, random_coords
from torch.testing import assert_close

import sparseconv as sc

OPERATIONS = operator.add, operator.sub, operator.mul, operator.truediv


@pytest.fixture
def x():
    features, coords = torch.randn(6, 3, requires_grad=True), random_coords(6, (8, 8), 2)
    return sc.SparseTensor(features, coords, batch_size=3, spatial_shape=8, stride=(2, 4))


@pytest.mark.parametrize("layer", [sc.nn.Conv2d(3, 3, 2, 2), sc.nn.ConvTranspose2d(3, 3, 8, 8)])
@pytest.mark.parametrize("reduce", [None, "sum"])
def test_a_tensor_rebuilt_from_its_parts_adds_to_its_own_level(x, layer, reduce):
    y = layer(x)
    assert y.stride in ((4, 8), (Fraction(1, 4), Fraction(1, 2)))
    rebuilt = sc.SparseTensor(y.features.flip(0), y.coords.flip(0), stride=y.stride, reduce=reduce)
    assert_close((y + rebuilt).features, 2 * y.features)
    with pytest.raises(ValueError, match="give stride="):
        y + sc.SparseTensor(y.features, y.coords)


@pytest.mark.parametrize("stride", [0, -2, 0.5, (1, 2, 3), Fraction(-1, 2)])
def test_a_bad_stride(x, stride):
    with pytest.raises((TypeError, ValueError), match="stride must be"):
        sc.SparseTensor(x.features, x.coords, stride=stride)


MASK = [True, False, False, True, True, False]


@pytest.mark.parametrize(
    "chosen",
    [
        MASK,
        torch.tensor(MASK),
        np.array(MASK),
        [4, -1, 0],
        torch.tensor([5, 2]).int(),
        np.array([3]),
        [],
        slice(1, None, 2),
    ],
)
def test_choosing_sites(x, chosen):
    y = x[chosen]
    assert (y.batch_size, y.spatial_shape, y.stride) == (3, (8, 8), (2, 4))
    assert_close(y.coords, x.coords[chosen])
    assert_same_values_and_gradients(y.features, x.features[chosen], [x.features])


@pytest.mark.parametrize(
    ("chosen", "kind", "message"),
    [
        ([1, -5], ValueError, "row 1 is chosen more than once"),
        ([6], IndexError, "row 6 is out of range"),
        ([-7], IndexError, "row -7 is out of range"),
        (MASK[:5], ValueError, "has 5 rows"),
        (0, TypeError, "unbind"),
        ((slice(None), 1), TypeError, "with_features"),
        (torch.tensor(MASK).byte(), TypeError, "mask or rows"),
        (torch.ones(2), TypeError, "must hold integers"),
        (torch.ones(6, 1).bool(), ValueError, r"must be \[N\]"),
    ],
)
def test_a_bad_choice(x, chosen, kind, message):
    with pytest.raises(kind, match=message):
        x[chosen]


def test_it_is_still_no_sequence(x):
    assert not isinstance(x, Iterable)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("shape", [(), (1,), (3,), (1, 3), (6, 1), (6, 3)])
def test_arithmetic_with_a_tensor(x, operation, shape):
    other = torch.randn(shape, requires_grad=True)
    for turn in 1, -1:
        y, expected = (operation(*[each, other][::turn]) for each in (x, x.features))
        assert y.metadata is x.metadata
        assert_same_values_and_gradients(y.features, expected, [x.features, other])


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    "number", [3, 0.5, np.float32(2), np.float64(2), np.full(3, 2, np.float32)]
)
def test_arithmetic_with_a_number(x, operation, number):
    for turn in 1, -1:
        expected = operation(*[x.features, torch.tensor(number).float()][::turn])
        assert_close(operation(*[x, number][::turn]).features, expected)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_arithmetic_aligns_sites(x, operation):
    other = x.with_features(torch.randn(6, 3))
    assert_close(
        operation(x, other[torch.randperm(6)]).features, operation(x.features, other.features)
    )
    with pytest.raises(ValueError, match="different sites"):
        operation(x, other[:5])


def test_one_channel_scales_any_number_but_adds_to_none(x):
    gate = x.with_features(torch.rand(6, 1))
    assert_close(
        [(gate * x).features, (-x / gate).features],
        [gate.features * x.features, -x.features / gate.features],
    )
    with pytest.raises(ValueError, match="3 and 1 channels"):
        x - gate


@pytest.mark.parametrize(("channels", "shape"), [(1, (6,)), (3, (6,)), (3, (2, 3)), (3, (1, 6, 3))])
def test_an_operand_that_does_not_broadcast_over_rows(x, channels, shape):
    with pytest.raises(ValueError, match="does not broadcast"):
        x.with_features(x.features[:, :channels]) * torch.ones(shape)


def test_editing_compiles():
    def edit(features, coords, rows):
        x = sc.SparseTensor(features, coords, stride=2)
        y = (1 - x[rows] * 2) / 3
        z = y[y.features[:, 0] > 0]
        return (-z * z - z / z.with_features(z.features[:, :1])).features, sc.functional.neighbours(
            z, 3
        )

    torch.compiler.reset()
    compiled = torch.compile(edit, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in 30, 50:
        given = torch.randn(count, 3), random_coords(count, (9, 9)), torch.randperm(count)[5:]
        assert_close(compiled(*given), edit(*given))
