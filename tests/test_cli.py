"""The command, on files that these tests write and on the real survey."""

import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import laspy
import numpy as np
import pytest
from platforms import IS_WINDOWS
from sklearn import metrics
from surveys import (
    CLASSES,
    assert_same_but_for_classes,
    colours_in,
    refuses,
    run,
    with_bytes,
    write_survey,
)

import sparseconv as sc
from sparseconv import segmentation, selfcheck
from sparseconv.io.open3d import import_open3d
from sparseconv.segmentation import synthetic
from sparseconv.segmentation.data import samples
from sparseconv.segmentation.model import store

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("name", "point_format"), [("out.laz", 6), ("out.las", 1)])
def test_predict_changes_only_the_classes(trained, tmp_path, name, point_format):
    source = write_survey(tmp_path / "in.las", 3, point_format)
    source.write_bytes(source.read_bytes().replace(b"OTHER\0", "Géo".encode("latin-1") + bytes(3)))
    assert run("predict", trained, source, "--out", tmp_path / name) == 0
    truth, codes = assert_same_but_for_classes(source, tmp_path / name)
    assert laspy.read(tmp_path / name).header.are_points_compressed == name.endswith("laz")
    assert set(codes) == {2, 4, 6}
    assert (np.where(truth == 5, 4, truth) == codes)[truth != 1].mean() > 0.9


def test_a_path_through_a_missing_folder_replaces_nothing(trained, tmp_path, capsys):
    (tiles := tmp_path / "tiles").mkdir()
    source, model = (
        write_survey(tiles / "a.laz", 3, side=5),
        shutil.copytree(trained, tmp_path / "model"),
    )
    before = {path: path.read_bytes() for path in (source, *model.iterdir())}
    detour = tmp_path / "results" / ".."
    for out in (detour / "tiles", detour / "tiles" / "a.laz", tiles / "new" / ".."):
        refuses(capsys, "is the input itself", "predict", model, source, "--out", out)
    refuses(
        capsys, "already holds a model", "train", tiles, "--steps", 1, "--out", detour / "model"
    )
    loaded = segmentation.load(model)
    with pytest.raises(FileExistsError):
        segmentation.save(loaded, detour / "model")
    with pytest.raises(ValueError, match="the input itself"):
        segmentation.predict_file(loaded, source, detour / "tiles" / "a.laz", overwrite=True)
    assert {path: path.read_bytes() for path in before} == before
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    "name",
    ["faults/three_extra_bytes_records.laz", "faults/own_confidence.laz", "sites/train/bridge.laz"],
)
def test_a_delivery_with_a_confidence_of_its_own_keeps_it(trained, data, tmp_path, name):
    before = sc.io.read(data / name)
    for field, flags in ("class_confidence", ["--confidence"]), ("p", ["--probability-field", "p"]):
        flags.append("--replace-unknown")
        assert run("predict", trained, data / name, "--out", tmp_path / f"{field}.laz", *flags) == 0
        after = laspy.read(tmp_path / f"{field}.laz")
        assert 1 / 3 <= after[field].min() <= after[field].max() <= 1
        for kept in {*before.attributes, "confidence"} - {"classification"}:
            assert np.array_equal(after[kept], before.field(kept))


def test_predict_takes_a_folder_with_empty_and_tiny_files(trained, tmp_path):
    for count in (0, 1):
        write_survey(tmp_path / f"{count}.laz", 3, rows=slice(count))
    assert run("predict", trained, tmp_path, "--out", tmp_path / "out") == 0
    assert [len(laspy.read(path)) for path in sorted((tmp_path / "out").iterdir())] == [0, 1]


