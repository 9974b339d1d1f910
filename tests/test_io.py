"""Reading and writing files. What a file should hold is spelt out here, or told by its library."""

import json
import os
import re
import struct
import subprocess
import sys
import tracemalloc

import laspy
import numpy as np
import pypcd4
import pytest
from laspy.vlrs.vlrlist import VLRList

import sparseconv as sc
from sparseconv.io import files, formats, reader
from sparseconv.io.source import open_cloud, output_name

COUNT = 40
SUFFIXES = [suffix for suffix in files.SUFFIXES if suffix != ".bin"]
CODES = (np.arange(COUNT) % 5 + 2).astype(np.uint16)
CONFIDENCE = np.linspace(0, 1, COUNT, dtype=np.float32)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_POINTS", 15)


def highest(field, code):
    return {field: np.array([code], np.min_scalar_type(code))}


def survey(count=COUNT):
    random = np.random.default_rng(0)
    points = random.integers(0, 10**5, (count, 3)) / 1000 + [7e5, 6.6e6, 0]
    attributes = {
        "intensity": random.integers(0, 2**16, count).astype(np.uint16),
        "classification": random.integers(1, 7, count).astype(np.uint8),
        "roughness": random.random(count),
        "serial": np.arange(count) - 2**40,
    }
    return sc.io.PointCloud(points, attributes)


def saved(path, cloud=None):
    sc.io.write(path, survey() if cloud is None else cloud)
    return path


def assert_holds(path, cloud, **changes):
    found = sc.io.read(path)
    assert found.points.dtype == np.float64
    np.testing.assert_allclose(found.points, cloud.points, rtol=0, atol=1e-8)
    for name, values in (cloud.attributes | changes).items():
        np.testing.assert_array_equal(found.attributes[name].astype(values.dtype), values)


def refused(path, message, action=sc.io.read):
    with pytest.raises(ValueError, match=f"{re.escape(path.name)}.*{message}") as raised:
        action(path)
    assert "\n" not in str(raised.value)


def test_other_peoples_files(data, tmp_path, monkeypatch):
    monkeypatch.undo()
    for name, expected in json.loads((data / "formats/expected.json").read_text()).items():
        cloud = sc.io.read(data / "formats" / name)
        assert len(cloud.points) == expected["points"] == expected["finite_points"]
        bounds = [cloud.points.min(0), cloud.points.max(0)]
        np.testing.assert_allclose(bounds, [expected["min"], expected["max"]], rtol=1e-15)
        assert list(cloud.attributes) == expected["fields"][3:]
        if "label_field" in expected:
            codes, counts = np.unique(cloud.labels(), return_counts=True)
            assert dict(zip(map(str, codes), counts, strict=True)) == expected["label_histogram"]

        source, codes = open_cloud(data / "formats" / name), np.resize(CODES, len(cloud.points))
        field, target = source.label_field(None), tmp_path / output_name(source.path)
        source.check_output(target, highest(field, 6))
        source.rewrite(target, {field: codes, "confidence": codes / 8})
        assert_holds(target, cloud, **{field: codes, "confidence": codes / 8})
        assert_holds(saved(tmp_path / f"{name}.npz", cloud), cloud)


def test_real_scans(data, monkeypatch):
    monkeypatch.undo()
    counts = {"lone-star.copc.laz": 518862, "small_gicp_source.ply": 69792, "office1.pcd": 307200}
    for name, count in counts.items():
        points = sc.io.read(data / "scans" / name).points
        assert len(points) == count and np.isnan(points).any() == (name == "office1.pcd")


def test_importing_needs_no_file_library():
    code = "import sparseconv, sys; print({'laspy', 'pypcd4', 'open3d'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"set()"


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
    assert list(tmp_path.iterdir()) == [path] and set(formats.FORMATS) == set(files.SUFFIXES)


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


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_cut_empty_and_mislabelled_files(tmp_path, suffix):
    whole = saved(tmp_path / f"a{suffix}").read_bytes()
    other = saved(tmp_path / ("b.npz" if suffix != ".npz" else "b.las")).read_bytes()
    for content in (b"", whole[:30], whole[:-30], other, b"<html>Not found</html>\n"):
        (path := tmp_path / f"bad{suffix}").write_bytes(content)
        refused(path, "is not a whole")


