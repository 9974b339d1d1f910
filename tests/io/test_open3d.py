"""Conversion to and from Open3D, which may be absent anywhere but in CI."""

import os
import sys

import numpy as np
import pytest

import sparseconv as sc
from sparseconv.io.geometry import import_open3d

POINTS = np.array([[700000.001, 6600000.002, 3], [np.nan, 5, 6]])
COLUMNS = {"red": [255, 0], "green": [0, 51], "blue": [0, 0], "label": [2, 6]}
CLOUD = sc.io.PointCloud(POINTS, {name: np.uint8(values) for name, values in COLUMNS.items()})


@pytest.fixture
def open3d():
    try:
        return import_open3d()
    except ImportError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def test_there_and_back(open3d):
    geometry = sc.io.to_open3d(CLOUD)
    legacy = geometry.to_legacy()
    np.testing.assert_allclose(legacy.colors, [[1, 0, 0], [0, 0.2, 0]])
    np.testing.assert_array_equal(sc.io.from_open3d(legacy).points, POINTS)
    back = sc.io.from_open3d(geometry)
    np.testing.assert_array_equal(back.points, POINTS)
    assert {name: values.tolist() for name, values in back.attributes.items()} == COLUMNS
    assert sc.io.from_open3d(open3d.geometry.PointCloud()).points.shape == (0, 3)
    with pytest.raises(TypeError, match="not TriangleMesh"):
        sc.io.from_open3d(open3d.geometry.TriangleMesh())


def test_packed_colours(open3d):
    cloud = sc.io.PointCloud(POINTS, {"rgb": np.uint32([0x010203, 0xFF0000]).view(np.float32)})
    assert sc.io.to_open3d(cloud).point.colors.numpy().tolist() == [[1, 2, 3], [255, 0, 0]]


def test_open3d_reads_what_is_written(open3d, tmp_path):
    sc.io.write(tmp_path / "a.ply", CLOUD)
    point = open3d.t.io.read_point_cloud(str(tmp_path / "a.ply")).point
    np.testing.assert_array_equal(point.positions.numpy(), POINTS)
    assert point.label.numpy().tolist() == [[2], [6]]


def test_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "open3d", None)
    with pytest.raises(ImportError, match=r"pip install 'sparseconv\[open3d\]'"):
        sc.io.to_open3d(CLOUD)
    monkeypatch.delitem(sys.modules, "open3d")
    (tmp_path / "open3d.py").write_text("raise ImportError('libusb-1.0.so.0: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="apt-get install libusb"):
        sc.io.to_open3d(CLOUD)