def test_train_finds_classes_prints_scores_and_repeats(tmp_path, capsys):
    write_survey(tmp_path / "a.laz", 1, rows=slice(0, None, 4))
    other = write_survey(tmp_path / "b.laz", 2, rows=slice(0, None, 4))
    flags = "--val", other, "--steps", 2, "--crops", 1, "--crop-size", 16
    for name in ("first", "second"):
        assert run("train", tmp_path, *flags, "--out", tmp_path / name) == 0
    assert re.search(r"(?s)in 1 cloud.*high vegetation.*mIoU 0\.\d+", capsys.readouterr().out)
    written = {path.name for path in (tmp_path / "first").iterdir()}
    assert written == {store.SETTINGS, store.WEIGHTS, "metrics.csv", "curves.png", "scores.json"}
    log = np.genfromtxt(tmp_path / "first" / "metrics.csv", delimiter=",", names=True)
    assert log["step"].tolist() == [1, 2] and (log["loss"] > 0).all()
    scores = json.loads((tmp_path / "first" / "scores.json").read_text())
    assert log["val_mean_iou"][-1] == pytest.approx(scores["mean_iou"], abs=0.01)
    assert "#ff7f0e" in colours_in(tmp_path / "first" / "curves.png")  # the second curve
    settings = json.loads((tmp_path / "first" / store.SETTINGS).read_text())
    assert settings["format_version"] == 3 and settings["unit"] == "metre"
    assert [entry["codes"] for entry in settings["classes"]] == [[1], [2], [5], [6]]
    weights = [(tmp_path / name / store.WEIGHTS).read_bytes() for name in ("first", "second")]
    assert weights[0] == weights[1]


def test_names_are_printed_as_text(tmp_path, capsys):
    source = write_survey(tmp_path / "a.laz", 1, side=15)
    name = "\x9b2J" if IS_WINDOWS else "\x1b[2J"  # Each clears a screen, and may be a name there.
    assert (
        run("train", source, *CLASSES, "--minutes", 0.001, "--crops", 1, "--out", tmp_path / name)
        == 0
    )
    printed = capsys.readouterr().out
    assert "[b]tree" in printed and ascii(name)[1:-1] in printed and name not in printed


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["ground", "b=6"], "NAME=CODE,CODE"),
        (["a=2 b=6"], "repeat --classes"),
        (["a=2", "b=2,6"], "code 2 is in both a and b"),
        (["a=2", "a=6"], "two classes named a"),
        (["a=2", "b=65536"], "0 to 65535"),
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
    source = write_survey(tmp_path / f"cut.{suffix}", 1, point_format=0, side=15)
    source.write_bytes(source.read_bytes()[:kept])
    target = tmp_path / "out.laz"
    refuses(capsys, f"cut.{suffix} is not a whole", "predict", trained, source, "--out", target)
    assert list(tmp_path.iterdir()) == [source]


def test_las_one_point_zero_stays_so(trained, tmp_path):
    source = with_bytes(write_survey(tmp_path / "old.las", 1, 1, side=20), 25, [0])
    assert run("predict", trained, source, "--out", tmp_path / "out.las") == 0
    assert_same_but_for_classes(source, tmp_path / "out.las")


def test_a_file_that_cannot_come_back_whole(trained, tmp_path, capsys):
    source = with_bytes(write_survey(tmp_path / "odd.las", 1, 1, side=8), 131, [255] * 8)
    refuses(capsys, "odd.las.*not finite", "predict", trained, source, "--out", tmp_path / "o.las")


@pytest.mark.parametrize(("at", "values"), [(107, [0] * 4), (6, [2])])  # no count; a waveform flag
def test_a_faulty_header_field_loses_no_point(trained, tmp_path, at, values):
    sound = laspy.read(source := write_survey(tmp_path / "odd.las", 1, 1, side=8))
    assert run("predict", trained, with_bytes(source, at, values), "--out", tmp_path / "o.las") == 0
    assert np.array_equal(sc.io.read(tmp_path / "o.las").points, sound.xyz)


