"""torch's operators on coordinates and keys, and the check of a new graph against its model."""

import pytest
import torch
from graphs import Forward, exported
from torch.testing import assert_close

import sparseconv as sc
from sparseconv.export import corrections, graph
from sparseconv.export.libraries import outputs_of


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


@pytest.mark.parametrize("needs_rows", [False, True])
def test_a_graph_gives_torchs_values(needs_rows, tmp_path):
    names = [name for name in FUNCTIONS if (name == "unique rows") == needs_rows]
    model = Forward(lambda rows: {name: FUNCTIONS[name](rows) for name in names})
    run = exported(model, (rows_of(5),), tmp_path)
    for rows in map(rows_of, (40, 1) if needs_rows else (40, 1, 0)):
        assert_close(run(rows), outputs_of(model(rows)))


def export_with(definition, path, monkeypatch):
    monkeypatch.setitem(corrections.CORRECTIONS, torch.ops.aten.maximum.default, definition)
    sc.export_onnx(Forward(lambda rows: rows.maximum(-rows)), (torch.full((4, 3), -1e-4),), path)


def test_a_mistranslation_gives_a_warning(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="differs from the model in output"):
        export_with(lambda one, other: graph.op.Identity(one), tmp_path / "a.onnx", monkeypatch)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda one, other: graph.op.Max(one, graph.cast(other)), "cannot load"),
        (lambda one, other: graph.op.Gather(one, [99]), "fails on the example"),
    ],
)
def test_a_graph_that_does_not_load_or_run_is_refused(wrong, message, tmp_path, monkeypatch):
    with pytest.raises(NotImplementedError, match=message):
        export_with(wrong, tmp_path / "a.onnx", monkeypatch)
    assert not list(tmp_path.iterdir())
