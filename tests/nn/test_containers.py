"""Modules that hold other modules or combine their outputs."""

import pytest
import torch
from oracle import random_coords
from torch.testing import assert_close

import sparseconv as sc


def line(values, positions, **options):
    coords = torch.tensor([[0, position] for position in positions])
    return sc.SparseTensor(torch.tensor(values, dtype=torch.float32), coords, **options)


class TestCAddTable:
    @pytest.mark.parametrize("inplace", [False, True])
    def test_narrower_inputs_add_into_the_leading_channels(self, inplace):
        values = [[1, 2, 3], [4, 5, 6]], [[10], [20]], [[100, 200], [300, 400]]
        leaves = [torch.tensor(v, dtype=torch.float32, requires_grad=True) for v in values]
        first = line(values[0], [0, 1]).with_features(leaves[0] * 1)
        third = line(values[2], [1, 0]).with_features(leaves[2])
        total = sc.nn.CAddTable(inplace)([first, first.with_features(leaves[1]), third])
        assert total.features.tolist() == [[311, 402, 3], [124, 205, 6]]
        assert total.metadata is first.metadata and (total is first) == inplace
        assert (first.features.tolist() == values[0]) != inplace
        total.features.backward(leaves[0].detach())
        assert [leaf.grad.tolist() for leaf in leaves] == [values[0], [[1], [4]], [[4, 5], [1, 2]]]

    @pytest.mark.parametrize("inplace", [False, True])
    def test_a_wider_later_input_is_refused_before_any_change(self, inplace):
        x = line([[1]], [0])
        with pytest.raises(ValueError, match="input 2 has 2 channels but the first has 1"):
            sc.nn.CAddTable(inplace)([x, x, line([[1, 2]], [0])])
        assert x.features.tolist() == [[1]]

    def test_in_place_with_inputs_that_share_memory(self):
        x = line([[1, 2, 3]], [0])
        sc.nn.CAddTable(inplace=True)([x, x, x, x.with_features(x.features[:, 1:])])
        assert x.features.tolist() == [[5, 9, 9]]

    def test_a_residual_link_and_a_join(self):
        x = sc.SparseTensor(torch.randn(20, 2), random_coords(20, (6, 6)))
        conv = sc.nn.SubmanifoldConv2d(2, 2, 3)
        branches = sc.nn.ConcatTable(conv, torch.nn.Identity())
        summed = sc.nn.Sequential(branches, sc.nn.CAddTable(inplace=True))(x)
        joined = sc.nn.Sequential(branches, sc.nn.JoinTable())(x)
        assert_close(summed.features, conv(x).features + x.features)
        assert_close(joined.features, torch.cat([conv(x).features, x.features], 1))


def cloud(count, channels=3, **options):
    features = torch.randn(count, channels, requires_grad=True)
    return sc.SparseTensor(features, random_coords(count, (9, 9, 9), 2), **options)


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