def test_nothing_is_overwritten_unasked(trained, tmp_path, capsys):
    source, target = (write_survey(tmp_path / name, 1, side=20) for name in ("a.laz", "b.laz"))
    refuses(capsys, "already holds a model", "train", source, "--out", trained)
    refuses(capsys, "cannot write in", "train", source, "--out", target / "model")
    refuses(capsys, "input itself", "predict", trained, source, "--out", source, "--overwrite")
    assert run("predict", trained, source, "--out", target) == 0
    assert "Skipping" in capsys.readouterr().out
    refuses(
        capsys,
        "must be a point-cloud file",
        "predict",
        trained,
        source,
        "--out",
        tmp_path / "c.doc",
    )
    assert source.read_bytes() == target.read_bytes()
    assert run("predict", trained, source, "--out", target, "--overwrite") == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 3', '"format_version": 99', "format_version is 99"),
        ('"metre"', '"foot"', "unit must be 'metre'"),
        ('"voxel_size"', '"size"', "has no 'voxel_size'"),
        ("0.7", "-1", "positive length"),
        ("48", "4800", "not for the network"),
        ("{", "", "settings.json"),
        ("        6\n", "        64\n", "holds codes up to 31"),
    ],
)
def test_a_changed_model_folder(trained, tmp_path, capsys, old, new, message):
    settings = shutil.copytree(trained, tmp_path / "model") / store.SETTINGS
    unchecked = re.sub(r',\s*"\w+_sha256": "\w+"', "", settings.read_text())
    settings.write_text(unchecked.replace(old, new))
    source = trained.parent / "B.LAS"
    refuses(capsys, message, "predict", settings.parent, source, "--out", tmp_path / "out.las")


def test_a_bad_file_does_not_stop_a_folder_and_a_rerun_does_the_rest(trained, tmp_path, capsys):
    for name in "abc":
        write_survey(tmp_path / f"{name}.laz", 1, side=15)
    whole = (tmp_path / "b.laz").read_bytes()
    (tmp_path / "b.laz").write_bytes(whole[:3000])
    arguments = "predict", trained, tmp_path, "--out", tmp_path / "out", "--no-neighbours"
    refuses(capsys, "b.laz", *arguments)
    before = {path.name: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}
    assert sorted(before) == ["a.laz", "c.laz"]
    (tmp_path / "b.laz").write_bytes(whole)
    assert run(*arguments) == 0 and (tmp_path / "out" / "b.laz").exists()
    assert all((tmp_path / "out" / n).stat().st_mtime_ns == time for n, time in before.items())


@pytest.mark.parametrize("suffix", ["ply", "pcd", "csv", "npz", "laz"])
def test_every_format_gets_the_same_labels_and_a_confidence(trained, tmp_path, suffix):
    cloud = sc.io.read(write_survey(tmp_path / "a.las", 3, side=15))
    names = "intensity", "return_number", "number_of_returns"
    cloud = sc.io.PointCloud(cloud.points, {name.upper(): cloud.field(name) for name in names})
    expected = np.array([2, 4, 6, 0])[segmentation.predict(store.load(trained), cloud, votes=2)]
    sc.io.write(source := tmp_path / f"in.{suffix}", cloud)
    target = tmp_path / f"out.{suffix}"
    assert run("predict", trained, source, "--out", target, "--confidence", "--votes", 2) == 0
    result = sc.io.read(target)
    assert np.array_equal(result.points, sc.io.read(source).points)
    assert (result.labels() == expected).mean() > 0.999
    assert 1 / 3 < result.field("confidence").min() < 0.9 < result.field("confidence").max() <= 1


def test_a_missing_attribute_is_refused_before_the_work(trained, tmp_path, capsys):
    (source := tmp_path / "bare.xyz").write_text("0 0 0\n1 1 1\n")
    refuses(
        capsys,
        "lacks the field 'intensity'",
        "predict",
        trained,
        source,
        "--out",
        tmp_path / "o.xyz",
    )
    refuses(capsys, "no label field.*--label-field", "train", source, "--out", tmp_path / "model")
    assert list(tmp_path.iterdir()) == [source]


