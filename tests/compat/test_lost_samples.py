"""A drop-in's strided layer keeps the original's sites, and warns if a sample is left with none."""

import itertools
import warnings

import pytest
import torch

from sparseconv.compat import minkowski, sparseconvnet, spconv, torchsparse, torchsparse1
from sparseconv.compat.lost_samples import _covers_every_cell
from sparseconv.window import make_window


def by_torchsparse(coords, features):
    return torchsparse.nn.Conv3d(1, 2, 2, 2)(torchsparse.SparseTensor(features, coords)).C[:, 0]


def by_torchsparse1(coords, features):
    x = torchsparse1.SparseTensor(features, coords.roll(-1, 1))
    return torchsparse1.nn.Conv3d(1, 2, 3, 4)(x).C[:, 3]


def by_spconv(coords, features):
    x = spconv.SparseConvTensor(features, coords, [8, 8, 7], 3)
    return spconv.SparseConv3d(1, 2, 2, 2)(x).indices[:, 0]


def by_spconv_pooling(coords, features):
    x = spconv.SparseConvTensor(features, coords, [8, 8, 7], 3)
    return spconv.SparseMaxPool3d(2, 2)(x).indices[:, 0]


def by_sparseconvnet(coords, features):
    x = sparseconvnet.InputLayer(3, 9)([coords.roll(-1, 1).long(), features])
    return sparseconvnet.Convolution(3, 1, 2, 2, 7, False)(x).get_spatial_locations()[:, 3]


def by_minkowski(coords, features):
    layer = minkowski.MinkowskiConvolution(1, 2, 3, 4, expand_coordinates=True, dimension=3)
    return layer(minkowski.SparseTensor(features, coords)).C[:, 0]


@pytest.mark.parametrize(
    "samples_after",
    [by_torchsparse, by_torchsparse1, by_spconv, by_spconv_pooling, by_sparseconvnet, by_minkowski],
)
@pytest.mark.parametrize("heights", [{0: 6}, {0: 1, 2: 6}, {0: 6, 1: 1}, {0: 1}, {0: 1, 2: 1}])
def test_a_flat_sample_that_no_window_covers(samples_after, heights):
    """Each layer here misses the plane at height 6. A sample that had no site is not lost."""
    plane = list(itertools.product(range(4), repeat=2))
    heights = {sample: [6] if z == 6 else [0, 1] for sample, z in heights.items()}
    coords = torch.tensor([(n, *xy, z) for n in heights for xy in plane for z in heights[n]]).int()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        left = set(samples_after(coords, torch.ones(len(coords), 1)).tolist())
    assert left == {sample for sample in heights if heights[sample] != [6]}
    expected = [f"a strided layer dropped every site of sample {n}" for n in set(heights) - left]
    assert [str(each.message).split(",")[0] for each in caught] == expected


def test_the_check_is_skipped_only_if_no_cell_can_be_missed():
    for k, s, p, d, size in itertools.product((1, 2, 3), (1, 2, 3), (0, 1), (1, 2), range(5, 11)):
        window = make_window(1, k, s, p, d)
        (count,) = window.output_shape((size,))
        read = {o * s - p + tap * d for o in range(count) for tap in range(k)}
        covers = read >= set(range(size))
        assert _covers_every_cell(window, (size,)) == (covers and d == 1)
