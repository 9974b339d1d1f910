"""Writing, reading and rewriting, through the same test bodies for every format."""

import tracemalloc

import laspy
import numpy as np
import pypcd4
import pytest
from sample_files import (
    CODES,
    CONFIDENCE,
    COUNT,
    SUFFIXES,
    assert_holds,
    highest,
    refused,
    saved,
    survey,
)

import sparseconv as sc
from sparseconv.io import reader
from sparseconv.io.source import open_cloud

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_is_written_is_read_in_chunks(tmp_path, suffix):
    path = saved(tmp_path / f"a{suffix.upper()}")
    assert_holds(path, survey())
    source = open_cloud(path)
    for _ in range(2):
        sizes = [len(chunk.points) for chunk in source.chunks()]
        assert sum(sizes) == COUNT and max(sizes) <= 15
    with pytest.raises(FileExistsError, match="overwrite=True"):
        sc.io.write(path, survey(1))
    sc.io.write(path, survey(1), overwrite=True)
    assert_holds(path, survey(1))
    assert list(tmp_path.iterdir()) == [path]


def test_other_libraries_read_what_is_written(tmp_path):
    cloud, names = survey(), ["x", "y", "z", *survey().attributes]
    tables = [
        laspy.read(saved(tmp_path / "a.laz")),
        pypcd4.PointCloud.from_path(saved(tmp_path / "a.pcd")).pc_data,
        np.load(saved(tmp_path / "a.npy")),
        np.genfromtxt(saved(tmp_path / "a.csv"), delimiter=",", names=True),
        np.genfromtxt(saved(tmp_path / "a.xyz"), names=True),
    ]
    for table in tables:
        for name, values in zip(names, [*cloud.points.T, *cloud.attributes.values()], strict=True):
            np.testing.assert_allclose(np.array(table[name]), values, rtol=0, atol=1e-8)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_nan_points_keep_their_rows(tmp_path, suffix):
    cloud, path = survey(), tmp_path / f"a{suffix}"
    cloud.points[[0, 20, -1]] = np.nan
    if suffix in (".las", ".laz"):
        refused(path, "cannot hold NaN", lambda path: saved(path, cloud))
        assert not list(tmp_path.iterdir())
    else:
        assert_holds(saved(path, cloud), cloud)


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply", ".pcd", ".npy", ".npz", ".pts"])
def test_a_file_may_declare_no_points(tmp_path, suffix):
    source, target = open_cloud(saved(tmp_path / f"a{suffix}", survey(0))), tmp_path / f"b{suffix}"
    source.rewrite(target, {source.label_field(None): CODES[:0], "confidence": CONFIDENCE[:0]})
    assert sc.io.read(source.path).points.shape == sc.io.read(target).points.shape == (0, 3)


def test_fields_that_a_format_cannot_hold_as_they_are(tmp_path):
    points, pair = np.zeros((2, 3)), np.array([[1, 2], [3, 4]], np.int16)
    attributes = {"pair": pair, "intensity": np.array([0.5, 1]), "label": np.array([7, 9])}
    cloud = sc.io.PointCloud(points, attributes)
    assert_holds(saved(tmp_path / "a.pcd", cloud), cloud)
    assert sc.io.read(saved(tmp_path / "a.ply", cloud)).field("pair_1").tolist() == [2, 4]
    las = laspy.read(saved(tmp_path / "a.las", cloud))
    assert las.original_intensity.tolist() == [0.5, 1] and las.pair.tolist() == pair.tolist()
    assert list(las.classification) == list(sc.io.read(tmp_path / "a.las").labels()) == [7, 9]
    for name, field, values, message in [
        ("b.ply", "note", ["a", "b"], "not numbers"),
        ("b.ply", "serial", [2**60 + 1, 0], "cannot hold"),
        ("b.las", "classification", [259, 0], "0 to 255"),
        ("b.bin", "red", [1, 2], "only intensity"),
        ("b.npz", "short", [1], "for 2 points"),
    ]:
        cloud = sc.io.PointCloud(points, {field: np.array(values)})
        refused(tmp_path / name, message, lambda path, cloud=cloud: saved(path, cloud))


@pytest.mark.parametrize(
    ("old", "new"), [*zip(SUFFIXES, SUFFIXES, strict=True), (".laz", ".ply"), (".csv", ".las")]
)
def test_rewrite_replaces_and_adds(tmp_path, old, new):
    source, target = open_cloud(saved(tmp_path / f"a{old}")), tmp_path / f"b{new}"
    assert source.label_field(None) == source.label_field("CLASSIFICATION") == "classification"
    source.check_output(target, highest("classification", 6))
    codes = np.lib.format.open_memmap(tmp_path / "codes", "w+", CODES.dtype, CODES.shape)
    codes[:] = CODES
    source.rewrite(target, {"Classification": codes, "confidence": CONFIDENCE})
    assert_holds(target, survey(), classification=CODES, confidence=CONFIDENCE)
    for rows in (CODES[1:], np.tile(CODES, 2)):
        refused(tmp_path / f"c{new}", "", lambda path, v=rows: source.rewrite(path, {"label": v}))
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("suffix", [".las", ".ply", ".pcd", ".npy", ".npz"])
def test_a_replaced_field_keeps_its_type(tmp_path, suffix):
    source, target = open_cloud(saved(tmp_path / f"a{suffix}")), tmp_path / f"b{suffix}"
    refused(target, "259", lambda path: source.check_output(path, highest("classification", 259)))
    refused(target, "259", lambda path: source.rewrite(path, {"classification": CODES * 0 + 259}))
    source.check_output(target, highest("label", 259))
    source.rewrite(target, {"classification": CODES})
    assert sc.io.read(target).attributes["classification"].dtype == np.uint8


@pytest.mark.parametrize("suffix", [".las", ".npy", ".ply", ".csv"])
def test_memory_is_bounded(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(reader, "CHUNK_POINTS", 400)
    peaks = []
    for count in (1200, 4800):
        source = open_cloud(saved(tmp_path / f"{count}{suffix}", survey(count)))
        codes = np.resize(CODES, count)
        tracemalloc.start()
        assert sum(len(chunk.points) for chunk in source.chunks()) == count
        source.rewrite(tmp_path / f"out{suffix}", {"label": codes})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