def test_evaluate_agrees_with_scikit_learn_on_the_written_file(trained, tmp_path, capsys):
    source = write_survey(tmp_path / "a.laz", 5, side=30)
    assert run("evaluate", trained, source, "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert run("predict", trained, source, "--out", tmp_path / "b.laz") == 0
    truth, codes = assert_same_but_for_classes(source, tmp_path / "b.laz")
    pair = np.where(truth == 5, 4, truth)[truth != 1], codes[truth != 1]
    assert scores["confusion"] == metrics.confusion_matrix(*pair).tolist()
    assert list(scores["iou"].values()) == pytest.approx(metrics.jaccard_score(*pair, average=None))
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(*pair))
    assert run("evaluate", trained, source) == 0
    assert re.search(rf"(?s)IoU.*1 ground +{scores['confusion'][0][0]:,}", capsys.readouterr().out)


def test_a_kitti_sequence_with_the_shipped_settings(tmp_path, capsys):
    cloud, sequence = synthetic.survey(1, 20), tmp_path / "00"
    codes = np.array([0, 252, 40, 0, 0, 70, 50], np.uint32)[cloud.labels()]
    for name, content in (
        ("velodyne/0.bin", np.c_[cloud.points, codes / 255].astype("f4")),
        ("labels/0.label", codes | 7 << 16),
    ):
        (sequence / name).parent.mkdir(parents=True)
        content.tofile(sequence / name)
    settings = (
        "--config",
        ROOT / "data/semantickitti.toml",
        "--channels",
        4,
        4,
        "--steps",
        2,
        "--crops",
        1,
    )
    assert run("train", sequence, *settings, "--out", tmp_path / "model") == 0
    assert run("predict", tmp_path / "model", sequence, "--out", tmp_path / "out") == 0
    labels = np.fromfile(tmp_path / "out" / "0.label", np.uint32)
    assert len(labels) == len(codes) and labels.min() >= 10
    for inside in ("velodyne", "labels"):
        out = "--out", sequence / inside, "--overwrite"
        refuses(capsys, "true labels", "predict", tmp_path / "model", sequence, *out)


def test_a_laz_file_damaged_in_the_middle(trained, tmp_path, capsys):
    source = with_bytes(
        write_survey(tmp_path / "a.laz", 1), 20_000, np.random.default_rng(0).bytes(99)
    )
    refuses(capsys, "a.laz is not a whole", "predict", trained, source, "--out", tmp_path / "out")


def test_view(trained, tmp_path, capsys):
    source, picture = write_survey(tmp_path / "$x^$.laz", 1, side=20), tmp_path / "a.png"
    assert run("view", source, "--out", picture) == 0
    assert {"#b98b56", "#1f8a3b"} <= colours_in(picture)  # ground and vegetation
    refuses(capsys, "already exists", "view", source, "--out", picture)
    assert run("view", source, "--model", trained, "--out", picture, "--overwrite") == 0
    (bare := tmp_path / "bare.xyz").write_text("1 2 3\n")
    assert run("view", bare, "--out", tmp_path / "b.png") == 0


def test_view_in_a_window(tmp_path, capsys, monkeypatch):
    # Open3D also needs the system's libusb, and raises ImportError without it.
    is_required = os.environ.get("CI")
    open3d = import_open3d() if is_required else pytest.importorskip("open3d", exc_type=ImportError)
    viewer, source = mock.Mock(), write_survey(tmp_path / "a.laz", 1, side=10)
    monkeypatch.setattr(open3d.visualization, "Visualizer", lambda: viewer)
    assert run("view", source, "--window") == 0
    (shown,) = viewer.add_geometry.call_args.args
    assert len(shown.points) == len(shown.colors) == len(laspy.read(source))
    viewer.create_window.return_value = False
    refuses(capsys, "cannot open a window", "view", source, "--window")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (root := tmp_path / "served").mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=root)
    monkeypatch.setattr(handler.func, "log_message", lambda *_: None)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        yield (
            root,
            (
                "download",
                "--address",
                f"http://127.0.0.1:{listening.server_port}",
                "--out",
                tmp_path / "lidar",
            ),
        )
        listening.shutdown()