@pytest.mark.parametrize(
    ("suffix", "old", "new"),
    [
        (".las", struct.pack("<Q", COUNT), struct.pack("<Q", 10**12)),
        (".laz", struct.pack("<Q", COUNT), struct.pack("<Q", 10**12)),
        (".ply", b"vertex 40", b"vertex 40000000000000"),
        (".ply", b"vertex 40", b"vertex 0"),
        (".pcd", b"POINTS 40", b"POINTS 40000000000000"),
        (".pcd", b"POINTS 40", b"POINTS 0"),
        (".npy", b"(40,), }    ", b"(400000,), }"),
        (".pts", b"40\n", b"40000000000000\n"),
    ],
)
def test_a_false_count_is_refused_on_opening(tmp_path, suffix, old, new):
    path = saved(tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    refused(path, "is not a whole", open_cloud)


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "a.npy", np.array([Trap()]))
    np.savez(tmp_path / "a.npz", points=np.zeros((1, 3)), trap=np.array([Trap()]))
    refused(tmp_path / "a.npy", "[Oo]bject"), refused(tmp_path / "a.npz", "[Oo]bject")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a\nelement face 1", "=SUM(A1)", "", "X", "../a"])
def test_names_cannot_inject(tmp_path, name):
    cloud = sc.io.PointCloud(np.zeros((1, 3)), {name: np.zeros(1)})
    for suffix in (".ply", ".pcd", ".csv", ".npz"):
        refused(tmp_path / f"a{suffix}", "field name", lambda path: saved(path, cloud))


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


