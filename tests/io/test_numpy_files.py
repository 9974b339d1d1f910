"""NumPy files that hold a plain table."""

import numpy as np
import pytest
from sample_files import CODES, COUNT, assert_holds, refused

import sparseconv as sc
from sparseconv.io.source import open_cloud

pytestmark = pytest.mark.usefixtures("small_chunks")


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
