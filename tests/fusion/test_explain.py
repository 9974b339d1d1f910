"""`explain`: its rows, their reasons, and the lines that they name."""

import linecache

import pytest
import torch
from small_scenes import cloud

import sparseconv as sc
from sparseconv import nn


class Mixed(nn.SparseModule):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList(nn.SubmanifoldConv2d(2, 2, 3) for _ in range(3))
        self.norms = torch.nn.ModuleList(nn.BatchNorm(2) for _ in range(4))
        self.block = nn.ResidualBlock(2, 2, dimensions=2)

    def forward(self, x):
        x = torch.relu(self.norms[0](self.convs[0](x)).features), x
        x = self.convs[1](x[1].with_features(x[0]))
        x = x.with_features(x.features.clamp(max=1))
        y = self.convs[2](self.norms[1](x))
        return self.block(self.norms[2](y) + y)


def rows_of(explanation):
    return {row.layer: row for row in explanation.rows}


def line_of(row):
    file, _, line = row.source.rpartition(":")
    return linecache.getline(file, int(line)).strip()


@pytest.mark.parametrize("training", [False, True])
def test_a_compiled_model(training):
    with torch.set_grad_enabled(training):
        rows = rows_of(sc.explain(Mixed().train(training), cloud()))
    assert rows["convs.0"][1:4] == ("convolution + batch norm + relu", "float32", "")
    assert rows["norms.0"][1:4] == ("convolution + batch norm + relu", "", "")
    assert rows["block.conv2"].fused == "convolution + batch norm + sum + relu"
    assert rows["convs.1"].reason == "its result goes to `clamp`"
    assert line_of(rows["convs.1"]).startswith("x = self.convs[1](")
    assert "`clamp` came between" in rows["norms.1"].reason
    assert line_of(rows["norms.1"]).endswith("clamp(max=1))")
    assert "also used elsewhere" in rows["norms.2"].reason
    assert "did not use it" in rows["norms.3"].reason


@pytest.mark.parametrize("prepare", [lambda model: model.eval(), sc.fuse])
def test_a_model_that_is_not_compiled(prepare):
    rows = rows_of(sc.explain(prepare(Mixed())))
    assert rows["block.norm2"].fused == "convolution + batch norm + sum + relu"
    assert rows["norms.0"].reason.startswith("Mixed calls it by itself")
    assert line_of(rows["norms.0"]) == "def forward(self, x):"


def test_a_compiled_model_that_has_not_run():
    assert all("not been called" in r.reason for r in sc.explain(sc.compile(nn.BatchNorm(2))).rows)


def test_the_table_keeps_names_as_text():
    model = torch.nn.ModuleDict({"a\x1b[2J\nb": nn.BatchNorm(2)})
    header, row = str(sc.explain(model)).splitlines()
    assert header.split() == ["layer", "fused", "precision", "reason", "source"]
    assert row.startswith(r"a\x1b[2J\nb")
