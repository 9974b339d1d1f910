"""MinkowskiEngine's `utils`, on every shape and type of array that the originals take."""

import numpy as np
import pytest
import torch

from sparseconv.compat.minkowski import utils

CELLS, LABELS = np.array([[3, 1], [0, 1], [3, 1], [0, 0], [0, 1]]), np.array([1, 0, 0, 1, 0])
TYPES = "u1 u2 u4 u8 i1 i2 >i4 f2 f4 >f8 longdouble object"


@pytest.mark.parametrize("kind", TYPES.split())
@pytest.mark.parametrize("size", [None, 1, 1.0, np.float32(1), [1, 1], np.ones(2), torch.ones(2)])
def test_coordinates_of_any_type(kind, size):
    cells, index = utils.sparse_quantize(
        CELLS.astype(kind), return_index=True, quantization_size=size
    )
    assert cells.dtype == torch.int32
    assert (cells.tolist(), index.tolist()) == (CELLS[[0, 1, 3]].tolist(), [0, 1, 3])


@pytest.mark.parametrize(
    "labels",
    [
        LABELS[:, None],
        LABELS.tolist(),
        torch.tensor(LABELS)[:, None],
        *(LABELS.astype(k) for k in ["?", *TYPES.split()]),
    ],
)
def test_labels_of_any_type_and_as_a_column(labels):
    assert utils.sparse_quantize(CELLS, labels=labels, ignore_label=9)[1].tolist() == [9, 0, 1]


@pytest.mark.parametrize("columns", [2, 7, 12])
@pytest.mark.parametrize("shift", [-5, 2**31 - 4, -(2**31)])
def test_any_number_of_columns_anywhere_in_int32(columns, shift):
    cells = np.tile(CELLS, 6)[:, :columns] + shift
    expected = [[0, 1, 3], [0, 1, 0, 2, 1]]
    for maps in (
        utils.sparse_quantize(cells, return_maps_only=True, return_inverse=True),
        utils.unique_coordinate_map(torch.from_numpy(cells).int()),
        utils.quantization.quantize(cells.astype(np.int32)),
        utils.quantization.quantize_label(cells.astype(np.int32), LABELS, 9)[:2],
    ):
        assert [each.tolist() for each in maps] == expected


@pytest.mark.parametrize("kind", ["u1", "u2", "u4", "u8", "i2", "f2", "f8"])
def test_collating_any_type(kind):
    parts = [CELLS.astype(kind)[::-1], CELLS[:0]]
    coords, feats, labels = utils.sparse_collate(
        parts, [np.ones((5, 2, 2)), np.ones((0, 2, 2))], [LABELS[:, None], LABELS[:0, None]]
    )
    assert coords.tolist() == [[0, *cell] for cell in CELLS[::-1].tolist()]
    assert (feats.shape, labels.shape) == ((5, 2, 2), (5, 1))


def test_features_of_any_type_and_a_kernel_with_more_axes():
    assert utils.sparse_quantize(CELLS, np.array([list("abcde")]).T)[1].tolist() == [
        ["a"],
        ["b"],
        ["d"],
    ]
    assert utils.kaiming_normal_(torch.empty(2, 100, 50, 4)).std() == pytest.approx(0.1, rel=0.05)
