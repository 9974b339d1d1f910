"""What a point's predicted label must not depend on."""

import numpy as np

import sparseconv as sc
from sparseconv import segmentation
from sparseconv.segmentation import (
    synthetic,
)


def changed(cloud, points=None, **attributes):
    return sc.io.PointCloud(
        cloud.points if points is None else points, cloud.attributes | attributes
    )


def test_labels_ignore_position_order_and_the_sensors_scale(trained):
    model, cloud = segmentation.load(trained), synthetic.survey(4, 25)
    expected, order = (
        segmentation.predict(model, cloud),
        np.random.default_rng(0).permutation(len(cloud.points)),
    )
    other = changed(
        cloud, cloud.points + np.array([7e5, -6e6, 900]), intensity=cloud.field("intensity") / 4096
    )
    other = sc.io.PointCloud(
        other.points[order], {n: v[order] for n, v in other.attributes.items()}
    )
    assert (segmentation.predict(model, other) == expected[order]).mean() > 0.999


def test_points_that_are_not_finite_keep_their_rows(trained, tmp_path):
    model, cloud = segmentation.load(trained), synthetic.survey(4, 12)
    cloud.points[[0, 7], [1, 2]] = np.nan, np.inf
    assert np.flatnonzero(segmentation.predict(model, cloud) < 0).tolist() == [0, 7]
    sc.io.write(tmp_path / "a.ply", cloud)
    segmentation.predict_file(model, tmp_path / "a.ply", tmp_path / "b.ply")
    assert np.flatnonzero(sc.io.read(tmp_path / "b.ply").labels() == 0).tolist() == [0, 7]
