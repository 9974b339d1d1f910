"""`sparseconv convert`, and each format's conventions."""

import laspy
import numpy as np
import pytest
from platforms import make_link
from sample_files import COUNT, saved, survey

import sparseconv as sc
from sparseconv.cli import main

BANDS = ("red", "green", "blue")
LEVELS = np.arange(COUNT) * 6


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and gives its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        return main(["convert", *arguments.split()]), "".join(capsys.readouterr())

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("middle", ["ply", "pcd"])
def test_colours_take_each_formats_depth(convert, tmp_path, middle):
    colours = {band: (LEVELS * 257).astype("u2") for band in BANDS}
    saved(tmp_path / "a.laz", sc.io.PointCloud(survey().points, colours, "EPSG:2154"))
    assert convert(f"a.laz --out b.{middle}")[0] == convert(f"b.{middle} --out c.las")[0] == 0
    stored = sc.io.read(f"b.{middle}").attributes
    if middle == "ply":
        assert stored["red"].dtype == np.uint8 and np.array_equal(stored["red"], LEVELS)
    else:
        assert "red" not in stored and np.array_equal(stored["rgb"], LEVELS * 0x010101)
    las = laspy.read("c.las")
    assert all(np.array_equal(las[band], LEVELS * 256) for band in BANDS)
    assert las.header.parse_crs().to_epsg() == 2154 and not list(las.point_format.extra_dimensions)
    np.testing.assert_allclose(las.xyz, survey().points, rtol=0, atol=1e-8)


def test_las_gets_returns_intensities_and_angles_in_its_own_terms(convert, tmp_path):
    columns = {"Intensity": [0, 0.2, 1], "ScanAngleRank": [-3, 0, 30], "GpsTime": [4e8] * 3}
    saved(tmp_path / "a.ply", sc.io.PointCloud(np.eye(3), columns))
    assert convert("a.ply --out b.las") == (0, "Wrote b.las\n")
    las = laspy.read("b.las")
    assert list(las.return_number) == list(las.number_of_returns) == [1, 1, 1]
    assert list(las.header.number_of_points_by_return[:2]) == [3, 0]
    assert las.intensity.tolist() == [0, 13107, 65535]
    assert las.scan_angle.tolist() == [-500, 0, 5000]
    assert las.original_Intensity.tolist() == [0, 0.2, 1]
    assert las.header.global_encoding.gps_time_type == laspy.header.GpsTimeType.STANDARD


def test_folders_are_mirrored_and_a_bad_file_stops_no_other(convert, tmp_path):
    (tmp_path / "in/north").mkdir(parents=True)
    saved(tmp_path / "in/a.v2.las"), saved(tmp_path / "in/north/b.copc.laz")
    (tmp_path / "in/a.ply").write_text("cut")
    status, text = convert("in --recursive --to laz --out in/out")
    assert status == 1 and "a.ply is not a whole PLY" in text and "1 of 3 files" in text
    first = contents(tmp_path / "in/out")
    assert set(first) == {tmp_path / "in/out/a.v2.laz", tmp_path / "in/out/north/b.laz"}
    assert convert("in --recursive --to laz --out in/out")[1].count("Skipping") == 2
    assert contents(tmp_path / "in/out") == first


def test_las_goes_to_laz_and_back_byte_for_byte(convert, tmp_path):
    las = laspy.create(point_format=3)
    las.x, las.y, las.z = np.eye(3)
    las.vlrs.append(laspy.VLR("survey", 7, "", b"kept"))
    las.write("a.las")
    assert convert("a.las --out b.laz")[0] == convert("b.laz --out c.las")[0] == 0
    assert (tmp_path / "c.las").read_bytes() == (tmp_path / "a.las").read_bytes()


def test_a_system_is_given_fields_are_dropped_and_losses_are_told(convert, tmp_path):
    saved(tmp_path / "a.las")
    assert "new header" in convert("a.las --crs EPSG:2154 --drop Serial --out b.laz")[1]
    las = laspy.read("b.laz")
    assert las.header.parse_crs().to_epsg() == 2154
    assert list(las.point_format.extra_dimension_names) == ["roughness"]
    assert "which was kept" in convert("b.laz --crs EPSG:4326 --out c.ply")[1]
    assert sc.io.read("c.ply").crs.to_epsg() == 2154
    assert "cannot record the coordinate system" in convert("b.laz --out d.csv")[1]
    assert "text with float64" in convert("b.laz --out e.pcd")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.las --out a.las --overwrite", "one of the inputs"),
        ("a.las --out new/../a.las --overwrite", "one of the inputs"),
        ("a.las --out link.las --overwrite", "one of the inputs"),
        ("a.las a.ply --to ply --out . --overwrite", "one of the inputs"),
        ("a.las --out a.ply", "--overwrite replaces it"),
        ("a.las a.ply --to laz --out out", "would both be written"),
        ("a.las a.ply --out b.laz", "must be a folder"),
        ("a.las --out b.lazz", "names no format"),
        ("a.las --out b.e57", "only read"),
        ("a.las --out out --to e57", "--to must be one of"),
        ("a.las --out b.laz --to copc.laz", "different formats"),
        ("a.las --out b.laz --crs Lambert-ish", "not a known coordinate system"),
        ("a.las --out b.laz --columns x,y,z", "names its own fields"),
        ("a.las --out a.ply --overwrite --drop colour", "a.las: it has no field 'colour'"),
        ("nan.ply --out a.las --overwrite", "cannot hold NaN"),
    ],
)
def test_no_input_or_finished_output_is_lost(convert, tmp_path, arguments, message):
    saved(tmp_path / "a.las"), saved(tmp_path / "a.ply")
    saved(tmp_path / "nan.ply", sc.io.PointCloud(np.full((1, 3), np.nan), {}))
    make_link(tmp_path / "link.las", tmp_path / "a.las")
    before = contents(tmp_path)
    status, text = convert(arguments)
    assert status == 1 and message in text and contents(tmp_path) == before


def test_the_labels_of_a_kitti_scan_are_not_lost(convert, tmp_path):
    (tmp_path / "velodyne").mkdir(), (tmp_path / "labels").mkdir()
    np.ones((3, 4), "<f4").tofile("velodyne/a.bin")
    np.ones(3, "<u4").tofile("labels/a.label")
    saved(tmp_path / "a.ply", sc.io.PointCloud(np.eye(3), {}))
    before = contents(tmp_path)
    assert "--overwrite replaces it" in convert("a.ply --out labels/a.bin")[1]
    status, text = convert("velodyne --to bin --out labels --drop label,instance --overwrite")
    assert status == 1 and "one of the inputs" in text and contents(tmp_path) == before
