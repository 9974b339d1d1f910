"""Tiles that adjoin, and folders of them."""

import numpy as np
import pytest
from surveys import changed, codes_in, refuses, rows_of, run, write_survey

import sparseconv as sc
from sparseconv import segmentation
from sparseconv.segmentation import synthetic


@pytest.fixture
def survey(trained, tmp_path):
    """A scene cut into four files, and the probabilities that each gets when it is whole.

    They tell of a missing margin more surely than labels do.
    """
    sc.io.write(
        tmp_path / "whole.laz", changed(cloud := synthetic.survey(4, 44), cloud.points + 1e5)
    )
    assert (
        run("predict", trained, tmp_path / "whole.laz", "--out", tmp_path / "one", "--confidence")
        == 0
    )
    whole, (x, y, _) = sc.io.read(tmp_path / "one/whole.laz"), (cloud.points > 21.3).T
    (tmp_path / "tiles").mkdir()
    for quarter in range(4):
        sc.io.write(tmp_path / f"tiles/{quarter}.laz", rows_of(whole, x + 2 * y == quarter))
    return tmp_path / "tiles"


def agreement(tiles, out):
    pairs = [
        [sc.io.read(f / path.name).field("confidence") for f in (tiles, out)]
        for path in tiles.iterdir()
    ]
    return np.concatenate([abs(one - other) < 1e-3 for one, other in pairs]).mean()


def test_tiles_together_get_the_labels_of_the_whole(trained, survey, tmp_path):
    for out, flags in ("together", []), ("alone", ["--no-neighbours"]):
        assert run("predict", trained, survey, "--out", tmp_path / out, "--confidence", *flags) == 0
    assert (
        agreement(survey, tmp_path / "together")
        > 0.999
        > 0.99
        > agreement(survey, tmp_path / "alone")
    )
    model = segmentation.load(trained)
    assert segmentation.evaluate(model, sorted(survey.iterdir())).accuracy > 0.9999


@pytest.mark.parametrize("cut", ["diagonal", "far noise"])
def test_files_whose_bounds_overlap_lend_if_their_points_do_not(trained, survey, tmp_path, cut):
    whole, parcels = sc.io.read(tmp_path / "one/whole.laz"), tmp_path / "parcels"
    x, y, _ = whole.points.T
    is_first = x < (y if cut == "diagonal" else np.median(x))
    first = rows_of(whole, is_first)
    if cut == "far noise":
        first = rows_of(first, np.r_[np.arange(len(first.points)), 0])
        first.points[-1] += 300
        first.attributes["classification"][-1], first.attributes["confidence"][-1] = 7, 0
    parcels.mkdir()
    sc.io.write(parcels / "a.laz", first)
    sc.io.write(parcels / "b.laz", rows_of(whole, ~is_first))
    assert run("predict", trained, parcels, "--out", tmp_path / "out", "--confidence") == 0
    assert agreement(parcels, tmp_path / "out") > 0.999


def test_tiles_that_are_done_or_another_processs_still_lend(trained, survey, tmp_path, monkeypatch):
    command = "predict", trained, survey, "--out", tmp_path / "out", "--confidence"
    with monkeypatch.context() as patch:
        for name, value in {"LOCAL_RANK": 1, "RANK": 1, "WORLD_SIZE": 2}.items():
            patch.setenv(name, str(value))
        assert run(*command) == 0
    assert len(list((tmp_path / "out").iterdir())) == 2
    assert run(*command) == 0 and agreement(survey, tmp_path / "out") > 0.999


def test_the_library_takes_neighbours_too(trained, survey, tmp_path):
    model, paths = segmentation.load(trained), sorted(survey.iterdir())
    for path in paths:
        target = tmp_path / "out" / path.name
        segmentation.predict_file(model, path, target, confidence=True, neighbours=paths)
    assert agreement(survey, tmp_path / "out") > 0.999


def test_a_damaged_neighbour_stops_no_other_tile(trained, survey, tmp_path, capsys):
    (survey / "1.laz").write_bytes((survey / "1.laz").read_bytes()[:5000])
    refuses(capsys, "1.laz", "predict", trained, survey, "--out", tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_trimming_a_tile_leaves_the_labels_far_away(trained):
    model, cloud = segmentation.load(trained), synthetic.survey(4, 60)
    is_kept = cloud.points[:, 0] > 0.3
    same = (
        segmentation.predict(model, rows_of(cloud, is_kept))
        == segmentation.predict(model, cloud)[is_kept]
    )
    assert same[cloud.points[is_kept, 0] > 35].mean() > 0.9999


def test_subfolders_are_mirrored_and_surveys_of_one_place_do_not_mix(trained, tmp_path, capsys):
    names = "2019/a.laz", "2024/north/a.laz"
    for seed, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True)
        write_survey(tmp_path / name, seed, side=20)
    command = "predict", trained, tmp_path, "--out", tmp_path / "out"
    refuses(capsys, "--recursive", *command)
    assert run(*command, "--recursive") == run(*command, "--recursive") == 0
    assert len(list((tmp_path / "out").rglob("*.laz"))) == 2
    for name in names:
        alone = segmentation.predict(segmentation.load(trained), tmp_path / name)
        assert np.array_equal(codes_in(tmp_path / "out" / name), np.array([2, 4, 6])[alone])


def test_a_mirrored_name_never_replaces_another_input(trained, tmp_path, capsys):
    (tmp_path / "sub/sub").mkdir(parents=True)
    before = write_survey(tmp_path / "sub/a.laz", 1, side=10).read_bytes()
    write_survey(tmp_path / "sub/sub/a.laz", 2, side=10)
    flags = "--out", tmp_path, "--recursive", "--overwrite"
    refuses(capsys, "one of the inputs", "predict", trained, tmp_path / "sub", *flags)
    assert (tmp_path / "sub/a.laz").read_bytes() == before
