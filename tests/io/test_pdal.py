"""PDAL and laspy open every kind of LAS, LAZ and COPC that we write."""

import laspy
import numpy as np
import pytest
from other_tools import read_with_pdal
from pyproj import CRS
from sample_files import CODES, CONFIDENCE, COUNT, random_las, saved, survey

import sparseconv as sc
from sparseconv.io.las import octree
from sparseconv.io.source import open_cloud

KINDS = [".las", ".laz", ".copc.laz"]
PDAL_NAMES = {"nir": "infrared", "scanner_channel": "scanchannel"}


@pytest.fixture(autouse=True)
def small_nodes(monkeypatch):
    monkeypatch.setattr(octree, "NODE_POINTS", 5)
    monkeypatch.setattr(octree, "_CELLS", 2)


def assert_both_read(path, points, columns, crs, **options):
    """Rows are matched by their confidence, since COPC has an order of its own."""
    las, (table, system) = laspy.read(path), read_with_pdal(path, **options)
    laspy_rows, pdal_rows = np.argsort(las["confidence"]), np.argsort(table["confidence"])
    for axis, values in zip("xyz", points.T, strict=True):
        np.testing.assert_allclose(np.array(las[axis])[laspy_rows], values, rtol=0, atol=1e-8)
        np.testing.assert_allclose(table[axis][pdal_rows], values, rtol=0, atol=1e-8)
    for name, values in columns.items():
        if name == "scan_angle_rank" and las.point_format.id >= 6:
            name, values = "scan_angle", np.rint(values / 0.006)
        np.testing.assert_array_equal(np.array(las[name])[laspy_rows], values, name)
        if name == "scan_angle":
            name, values = "scan_angle_rank", values * 0.006
        found = table[PDAL_NAMES.get(name, name.replace("_", "").lower())][pdal_rows]
        np.testing.assert_allclose(found, values, rtol=1e-6, atol=1e-9, err_msg=name)
    for found in (las.header.parse_crs(), system):
        assert CRS(crs).equals(found, ignore_axis_order=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("crs", "bands"),
    [("EPSG:2154+5720", ""), ("EPSG:4326", "red green blue"), ("EPSG:2903", "red green blue nir")],
)
def test_new_files(tmp_path, kind, crs, bands):
    points = survey().points / [1e5, 1e6, 1] if crs == "EPSG:4326" else survey().points
    columns = survey().attributes | dict.fromkeys(bands.split(), CODES * 999)
    columns |= {"confidence": CONFIDENCE}
    path = saved(tmp_path / f"a{kind}", sc.io.PointCloud(points, columns, CRS(crs)))
    returns = {"return_number": np.ones(COUNT), "number_of_returns": np.ones(COUNT)}
    assert_both_read(path, points, columns | returns, crs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("version", "point_format"), [("1.2", 0), ("1.2", 3), ("1.4", 1), ("1.4", 6), ("1.4", 8)]
)
def test_labelled_copies(tmp_path, kind, version, point_format):
    las = random_las(point_format, version)
    las.header.add_crs(CRS(2154))
    las.write(path := tmp_path / "a.laz")
    columns = {name: np.array(las[name]) for name in list(las.point_format.dimension_names)[3:]}
    added = {"classification": CODES, "confidence": CONFIDENCE}
    open_cloud(path).rewrite(target := tmp_path / f"b{kind}", added)
    # Before LAS 1.4, PDAL reads extra fields only when it is asked to.
    options = {"use_eb_vlr": True} if version == "1.2" and kind != ".copc.laz" else {}
    assert_both_read(target, las.xyz, columns | added, 2154, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_labelled_copies_of_copc(tmp_path, kind):
    path = saved(tmp_path / "a.copc.laz", sc.io.PointCloud(survey().points, {}, CRS(2154)))
    added = {"classification": CODES, "confidence": CONFIDENCE}
    open_cloud(path).rewrite(target := tmp_path / f"b{kind}", added)
    assert_both_read(target, laspy.read(path).xyz, added, 2154)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [0, 1])
def test_the_smallest_files(tmp_path, kind, count):
    path = saved(tmp_path / f"a{kind}", survey(count))
    assert len(read_with_pdal(path)[0]["x"]) == len(laspy.read(path)) == count


@pytest.mark.parametrize("name", ["three_extra_bytes_records.laz", "own_confidence.laz"])
def test_real_files_with_extra_fields(data, tmp_path, monkeypatch, name):
    monkeypatch.setattr(octree, "NODE_POINTS", 200)
    source = open_cloud(data / "faults" / name)
    before = source.cloud()
    rows = np.arange(len(before.points), dtype="f4")
    source.rewrite(target := tmp_path / "a.copc.laz", {"row": rows})
    table, _ = read_with_pdal(target)
    extra = list(laspy.read(target).point_format.extra_dimension_names)[:-1]
    assert "confidence" in extra and extra == source.fields[-len(extra) :]
    for field in extra:
        found = table[field.replace("_", "").lower()][np.argsort(table["row"])]
        np.testing.assert_allclose(found, before.field(field), atol=1e-9)
