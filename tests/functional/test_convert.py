"""Conversion to and from torch's and SciPy's sparse arrays."""

import pytest
import scipy.sparse
import torch
from oracle import assert_same_values_and_gradients, random_coords
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import functional


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_sparse_coo_both_ways():
    x = sc.SparseTensor(leaf(9, 2), random_coords(9, (3, 4), 2), batch_size=3, spatial_shape=(3, 5))
    coo = functional.to_sparse_coo(x)
    assert_close(coo.to_dense().movedim(-1, 1), x.to_dense())
    again = functional.from_sparse_coo(coo)
    assert_same_values_and_gradients(again.to_dense(), x.to_dense(), [x.features])
    assert functional.from_sparse_coo(torch.eye(2).to_sparse()).to_dense().tolist() == [
        [[1, 0]],
        [[0, 1]],
    ]


def test_scipy_both_ways():
    matrix = scipy.sparse.coo_array(([1.0, 2.0, 4.0], ([0, 1, 0], [2, 0, 2])), shape=(3, 4))
    for source in (matrix, matrix.tocsr()):
        x = functional.from_scipy(source)
        assert (
            x.to_dense()[0, 0].tolist()
            == functional.to_scipy(x).toarray().tolist()
            == matrix.toarray().tolist()
        )
    with pytest.raises(ValueError, match="none is negative"):
        functional.to_scipy(sc.SparseTensor(torch.ones(1, 1), torch.tensor([[0, -1, 0]])))
