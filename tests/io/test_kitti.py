"""KITTI scans and their label files."""

import numpy as np
import pytest
from sample_files import CODES, CONFIDENCE, COUNT, assert_holds, highest, refused, saved, survey

import sparseconv as sc
from sparseconv.io.source import open_cloud, output_name

pytestmark = pytest.mark.usefixtures("small_chunks")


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