def test_download_checks_what_it_gets(server, tmp_path, capsys, monkeypatch):
    (root, command), target = server, tmp_path / "lidar/train/a.laz"
    sample = samples.Sample("train", "a.laz", 5, hashlib.sha256(b"right").hexdigest())
    monkeypatch.setattr(samples, "SAMPLES", [sample])
    refuses(capsys, "cannot download.*404", *command)
    (root / "a.laz").write_bytes(b"right and more")
    refuses(capsys, "wrong checksum", *command)
    assert not target.exists()
    (root / "a.laz").write_bytes(b"right")
    assert run(*command) == 0 and target.read_bytes() == b"right"
    (root / "a.laz").unlink()
    assert run(*command) == 0
    target.write_bytes(b"mine")
    refuses(capsys, "is not the sample", *command)


def test_download_lists_the_real_files(server, data, tmp_path):
    root, command = server
    entries = [e for e in json.loads((data / "sources.json").read_text()) if "lidar/" in e["file"]]
    for entry in entries:
        (served := root / entry["repo"] / entry["commit"] / entry["path"]).parent.mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(data / entry["file"], served)
    assert run(*command) == 0 and len(entries) == 8
    assert all(
        (tmp_path / e["file"]).read_bytes() == (data / e["file"]).read_bytes() for e in entries
    )


def test_demo(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(synthetic, "survey", partial(synthetic.survey, side=12))
    assert run("demo", "--steps", 2, "--out", tmp_path / "demo.png") == 0
    assert re.search("(?s)synthetic.*mIoU", capsys.readouterr().out)
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_help_answers_without_importing_torch(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    program = "import sys, sparseconv_launcher as s; sys.exit(s.main() or 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program, "--help"], text=True)
    with pytest.raises(SystemExit):
        run("--help")
    assert printed == capsys.readouterr().out and "predict" in printed


def test_info(capsys):
    assert run("info") == 0
    printed = capsys.readouterr().out
    assert re.search(
        f"(?s){sc.__version__}.*torch.*SIMD.*bfloat16.*int8.*threads.*devices +cpu", printed
    )


@pytest.fixture
def small_ground(monkeypatch):
    monkeypatch.setattr(selfcheck, "rolling_ground", partial(selfcheck.rolling_ground, 40))


@pytest.mark.usefixtures("small_ground")
def test_check_passes_and_reports_values_gradients_and_times(capsys):
    assert run("check", "--device", "cpu") == 0
    printed = capsys.readouterr().out
    assert re.search("(?s)torch.*ok .*weight gradient.*ok .*U-Net.* ms .*All right", printed)


@pytest.mark.usefixtures("small_ground")
@pytest.mark.parametrize("fault", [lambda result: result * 1.01, lambda result: result[99]])
def test_check_fails_on_a_wrong_kernel_or_an_error(capsys, monkeypatch, fault):
    right = sc.backends.cpu.max_pool_backward
    monkeypatch.setattr(
        sc.backends.cpu, "max_pool_backward", lambda *given: fault(right(*given))[:, :]
    )
    assert run("check", "--device", "cpu") == 1
    assert re.search("(?s)WRONG[^\n]*max pooling: gradient.*\n1 wrong", capsys.readouterr().out)


def test_real_files_come_back_whole(trained, data, tmp_path):
    sources = [*data.glob("formats/*.la[sz]"), *data.glob("lidar/test/*.laz")]
    assert sources
    for source in sources:
        assert run("predict", trained, source, "--out", tmp_path / source.name) == 0
        assert_same_but_for_classes(source, tmp_path / source.name)
        assert np.array_equal(sc.io.read(source).points, laspy.read(source).xyz)
