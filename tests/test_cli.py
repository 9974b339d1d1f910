"""The command, on files that these tests write and on the real survey."""

import json
import re
import shutil

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList

import sparseconv as sc
from sparseconv.cli import main
from sparseconv.segmentation import model, prediction, synthetic
from sparseconv.segmentation.classes import Class
from sparseconv.segmentation.metrics import Scores

CLASSES = ["--classes", "ground=2", "--classes", "[b]tree=4,5", "--classes", "roof=6"]


def write_survey(path, seed, point_format=6, side=40, rows=slice(None)):
    cloud = synthetic.survey(seed, side)
    header = laspy.LasHeader(point_format=point_format)
    header.offsets, header.scales = [7e5, 6.6e6, 0], [0.01] * 3
    header.add_extra_dim(laspy.ExtraBytesParams("roughness", "f4"))
    header.vlrs.append(laspy.VLR("survey", 7, "a record", b"kept"))
    las = laspy.LasData(header)
    las.x, las.y, las.z = (cloud.points[rows] + header.offsets).T
    for name, values in cloud.attributes.items():
        las[name] = values[rows]
    las.roughness, las.withheld = cloud.points[rows, 2], np.arange(len(las)) % 2
    if point_format >= 6:
        las.evlrs = VLRList([laspy.VLR("survey", 8, "a late record", b"kept too")])
    las.write(path)
    return path


def run(*arguments):
    return main([str(argument) for argument in arguments])


def assert_same_but_for_classes(source, target):
    before, after = laspy.read(source), laspy.read(target)
    codes, after.classification = np.array(after.classification), before.classification
    assert before.points.array.tobytes() == after.points.array.tobytes()
    for field in ("version", "scales", "offsets", "system_identifier", "generating_software"):
        assert np.all(getattr(before.header, field) == getattr(after.header, field))
    records = [
        [
            (r.user_id, r.record_data_bytes())
            for r in [*las.vlrs, *(las.evlrs or [])]
            if r.user_id != "copc"
        ]
        for las in (before, after)
    ]
    assert records[0] == records[1]
    return np.array(before.classification), codes


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_survey(folder / "a.laz", 1), write_survey(folder / "B.LAS", 2, point_format=3)
    arguments = "--voxel-size", 0.7, "--steps", 40, "--out", folder / "model"
    assert run("train", folder, *CLASSES, *arguments) == 0
    return folder / "model"


@pytest.mark.parametrize(("name", "point_format"), [("out.laz", 6), ("out.las", 1)])
def test_predict_changes_only_the_classes(trained, tmp_path, name, point_format):
    source = write_survey(tmp_path / "in.las", 3, point_format)
    source.write_bytes(source.read_bytes().replace(b"OTHER\0", "Géo".encode("latin-1") + bytes(3)))
    assert run("predict", trained, source, "--out", tmp_path / name) == 0
    truth, codes = assert_same_but_for_classes(source, tmp_path / name)
    assert laspy.read(tmp_path / name).header.are_points_compressed == name.endswith("laz")
    assert set(codes) == {2, 4, 6}
    assert (np.where(truth == 5, 4, truth) == codes)[truth != 1].mean() > 0.9


def test_predict_takes_a_folder_with_empty_and_tiny_files(trained, tmp_path):
    for count in (0, 1):
        write_survey(tmp_path / f"{count}.laz", 3, rows=slice(count))
    assert run("predict", trained, tmp_path, "--out", tmp_path / "out") == 0
    assert [len(laspy.read(path)) for path in sorted((tmp_path / "out").iterdir())] == [0, 1]


def test_tiles_agree_with_the_whole(trained, monkeypatch):
    segmenter, cloud = model.load(trained), synthetic.survey(4, 100)
    whole = prediction.predict(segmenter, cloud)
    monkeypatch.setattr(prediction, "TILE_VOXELS", 64)
    assert (prediction.predict(segmenter, cloud) == whole).mean() > 0.995


def test_train_finds_classes_prints_scores_and_repeats(tmp_path, capsys):
    write_survey(tmp_path / "a.laz", 1)
    other = write_survey(tmp_path / "b.laz", 2)
    for name in ("first", "second"):
        assert run("train", tmp_path, "--val", other, "--steps", 2, "--out", tmp_path / name) == 0
    assert re.search(r"(?s)in 1 cloud.*high vegetation.*mIoU 0\.\d+", capsys.readouterr().out)
    assert {path.name for path in (tmp_path / "first").iterdir()} == {model.SETTINGS, model.WEIGHTS}
    settings = json.loads((tmp_path / "first" / model.SETTINGS).read_text())
    assert settings["format_version"] == 1
    assert [entry["codes"] for entry in settings["classes"]] == [[1], [2], [5], [6]]
    weights = [(tmp_path / name / model.WEIGHTS).read_bytes() for name in ("first", "second")]
    assert weights[0] == weights[1]


def test_names_are_printed_as_text(tmp_path, capsys):
    source = write_survey(tmp_path / "a.laz", 1)
    assert run("train", source, *CLASSES, "--minutes", 0.001, "--out", tmp_path / "\x1b[2J") == 0
    printed = capsys.readouterr().out
    assert "[b]tree" in printed and "\\x1b[2J" in printed and "\x1b[2J" not in printed


