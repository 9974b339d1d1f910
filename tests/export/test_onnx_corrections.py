"""torch's own operators that its exporter gets wrong, and the check that would find another."""

import pytest
import torch
from graphs import Forward, exported
from torch.testing import assert_close

import sparseconv as sc
from sparseconv.export import corrections


def mean_by_group(rows, include_self=False):
    groups = (rows[:, :1].long() % 4).expand(-1, 3)  # The last group stays empty.
    return rows.new_full((5, 3), 7).scatter_reduce(
        0, groups, rows, "mean", include_self=include_self
    )


def keys(rows):
    return rows * torch.tensor([2**28, 2**10, 1]) + 1


def on_a_grid(rows):
    """Points in whole centimetres, as a LAS file holds them."""
    return (rows % 2000 - 1000) * 0.01


SIDES = torch.tensor([0.05, -0.1, 0.2])
FUNCTIONS = {
    "floor": lambda rows: torch.div(rows, 3, rounding_mode="floor"),
    "floor of int32": lambda rows: torch.div(rows.int(), -7, rounding_mode="floor"),
    "truncation": lambda rows: torch.div(rows, torch.tensor([2, -3, 5]), rounding_mode="trunc"),
    "floor of floats": lambda rows: torch.div((rows % 50).float(), 4, rounding_mode="floor"),
    "cells of points on their edges": lambda rows: on_a_grid(rows) // 0.05,
    "cells of unlike sides": lambda rows: on_a_grid(rows).div(SIDES, rounding_mode="floor"),
    "place in a cell": lambda rows: on_a_grid(rows) % 0.05,
    "place in cells of unlike sides": lambda rows: on_a_grid(rows) % SIDES,
    "division by zero": lambda rows: (on_a_grid(rows).abs() + 1) // 0,
    "remainders of keys": lambda rows: (keys(rows) % -7, keys(rows).fmod(7), keys(rows) // 7),
    "extremes": lambda rows: (keys(rows).amax(1), keys(rows).sum(0).amin()),
    "product of a row": lambda rows: (rows[:, :2].prod(1), rows[:, 1:].int().prod(-1, True)),
    "product of floats": lambda rows: (rows % 2 + 1.0).prod(0),
    "mean": lambda rows: mean_by_group((rows % 50).float()),
    "mean with self": lambda rows: mean_by_group((rows % 50).float(), True),
    "mean of integers": mean_by_group,
    "sum of a row": lambda rows: keys(rows).sum(-1),
    "sum of a column": lambda rows: keys(rows).sum(0, keepdim=True),
    "sum of all": lambda rows: keys(rows).sum(),
    "count": lambda rows: (rows > 0).sum(1),
    "sum of floats": lambda rows: (rows % 50).float().sum(),
    "unique": lambda rows: rows.int().remainder(9).unique(return_inverse=True, return_counts=True),
    "unique rows": lambda rows: rows.int().remainder(2).unique(dim=0, return_inverse=True),
}


def rows_of(count):
    return torch.randint(-(2**29), 2**29, (count, 3))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_graph_gives_torchs_values(name, tmp_path):
    run = exported(Forward(FUNCTIONS[name]), (rows_of(5),), tmp_path)
    for count in (40, 1, 0)[: 2 if name == "unique rows" else 3]:  # torch refuses no rows there.
        expected = FUNCTIONS[name](rows := rows_of(count))
        expected = expected if isinstance(expected, tuple) else (expected,)
        assert_close(tuple(run(rows).values()), expected)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda values, other: values, "differs from the model in output"),
        (lambda values, other: corrections.op.Gather(values, [99]), "fails on the example"),
    ],
)
def test_a_mistranslation_gives_a_warning(wrong, message, tmp_path, monkeypatch):
    def definition(values, other):
        return corrections.op.Identity(wrong(values, other))

    monkeypatch.setitem(corrections.CORRECTIONS, torch.ops.aten.maximum.default, definition)
    model = Forward(lambda rows: rows.maximum(-rows))
    with pytest.warns(UserWarning, match=message):
        sc.export_onnx(model, (torch.full((4, 3), -1e-4),), tmp_path / "model.onnx")


def test_a_graph_that_does_not_load_is_refused(tmp_path, monkeypatch):
    def definition(values, other):
        return corrections.op.Max(values, corrections.cast(other))

    monkeypatch.setitem(corrections.CORRECTIONS, torch.ops.aten.maximum.default, definition)
    model = Forward(lambda rows: rows.maximum(-rows))
    with pytest.raises(NotImplementedError, match="cannot load"):
        sc.export_onnx(model, (torch.ones(4, 3),), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
