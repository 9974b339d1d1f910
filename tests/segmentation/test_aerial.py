"""The ready model, with the weights that ship."""

import json
import shutil

import numpy as np
import pytest
from surveys import changed, codes_in, refuses, rows_of, run

import sparseconv as sc
from sparseconv import segmentation
from sparseconv.segmentation import synthetic
from sparseconv.segmentation.model import store
from sparseconv.segmentation.tiling import tiles

TILES = "test_data_77060_627755_LA93_IGN69.laz", "tile_splitted_2819_32248.laz"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def scene():
    """Its seed is none that the model learnt from."""
    covers = ["houses", "forest"]
    cloud = synthetic.simulate(5002, terrain="hills", covers=covers, density=2, side=110)
    return changed(cloud, cloud.points + np.array([5e5, 6e6, 300]))


def labelled(cloud, *flags, name="a.laz"):
    sc.io.write(name, cloud, overwrite=True)
    assert run("predict", "aerial", name, "--out", "out", "--overwrite", *flags) == 0
    return sc.io.read(f"out/{name}")


def ious(truth, given):
    """Of ground, taller vegetation and buildings, over the points that are one of those."""
    truth, given = (np.where(codes == 4, 5, codes) for codes in (truth, given))
    truth, given = (codes[np.isin(truth, [2, 5, 6])] for codes in (truth, given))
    pairs = [(truth == code, given == code) for code in (2, 5, 6)]
    return [(a & b).sum() / (a | b).sum() for a, b in pairs if a.any()]


def test_the_weights_are_small():
    assert (store.READY["aerial"] / store.WEIGHTS).stat().st_size <= 4_000_000


def test_it_classifies_a_real_town_that_it_never_saw(data):
    cloud = sc.io.read(data / "sites/check/delft.laz")
    truth = cloud.labels()
    given = labelled(changed(cloud, classification=np.zeros_like(truth))).labels()
    assert set(given) == {1, 2, 3, 4, 5, 6}
    assert ious(truth, given) == pytest.approx([0.989, 0.878], abs=0.005)  # as the manual says


@pytest.mark.parametrize("name", TILES)
def test_it_classifies_real_tiles_from_position_alone(data, name):
    cloud = sc.io.read(data / "lidar/test" / name)
    given = labelled(sc.io.PointCloud(cloud.points, {}), name="a.ply").labels()
    assert np.mean(ious(cloud.labels(), given)) > 0.85


def test_return_numbers_count_when_they_are_there(scene):
    bare = sc.io.PointCloud(scene.points, {})
    zeros = {name: 0 * scene.field(name) for name in ("return_number", "number_of_returns")}
    model = segmentation.load("aerial")
    full, none, blank = (
        segmentation.predict(model, each) for each in (scene, bare, changed(bare, **zeros))
    )
    assert np.array_equal(none, blank) and 0.9 < (full == none).mean() < 1


@pytest.mark.parametrize(
    ("flags", "splits"), [([], (0.5, 2)), (["--vegetation-heights", "1,8"], (1, 8))]
)
def test_vegetation_is_split_by_height(scene, flags, splits):
    result = labelled(scene, "--height-above-ground", *flags)
    codes, heights = result.labels(), result.field("HeightAboveGround")
    for code, low, high in zip((3, 4, 5), (-np.inf, *splits), (*splits, np.inf), strict=True):
        assert (
            low - 1e-3 <= heights[codes == code].min() < heights[codes == code].max() < high + 1e-3
        )
    assert np.array_equal(labelled(scene, *flags).labels(), codes)


def test_files_and_tiles_get_the_labels_of_the_whole(monkeypatch):
    cloud = synthetic.simulate(5001, terrain="plain", covers=["halls"], density=0.5, side=420)
    whole, (x, y, _) = labelled(cloud, "--confidence"), (cloud.points > 20).T
    parts = [np.flatnonzero(x + 2 * y == quarter) for quarter in range(4)]
    for quarter, rows in enumerate(parts):
        sc.io.write(f"{quarter}.laz", rows_of(whole, rows))
    monkeypatch.setattr(tiles, "TILE_POINTS", 80_000)
    names = [f"{quarter}.laz" for quarter in range(4)]
    assert run("predict", "aerial", *names, "--out", "cut", "--confidence") == 0
    cut, whole = (
        [sc.io.read(f"cut/{name}") for name in names],
        rows_of(whole, np.concatenate(parts)),
    )
    chances = np.concatenate([each.field("confidence") for each in cut])
    assert (np.concatenate([each.labels() for each in cut]) == whole.labels()).mean() > 0.999
    assert (abs(chances - whole.field("confidence")) < 0.01).mean() > 0.995


def test_it_is_scored_and_fine_tuned_by_name(scene, tmp_path, capsys):
    sc.io.write("a.laz", scene)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/own.toml").write_text('init = "aerial"\nsteps = 2\ncrops = 1\n')
    assert run("train", "a.laz", "--config", "sub/own.toml", "--out", "own") == 0
    assert run("predict", "own", "a.laz", "--out", "out") == 0
    assert {3, 4, 5} < set(codes_in("out/a.laz"))
    for arguments in (
        ["aerial", "a.laz"],
        ["own", "a.laz"],
        ["aerial", "out", "--reference", "a.laz"],
    ):
        capsys.readouterr()
        assert run("evaluate", *arguments, "--json") == 0
        assert json.loads(capsys.readouterr().out)["accuracy"] > 0.85


@pytest.mark.parametrize(("flags", "peak"), [([], 0.001), (["--learning-rate", 0.006], 0.006)])
def test_it_is_fine_tuned_gently_unless_told_otherwise(scene, flags, peak):
    sc.io.write("a.laz", scene)
    brief = "--steps", 1, "--crops", 1, "--warm-up", 0
    assert run("train", "a.laz", "--init", "aerial", *brief, *flags, "--out", "own") == 0
    assert np.genfromtxt("own/metrics.csv", delimiter=",", names=True)["learning_rate"] == peak


def test_a_class_that_loses_its_written_code_gets_a_notice(scene, caplog):
    segmentation.Training([scene], segmentation.Settings(init="aerial", ignore=[1]))
    assert "the class other will be written as 14" in caplog.text


def test_a_folder_of_that_name_wins_if_it_is_a_models(trained, scene, tmp_path, capsys):
    (tmp_path / "aerial").mkdir()
    sc.io.write("aerial/a.laz", scene)
    assert run("predict", "aerial", "aerial", "--out", "out") == 0
    assert run("evaluate", "aerial", "out", "--reference", "aerial") == 0
    assert "vegetation" in capsys.readouterr().out

    (tmp_path / "aerial" / store.CHECKPOINT).touch()
    capsys.readouterr()
    refuses(capsys, "is not a model folder", "evaluate", "aerial", "aerial/a.laz")
    shutil.copytree(trained, "aerial", dirs_exist_ok=True)
    assert segmentation.load("aerial").classes == segmentation.load(trained).classes


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_lower_precision_changes_few_labels(scene, monkeypatch, precision):
    exact = labelled(scene, "--confidence")
    if not sc.backends.cpu.narrow_instruction(precision):
        monkeypatch.setattr(sc.backends.cpu, "SIMD", "emulated")
    rounded = labelled(scene, "--confidence", "--precision", precision)
    assert (rounded.labels() == exact.labels()).mean() > 0.995
    assert (rounded.field("confidence") != exact.field("confidence")).mean() > 0.5