def test_scores_by_hand():
    scores = Scores([Class(name, (code,)) for code, name in enumerate("abc")])
    scores.add(np.array([0, 0, 0, 1, -1]), np.array([0, 0, 1, 1, 2]))
    assert scores.summary() == "mIoU 0.583, accuracy 0.750, over 4 points"  # (2/3 + 1/2) / 2


def refuses(capsys, message, *arguments):
    assert run(*arguments) == 1
    error = capsys.readouterr().err
    assert re.search(message, error) and error.count("\n") == 1


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["ground", "b=6"], "NAME=CODE,CODE"),
        (["a=2 b=6"], "repeat --classes"),
        (["a=2", "b=2,6"], "code 2 is in both a and b"),
        (["a=2", "a=6"], "two classes named a"),
        (["a=2", "b=256"], "0 to 255"),
        (["a=2"], "two classes or more"),
        (["a=20", "b=21"], "no training point"),
    ],
)
def test_bad_classes(trained, tmp_path, capsys, classes, message):
    flags = [f"--classes={text}" for text in classes]
    refuses(capsys, message, "train", trained.parent, *flags, "--out", tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("suffix", ["las", "laz"])
@pytest.mark.parametrize("kept", [0, 100, 5000, -3000])
def test_a_cut_file_is_named(trained, tmp_path, capsys, suffix, kept):
    source = write_survey(tmp_path / f"cut.{suffix}", 1, point_format=0)
    source.write_bytes(source.read_bytes()[:kept])
    target = tmp_path / "out.laz"
    refuses(capsys, f"cut.{suffix} is not a whole", "predict", trained, source, "--out", target)
    assert list(tmp_path.iterdir()) == [source]


def with_bytes(path, at, values):
    content = bytearray(path.read_bytes())
    content[at : at + len(values)] = values
    path.write_bytes(content)
    return path


def test_las_one_point_zero_stays_so(trained, tmp_path):
    source = with_bytes(write_survey(tmp_path / "old.las", 1, 1, side=20), 25, [0])
    assert run("predict", trained, source, "--out", tmp_path / "out.las") == 0
    assert_same_but_for_classes(source, tmp_path / "out.las")


@pytest.mark.parametrize(
    ("at", "values", "message"),
    [(107, [0] * 4, "counts no points"), (131, [255] * 8, "not finite"), (6, [2], "waveforms")],
)
def test_a_file_that_cannot_come_back_whole(trained, tmp_path, capsys, at, values, message):
    source = with_bytes(write_survey(tmp_path / "odd.las", 1, 1, side=20), at, values)
    refuses(capsys, f"odd.las.*{message}", "predict", trained, source, "--out", tmp_path / "o.las")


def test_nothing_is_overwritten_unasked(trained, tmp_path, capsys):
    source, target = (write_survey(tmp_path / name, 1, side=20) for name in ("a.laz", "b.laz"))
    refuses(capsys, "already holds a model", "train", source, "--out", trained)
    refuses(capsys, "cannot write in", "train", source, "--out", target / "model")
    refuses(capsys, "input itself", "predict", trained, source, "--out", source, "--overwrite")
    refuses(capsys, "already exists", "predict", trained, source, "--out", target)
    refuses(capsys, "must be a .las or .laz", "predict", trained, source, "--out", tmp_path / "c")
    assert source.read_bytes() == target.read_bytes()
    assert run("predict", trained, source, "--out", target, "--overwrite") == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format_version is 2"),
        ('"voxel_size"', '"size"', "has no 'voxel_size'"),
        ("0.7", "-1", "positive length"),
        ("96", "9600", "not for the network"),
        ("{", "", "settings.json"),
        ("        6\n", "        64\n", "holds codes up to 31"),
    ],
)
def test_a_changed_model_folder(trained, tmp_path, capsys, old, new, message):
    settings = shutil.copytree(trained, tmp_path / "model") / model.SETTINGS
    settings.write_text(settings.read_text().replace(old, new))
    source = trained.parent / "B.LAS"
    refuses(capsys, message, "predict", settings.parent, source, "--out", tmp_path / "out.las")


def test_demo(tmp_path, capsys):
    assert run("demo", "--steps", 2, "--out", tmp_path / "demo.png") == 0
    assert re.search("(?s)synthetic.*mIoU", capsys.readouterr().out)
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_info(capsys):
    assert run("info") == 0
    printed = capsys.readouterr().out
    assert re.search(f"(?s){sc.__version__}.*torch.*SIMD.*threads.*devices +cpu", printed)


def test_real_files_come_back_whole(trained, data, tmp_path):
    sources = [*data.glob("formats/*.la[sz]"), *data.glob("lidar/test/*.laz")]
    assert sources
    for source in sources:
        assert run("predict", trained, source, "--out", tmp_path / source.name) == 0
        assert_same_but_for_classes(source, tmp_path / source.name)
        assert np.array_equal(sc.io.read(source).points, laspy.read(source).xyz)