def test_fields_and_labels_by_name():
    def cloud(**attributes):
        arrays = {name: np.array(values) for name, values in attributes.items()}
        return sc.io.PointCloud(np.zeros((2, 3)), arrays)

    assert cloud(Intensity=[1, 2], intensity=[3, 4]).field("intensity").tolist() == [3, 4]
    assert cloud(scalar_ReturnNumber=[1, 2]).field("return_number").tolist() == [1, 2]
    labels = cloud(scalar_Classification=[2.0, np.nan]).labels()
    assert labels.tolist() == [2, -1] and labels.dtype == np.int64
    assert cloud(classification=[0, 0], Class=[1, 2]).labels().tolist() == [1, 2]
    assert cloud(label=[1, 2], truth=[3, 4]).labels("TRUTH").tolist() == [3, 4]
    for message, action in [
        ("no field 'b', only .'a'", lambda: cloud(a=[1, 2]).field("b")),
        ("could be any", lambda: cloud(Ab=[1, 2], aB=[1, 2]).field("ab")),
        ("no label field among .'a'", cloud(a=[1, 2]).labels),
        ("could be any", cloud(label=[1, 2], classification=[2, 2]).labels),
        ("whole number", cloud(label=[1.5, 2]).labels),
        ("whole number", cloud(label=["tree", "roof"]).labels),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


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


def las_survey(path, point_format):
    header = laspy.LasHeader(point_format=point_format)
    header.offsets = [7e5, 6.6e6, 0]
    header.add_extra_dim(laspy.ExtraBytesParams("height", "i2", scales=[0.1], offsets=[0]))
    header.vlrs.append(laspy.VLR("survey", 7, "a record", b"kept"))
    las = laspy.LasData(header)
    las.x, las.y, las.z = survey().points.T
    las.height, las.withheld = survey().points[:, 2], np.arange(COUNT) % 2
    if point_format >= 6:
        las.evlrs = VLRList([laspy.VLR("survey", 8, "a late record", b"kept too")])
    las.write(path)
    path.write_bytes(path.read_bytes().replace(b"OTHER\0", b"G\xe9o\0\0\0"))
    return path


def with_bytes(path, at, values):
    content = bytearray(path.read_bytes())
    content[at : at + len(values)] = values
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(("old", "new", "point_format"), [("las", "laz", 6), ("laz", "las", 1)])
def test_las_keeps_all_else(tmp_path, old, new, point_format):
    path, target = las_survey(tmp_path / f"a.{old}", point_format), tmp_path / f"b.{new}"
    if point_format == 1:
        with_bytes(path, 25, [0])  # LAS 1.0
    open_cloud(path).rewrite(target, {"classification": CODES, "confidence": CONFIDENCE})
    before, after = laspy.read(path), laspy.read(target)
    assert after.header.are_points_compressed == (new == "laz")
    assert np.array_equal(after.confidence, CONFIDENCE)
    before.classification = CODES
    for name in before.points.array.dtype.names:
        assert np.array_equal(before.points.array[name], after.points.array[name])
    assert path.read_bytes()[:96] == target.read_bytes()[:96]
    records = (
        [r.record_data_bytes() for r in [*x.vlrs, *(x.evlrs or [])]] for x in (before, after)
    )
    assert all(new.startswith(old) for old, new in zip(*records, strict=True))


def test_las_that_cannot_come_back_whole(tmp_path):
    def check(path, code=2):
        open_cloud(path).check_output(tmp_path / "out.las", highest("classification", code))

    path = tmp_path / "a.las"
    refused(las_survey(path, 1), "holds codes up to 31", lambda path: check(path, 32))
    refused(with_bytes(las_survey(path, 1), 6, [2]), "waveforms", check)
    refused(with_bytes(las_survey(path, 1), 107, [0] * 4), "counts no points", check)
    refused(with_bytes(las_survey(path, 1), 131, [255] * 8), "not finite", check)
    refused(with_bytes(las_survey(path, 1), 100, [255] * 4), "records", check)
    path.write_bytes(las_survey(path, 6).read_bytes()[:-3])
    refused(path, "extended records", check)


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


PLY = """ply
format {} 1.0
comment EPSG:2154
element camera 1
property uchar lens
element vertex 2
property float x
property float y
property float z
property char class
{}element face 2
property list uchar int vertex_indices
end_header
"""


def test_ply_keeps_its_comments_and_faces(tmp_path):
    def binary(extra, layout, *vertices):
        body = struct.pack(f">B{layout}{layout}B1iB2i", 9, *vertices, 1, 0, 2, 0, 1)
        return PLY.format("binary_big_endian", extra).encode() + body

    def text(extra, first, second):
        return f"{PLY.format('ascii', extra)}9\n{first}\n{second}\n1 0\n2 0 1\n".encode()

    path, target, extra = tmp_path / "a.ply", tmp_path / "b.ply", "property float sure\n"
    for x, before, after in [
        (1, binary("", "3fb", *range(1, 9)), binary(extra, "3fbf", 1, 2, 3, 2, 1, 5, 6, 7, 3, 1)),
        (
            6600000.123,  # which float32 cannot hold
            text("", "6600000.123 2 3.0 4", "5 6 7 8"),
            text(extra, "6600000.123 2 3.0 2 1.0", "5 6 7 3 1.0"),
        ),
    ]:
        path.write_bytes(before)
        assert sc.io.read(path).points.tolist() == [[x, 2, 3], [5, 6, 7]]
        open_cloud(path).rewrite(target, {"class": CODES[:2], "sure": np.ones(2, np.float32)})
        assert target.read_bytes() == after
        path.write_bytes(before[:-6])
        refused(path, "2 face rows")


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_with_vectors_and_a_grid(tmp_path, encoding):
    values = np.arange(10, dtype="<f4").reshape(2, 5)
    by_field = values[:, :3].T.tobytes() + values[:, 3:].tobytes()
    literals = b"\x1f" + by_field[:32] + b"\x07" + by_field[32:]  # LZF, with nothing shortened
    bodies = {
        "ascii": b"0  1 2 3 4 \r\n5\t6 7 8 9",
        "binary": values.tobytes(),
        "binary_compressed": struct.pack("<II", 42, 40) + literals,
    }
    header = "VERSION .7\nFIELDS x y z h\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 2\nWIDTH 1\n"
    header += f"HEIGHT 2\nVIEWPOINT 1 2 3 1 0 0 0\nPOINTS 2\nDATA {encoding}\n"
    path, target = tmp_path / "a.pcd", tmp_path / "b.pcd"
    path.write_bytes(header.encode() + bodies[encoding])
    open_cloud(path).rewrite(target, {"label": CODES[:2]})
    assert_holds(target, sc.io.PointCloud(values[:, :3], {"h": values[:, 3:]}), label=CODES[:2])
    metadata = pypcd4.PointCloud.from_path(target).metadata
    assert (metadata.width, metadata.height, metadata.viewpoint[:3]) == (1, 2, (1, 2, 3))
    path.write_bytes(header.encode() + bodies[encoding][:-3])
    refused(path, "is not a whole")


def test_plain_arrays(tmp_path):
    table = np.asfortranarray(np.arange(COUNT * 4, dtype=">f4").reshape(-1, 4))
    np.save(tmp_path / "a.npy", table)
    np.savez(tmp_path / "a.npz", xyz=table, epsg=2154)
    np.savez(tmp_path / "b.npz", table)
    for name in ("a.npy", "a.npz", "b.npz"):
        source = open_cloud(tmp_path / name)
        source.rewrite(tmp_path / f"same{name}", {"column_4": CODES})
        source.rewrite(tmp_path / f"more{name}", {"label": CODES})
        cloud = sc.io.PointCloud(table[:, :3], {"column_4": table[:, 3]})
        assert_holds(tmp_path / f"same{name}", cloud, column_4=CODES)
        assert_holds(tmp_path / f"more{name}", cloud, label=CODES)
    assert np.array_equal(np.load(tmp_path / "samea.npy"), np.c_[table[:, :3], CODES])
    assert np.load(tmp_path / "morea.npz")["epsg"] == 2154
    np.save(tmp_path / "a.npy", table.T)
    refused(tmp_path / "a.npy", "a row per point")


def test_kitti(tmp_path):
    scan = np.arange(COUNT * 4, dtype="<f4").reshape(-1, 4)
    path, labels = tmp_path / "velodyne/0.bin", tmp_path / "labels/0.label"
    path.parent.mkdir(), labels.parent.mkdir(), scan.tofile(path)
    assert open_cloud(path).fields == ["intensity"]
    (CODES.astype("<u4") + (300 << 16)).tofile(labels)
    attributes = {"intensity": scan[:, 3], "label": CODES, "instance": np.full(COUNT, 300)}
    assert_holds(path, cloud := sc.io.PointCloud(scan[:, :3], attributes))
    assert saved(tmp_path / "1.bin", cloud).read_bytes() == path.read_bytes()
    assert (tmp_path / "1.label").read_bytes() == labels.read_bytes()

    source = open_cloud(path)
    source.check_output(
        target := tmp_path / output_name(source.path), highest(source.label_field(None), 259)
    )
    source.rewrite(target, {"confidence": CONFIDENCE, "label": CODES + 250})
    assert target.name == "0.label" and np.array_equal(np.fromfile(target, "<u4"), CODES + 250)
    refused(target, "70000", lambda path: source.check_output(path, highest("label", 70000)))
    far = sc.io.PointCloud(survey().points, {})
    refused(tmp_path / "far.bin", "float32 would move", lambda path: saved(path, far))
    labels.write_bytes(bytes(8))
    refused(path, "40 points, but .*0.label has 2")
    for content in (b"", bytes(20), b"Not found here.\n" * 4, b"1.5 2.5 3.5 4.5\n" * 4):
        (path := tmp_path / "bad.bin").write_bytes(content)
        refused(path, "is not a whole KITTI")


@pytest.mark.parametrize(
    ("present", "found"),
    [
        ("a.LAZ b.xyz notes.txt index.csv ._a.laz c.jpg", "a.LAZ b.xyz"),
        ("README.txt a.csv b.txt", "a.csv b.txt"),
        ("poses.txt velodyne/0.bin labels/0.label", "velodyne/0.bin"),
    ],
)
def test_finding_clouds(tmp_path, present, found):
    for name in present.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert files.find_clouds([tmp_path, tmp_path]) == [tmp_path / name for name in found.split()]


def test_replacing_takes_over_from_a_killed_run_but_not_from_a_live_one(tmp_path):
    path = tmp_path / "a"
    (tmp_path / ".a.partial").write_text("left by a killed run")
    with files.replacing(path) as partial:
        partial.write_text("whole")
        with pytest.raises(OSError, match="another process"), files.replacing(path):
            pass
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), files.replacing(path):
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "whole"
