"""What a point's predicted label must not depend on."""

import numpy as np
from surveys import changed, rows_of

import sparseconv as sc
from sparseconv import segmentation
from sparseconv.segmentation import (
    synthetic,
)


def test_labels_ignore_position_order_and_the_sensors_scale(trained):
    model, cloud = segmentation.load(trained), synthetic.survey(4, 25)
    expected = segmentation.predict(model, cloud)
    order = np.random.default_rng(0).permutation(len(cloud.points))
    shift = np.array([1e4, -9e4, 13]) * 96 * model.voxel_size  # The grids repeat after 96 voxels.
    other = changed(cloud, cloud.points + shift, intensity=cloud.field("intensity") / 4096)
    assert (segmentation.predict(model, rows_of(other, order)) == expected[order]).mean() > 0.999


def test_points_that_are_not_finite_keep_their_rows(trained, tmp_path):
    model, cloud = segmentation.load(trained), synthetic.survey(4, 12)
    cloud.points[[0, 7], [1, 2]] = np.nan, np.inf
    assert np.flatnonzero(segmentation.predict(model, cloud) < 0).tolist() == [0, 7]
    sc.io.write(tmp_path / "a.ply", cloud)
    segmentation.predict_file(model, tmp_path / "a.ply", tmp_path / "b.ply")
    assert np.flatnonzero(sc.io.read(tmp_path / "b.ply").labels() == 0).tolist() == [0, 7]
