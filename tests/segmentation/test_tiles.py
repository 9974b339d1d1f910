"""Cutting a survey into tiles that are labelled one at a time."""

import numpy as np
import pytest

from sparseconv import segmentation
from sparseconv.io import reader
from sparseconv.segmentation import (
    synthetic,
    tiles,
)
from sparseconv.segmentation.clouds import Columns


def test_tiles_agree_with_the_whole(trained, monkeypatch):
    model, cloud = segmentation.load(trained), synthetic.survey(4, 110)
    whole = segmentation.predict(model, cloud)
    monkeypatch.setattr(tiles, "TILE_POINTS", 90_000)
    assert (segmentation.predict(model, cloud) == whole).mean() > 0.999


@pytest.mark.parametrize("side", [0.5, 20])  # All in one cell, and in many.
def test_tiles_own_each_point_once_and_stay_small(monkeypatch, tmp_path, side):
    monkeypatch.setattr(tiles, "TILE_POINTS", 1000)
    monkeypatch.setattr(reader, "CHUNK_POINTS", 700)
    points = np.random.default_rng(0).uniform(-side, side, (9000, 3)) + (side < 1) / 2
    np.save(tmp_path / "a.npy", points)
    file = (tmp_path / "records").open("w+b")
    owned, store = [], tiles.Tiles(Columns(tmp_path / "a.npy", ()), 1.0, file, lambda: None)
    for records, own in store:
        assert len(records) <= 1000 and np.array_equal(records["points"], points[records["row"]])
        owned += records["row"][own].tolist()
        if side > 1:
            near = np.abs(points[:, None, :2] - records["points"][own][::9, :2]).max(2).min(1) < 1
            assert set(np.flatnonzero(near)) <= set(records["row"])
    file.close()
    assert sorted(owned) == list(range(9000))
