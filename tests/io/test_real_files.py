"""Files that other people's programs wrote."""

import json

import numpy as np
import pytest
from sample_files import (
    CODES,
    assert_holds,
    highest,
    saved,
)

import sparseconv as sc
from sparseconv.io.source import open_cloud, output_name

pytestmark = pytest.mark.usefixtures("small_chunks")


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
