"""The network on the minimum-z raster, and the features that it gives to points."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from sparseconv.segmentation import Class, Segmenter
from sparseconv.segmentation.model import coarse

STEPS = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y]


def compressed(height):
    return np.sign(height) * np.log1p(abs(height) / 0.03) / 4


@pytest.fixture
def raster():
    """A point in most cells of a square that has negative coordinates too."""
    random = np.random.default_rng(0)
    cells = np.argwhere(random.random((40, 40)) < 0.7) - 17
    return np.c_[4 * (cells + random.random(cells.shape)), random.normal(900, 2, len(cells))]


def test_its_inputs_compare_each_cell_with_those_around_it(raster):
    given = coarse.raster_features(torch.from_numpy(raster))
    cells, z = np.floor(raster[:, :2] / 4), raster[:, 2]
    assert np.array_equal(given.coords[:, 1:], cells)
    for row in range(0, len(raster), 37):
        expected = [*(raster[row, :2] / 4 - cells[row] - 0.5)]
        for step in STEPS:
            other = z[(cells == cells[row] + step).all(1)]
            expected += [compressed(other[0] - z[row]), 0] if len(other) else [0, 1]
        for side in (4, 16):
            offsets = cells // side - cells[row] // side
            own, *around = (z[(offsets == step).all(1)] for step in [(0, 0), *STEPS])
            minima = [each.min() if len(each) else own.min() for each in around]
            levels = np.array([own.min(), min(minima), max(minima)])
            expected += [*compressed(z[row] - levels), len(own) / side**2]
        assert given.features[row, -len(expected) :].tolist() == pytest.approx(expected, abs=1e-4)


def written(branch, points, far):
    result = torch.empty(len(points), coarse.FEATURES)
    branch.write_features(result, torch.from_numpy(points), torch.from_numpy(far))
    return result


def test_points_get_their_cells_probabilities_and_their_height_in_it(raster):
    branch, points = coarse.CoarseBranch(), np.r_[raster + np.array([0, 0, 1.5]), raster]
    expected = branch.unet(coarse.raster_features(torch.from_numpy(raster))).features.softmax(1)
    features = written(branch, points, raster[:0])
    assert_close(features[:, :-1], 2 * expected[:, :-1].repeat(2, 1))
    assert features[:, -1].tolist() == pytest.approx(np.repeat([compressed(1.5), 0], len(raster)))


def test_a_confusion_moves_one_class_to_another():
    before = torch.rand(5, coarse.FEATURES + 2, generator=torch.Generator().manual_seed(0))
    coarse.confuse(after := before.clone(), np.random.default_rng(0))
    assert (after != before).any(0).sum() == 2 and (after == 0).all(0).sum() == 1
    assert_close(after[:, : coarse.FEATURES - 1].sum(1), before[:, : coarse.FEATURES - 1].sum(1))


def test_the_raster_stands_for_the_points_beyond_a_tile(raster):
    branch, is_own = coarse.CoarseBranch(), raster[:, 0] < 0
    whole = written(branch, raster, raster[:0])[is_own]
    assert_close(written(branch, raster[is_own], raster), whole)
    assert not torch.equal(written(branch, raster[is_own], raster[:0]), whole)


def test_it_is_the_same_far_from_the_origin(raster):
    branch, shift = coarse.CoarseBranch(), np.array([3 * 2**27, -3 * 2**21, 3000])
    near, far = (written(branch, each, raster[:0]) for each in (raster, raster + shift))
    assert_close(near, far, atol=1e-4, rtol=0)


def test_it_stays_frozen_in_a_model_that_trains():
    model = Segmenter([Class("a", (1,)), Class("b", (2,))], 1, (4, 4), format_version=5).train()
    assert model.unet.training and not any(each.training for each in model.coarse.modules())
    assert not any(each.requires_grad for each in model.coarse.parameters())
