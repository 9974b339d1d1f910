"""The pieces of the survey pipeline, as a library."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import segmentation
from sparseconv.io import reader
from sparseconv.segmentation import (
    Class,
    Crops,
    Segmenter,
    Settings,
    augment,
    census,
    crops,
    features,
    synthetic,
    tiles,
)
from sparseconv.segmentation.census import Census
from sparseconv.segmentation.clouds import Columns, random_part
from sparseconv.segmentation.muon import Muon

ROOT = Path(__file__).parents[1]


def surfaces(points):
    return torch.cat([*features.Surroundings(points).surfaces()])


def changed(cloud, points=None, **attributes):
    return sc.io.PointCloud(
        cloud.points if points is None else points, cloud.attributes | attributes
    )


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


def test_labels_ignore_position_order_and_the_sensors_scale(trained):
    model, cloud = segmentation.load(trained), synthetic.survey(4, 25)
    expected, order = (
        segmentation.predict(model, cloud),
        np.random.default_rng(0).permutation(len(cloud.points)),
    )
    other = changed(
        cloud, cloud.points + np.array([7e5, -6e6, 900]), intensity=cloud.field("intensity") / 4096
    )
    other = sc.io.PointCloud(
        other.points[order], {n: v[order] for n, v in other.attributes.items()}
    )
    assert (segmentation.predict(model, other) == expected[order]).mean() > 0.999


def test_points_that_are_not_finite_keep_their_rows(trained, tmp_path):
    model, cloud = segmentation.load(trained), synthetic.survey(4, 12)
    cloud.points[[0, 7], [1, 2]] = np.nan, np.inf
    assert np.flatnonzero(segmentation.predict(model, cloud) < 0).tolist() == [0, 7]
    sc.io.write(tmp_path / "a.ply", cloud)
    segmentation.predict_file(model, tmp_path / "a.ply", tmp_path / "b.ply")
    assert np.flatnonzero(sc.io.read(tmp_path / "b.ply").labels() == 0).tolist() == [0, 7]


def test_features_of_a_slope_with_one_point_above_it():
    xy = torch.cartesian_prod(*[torch.arange(0.1, 40, 0.4).double()] * 2)
    points = torch.cat([xy, 0.5 * xy[:, :1]], 1)
    points[5050, 2] += 9
    inner = 2550  # Far from that point and from the border.
    assert torch.cat([*features.Surroundings(points).heights()])[
        5050, :2
    ].tolist() == pytest.approx([0, 9.5], abs=0.5)
    described = surfaces(points + 9.6e5)
    assert_close(described, surfaces(points), atol=1e-3, rtol=0)
    assert described[inner, [1, 5]].tolist() == pytest.approx([2 / 1.25 - 1] * 2, abs=0.01)  # cos^2
    assert described[inner, [8, 9]].abs().max() < 0.01  # It is on the plane.
    assert described[5050, 10:].tolist() == pytest.approx([np.log1p(12 * 9) / 2] * 2, abs=0.01)


def test_the_voxel_size_follows_the_density_and_the_unit():
    cloud = synthetic.survey(1, 40)
    sparser = sc.io.PointCloud(cloud.points[::4], {"label": cloud.labels()[::4]})
    usual, feet, sparse = (
        Census([c], Settings(), None)
        for c in (cloud, changed(cloud, cloud.points / 0.3048), sparser)
    )
    assert feet.voxel_size == pytest.approx(usual.voxel_size / 0.3048, rel=0.04)
    assert sparse.voxel_size == pytest.approx(2 * usual.voxel_size, rel=0.15)
    assert (len(usual.attributes), sparse.attributes) == (3, [])


def test_the_lovasz_loss_is_the_extension_of_one_minus_iou():
    scores, labels = torch.randn(9, 4), torch.tensor([0, 0, 1, 1, 1, 3, -1, 0, -1])
    expected = []
    for label in (0, 1, 3):  # The integral, over thresholds, of the loss of the errors above each.
        members = (labels == label)[labels >= 0]
        errors = (members.float() - scores.softmax(1)[labels >= 0, label]).abs()
        levels = itertools.pairwise([0, *errors.sort().values])
        wrong = [(high - low, errors >= high) for low, high in levels]
        expected.append(sum(width * each.sum() / (each | members).sum() for width, each in wrong))
    assert_close(segmentation.lovasz_loss(scores, labels), torch.stack(expected).mean())
    assert segmentation.lovasz_loss(scores, torch.full((9,), -1)) == 0


def test_augmentations():
    random, points = np.random.default_rng(0), torch.rand(3000, 3).double() * 60
    turned = [augment.turn(torch.eye(3).double(), random) for _ in range(20)]
    assert {round(float(matrix.det()), 6) for matrix in turned} == {-1, 1}
    assert all(matrix[2].tolist() == [0, 0, 1] for matrix in turned)
    assert float((augment.jitter(points, random, 0.1) - points).std()) == pytest.approx(
        0.1, rel=0.1
    )
    twins = torch.cat([points, points + 0.1])
    first, second = (augment.elastic(twins, random, 1.0, 5) - twins).chunk(2)
    assert 0.7 < first.std() < 1.1 and (first - second).std() < 0.05
    kept, patch = augment.paste(points, torch.tensor([[0.0, 0, 5]]).double(), random, 10)
    covered = (points[:, :2] - patch[0, :2]).norm(dim=1) <= 10
    assert torch.equal(kept, (~covered).nonzero()[:, 0])
    assert_close(patch[0, 2], points[covered, 2].min())


def test_a_set_larger_than_memory_is_visited_in_turn_and_in_any_order(monkeypatch):
    monkeypatch.setattr(crops, "HELD_POINTS", 2000)
    monkeypatch.setattr(crops, "_USES", 0.01)
    base = synthetic.survey(1, 10)
    clouds = [changed(base, classification=np.full(len(base.points), code)) for code in range(7)]
    model = Segmenter([Class(str(code), (code,)) for code in range(6)], 0.5)  # The last has none.
    forward, backward = (Crops(model, clouds, Settings(crop_size=20)) for _ in range(2))
    batches = []
    for step in range(14):
        batches.append(forward[step])
        assert sum(scene.is_labelled for scene in forward._held.values()) == 2
    assert set(torch.cat([batch.labels for batch in batches]).tolist()) == set(range(6))
    assert_close([backward[step] for step in (13, 4)], [batches[13], batches[4]], rtol=0, atol=0)
    assert not torch.equal(
        Crops(model, clouds, Settings(crop_size=20), rank=1)[0][0], batches[0][0]
    )


def test_a_part_of_a_large_file_is_whole_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(reader, "CHUNK_POINTS", 1000)
    np.save(tmp_path / "a.npy", points := np.random.default_rng(0).uniform(0, 10, (20_000, 3)))
    parts = [random_part(Columns(tmp_path / "a.npy", ()), 3000, 1.0, [seed]) for seed in (0, 1)]
    whole, kept = (
        np.bincount(p[:, :2].astype(int) @ [10, 1], minlength=100)
        for p in (points, parts[0]["points"])
    )
    assert kept.sum() == 3000 and ((kept > 0) & (kept < whole)).sum() <= 1
    assert len(np.intersect1d(*(part["row"] for part in parts))) < 1500


@pytest.mark.parametrize("path", sorted(ROOT.glob("data/*.toml")), ids=lambda path: path.name)
def test_the_shipped_settings_read_however_they_are_saved(path, tmp_path):
    (tmp_path / "a.toml").write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Settings.read(tmp_path / "a.toml") == Settings.read(path) and Settings.read(path).classes
    assert Settings.read(path, minutes=2).steps is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("voxelsize = 1", "did you mean voxel_size"),
        ("voxel-size = 0", "a number above 0"),
        ("voxel_size = nan", "a number above 0"),
        ('steps = "5"', "a whole number"),
        ("steps = true", "a whole number"),
        ("channels = 5", "must be a list"),
        ("minutes = 1\nsteps = 2", "keep one"),
        ("scale = 0,1", "line 1"),
        ("[classes]\na = 1\nb = 2\nseed = 3", "before the line"),
        ("ignore = [2]\n[classes]\na = 1\nb = 2", "both in a class and ignored"),
    ],
)
def test_bad_settings(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ValueError, match=f"a.toml.*{message}"):
        Settings.read(tmp_path / "a.toml")


def test_scores_by_hand():
    scores = segmentation.Scores([Class(name, (code,)) for code, name in enumerate("abc")])
    scores.add(np.array([0, 0, 0, 1, -1]), np.array([0, 0, 1, 1, 2]))
    assert scores.summary() == "mIoU 0.583, accuracy 0.750, over 4 points"  # (2/3 + 1/2) / 2
    assert scores.as_dict()["iou"]["c"] is None


def test_a_stray_point_leaves_the_others_features_alone():
    points = torch.from_numpy(synthetic.survey(1, 10).points * 5) + 6e7
    with_stray = surfaces(torch.cat([points, points[:1] * 0]))
    assert_close(with_stray[:-1], surfaces(points), atol=1e-3, rtol=0)


def test_muon_steps_along_the_gradients_polar_factor():
    for shape in ((6, 5, 3), (20, 2, 2)):
        weight = torch.nn.Parameter(torch.zeros(shape))
        weight.grad, optimizer = torch.randn(shape), Muon([weight], 0.0)
        optimizer.param_groups[0]["lr"] = 1.0
        optimizer.step()
        left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
        gains = -left.T @ weight.detach().flatten(1) @ right.T
        assert_close(gains, gains.diagonal().diag(), atol=1e-3, rtol=0)
        assert 0.65 < gains.diagonal().min() < gains.diagonal().max() < 1.25


def test_raw_and_damaged_files_among_labelled_ones(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(census, "_SAMPLED_FILES", 1)
    cloud, paths = synthetic.survey(1, 20), [tmp_path / f"{n}.las" for n in range(4)]
    for path in paths:
        sc.io.write(path, changed(cloud, classification=cloud.labels() * (path == paths[1])))
    model, counted = census.new_model(paths, Settings())
    assert counted.labelled == [1] and all(known.codes != (0,) for known in model.classes)
    paths[3].write_bytes(b"LASF")
    assert len(Crops(model, paths, census=counted)[0].labels) and "3.las" in caplog.text
