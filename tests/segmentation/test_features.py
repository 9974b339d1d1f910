"""The voxel size and the features that are worked out from a survey's points."""

import numpy as np
import pytest
import torch
from surveys import changed
from torch.testing import assert_close

import sparseconv as sc
from sparseconv.segmentation import Settings, synthetic
from sparseconv.segmentation.model import features
from sparseconv.segmentation.training.statistics import DatasetStatistics


def surfaces(points):
    return torch.cat([*features.Surroundings(points).surfaces()])


def test_features_of_a_slope_with_one_point_above_it():
    xy = torch.cartesian_prod(*[torch.arange(0.1, 40, 0.4).double()] * 2)
    points = torch.cat([xy, 0.5 * xy[:, :1]], 1)
    points[5050, 2] += 9
    inner = 2550  # Far from that point and from the border.
    assert torch.cat([*features.Surroundings(points).heights()])[
        5050, :2
    ].tolist() == pytest.approx([0, 9.5], abs=0.5)
    described = surfaces(points + 9.6e5)
    assert_close(described, surfaces(points), atol=1e-3, rtol=0)
    assert described[inner, [1, 5]].tolist() == pytest.approx([2 / 1.25 - 1] * 2, abs=0.01)  # cos^2
    assert described[inner, [8, 9]].abs().max() < 0.01  # It is on the plane.
    assert described[5050, 10:].tolist() == pytest.approx([np.log1p(12 * 9) / 2] * 2, abs=0.01)


def test_the_voxel_size_follows_the_density_and_the_unit():
    cloud = synthetic.survey(1, 40)
    sparser = sc.io.PointCloud(cloud.points[::4], {"label": cloud.labels()[::4]})
    usual, feet, sparse = (
        DatasetStatistics([c], Settings(), None)
        for c in (cloud, changed(cloud, cloud.points / 0.3048), sparser)
    )
    assert feet.voxel_size == pytest.approx(usual.voxel_size / 0.3048, rel=0.04)
    assert sparse.voxel_size == pytest.approx(2 * usual.voxel_size, rel=0.15)
    assert (len(usual.attributes), sparse.attributes) == (3, [])


def test_an_outlier_leaves_the_others_features_alone():
    points = torch.from_numpy(synthetic.survey(1, 10).points * 5) + 6e7
    with_outlier = surfaces(torch.cat([points, points[:1] * 0]))
    assert_close(with_outlier[:-1], surfaces(points), atol=1e-3, rtol=0)
