"""`unfold` and `fold` against torch's."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import functional


def test_unfold_and_fold_equal_torchs(backend):
    dense, window = torch.randn(2, 3, 7, 8), ((2, 3), (2, 1), (1, 0), (1, 2))
    columns, expected = (
        functional.unfold(sc.SparseTensor.from_dense(dense), *window),
        F.unfold(dense, *window),
    )
    assert_close(columns.to_dense().flatten(2), expected)
    assert_close(
        functional.fold(columns, (7, 8), *window).to_dense(), F.fold(expected, (7, 8), *window)
    )
