"""The order in which the matrix kernels work through shuffled rows."""

import pytest
import torch
from module_trees import disturbed
from oracle import random_coords
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import nn
from sparseconv.backends import locality


@pytest.fixture
def reordered(monkeypatch):
    """The tables that have been put in another order."""
    tables, reorder = [], locality._reordered
    monkeypatch.setattr(locality, "_reordered", lambda t, o: tables.append(t) or reorder(t, o))
    return tables


@pytest.mark.parametrize("stride", [1, 2])
def test_working_in_another_order_changes_no_result(monkeypatch, reordered, stride):
    conv = nn.Conv3d(4, 70, 3, stride, 1, sites="parent")
    net = disturbed(nn.Sequential(conv, nn.ResidualBlock(70, 70))).eval()
    features = torch.randn(3000, 4, dtype=torch.float64, requires_grad=True)
    x, results = sc.SparseTensor(features, random_coords(3000, [150] * 3, 2)), []
    for size, tables in ((1 << 40, 0), (0, 2)):
        monkeypatch.setattr(locality, "_CACHED_BYTES", size)
        y = net(x).features
        grads = torch.autograd.grad(y.sin().sum(), [features, *net.parameters()])
        results.append([y, grads, sc.fuse(net)(x.with_features(features.detach())).features])
        assert len(reordered) == tables  # Once for each rulebook, however many passes use it.
    assert_close(*results)


@torch.no_grad()
def test_a_compiled_graph_also_orders_each_table_once(monkeypatch, reordered):
    monkeypatch.setattr(locality, "_CACHED_BYTES", 0)
    block, given = (
        nn.ResidualBlock(4, 4).eval(),
        (torch.randn(300, 4), random_coords(300, [99] * 3)),
    )

    def function(features, coords):
        return block(sc.SparseTensor(features, coords)).features

    actual = torch.compile(function, fullgraph=True, backend="aot_eager")(*given)
    assert len(reordered) == 1
    assert_close(actual, function(*given))


def test_shuffled_rows_while_the_default_device_is_another(reordered):
    x = sc.SparseTensor(torch.randn(20_000, 32), random_coords(20_000, [150] * 3))
    layer = nn.SubmanifoldConv3d(32, 2, 3)
    with torch.device("meta"):
        y = layer(x)
    assert reordered
    assert_close(y.features, layer(sc.SparseTensor(x.features, x.coords)).features)
