"""PCD files in each of their encodings."""

import struct

import numpy as np
import pypcd4
import pytest
from sample_files import CODES, assert_holds, refused

import sparseconv as sc
from sparseconv.io.source import open_cloud

pytestmark = pytest.mark.usefixtures("small_chunks")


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


def test_a_compressed_pcd_of_no_points(tmp_path):
    header = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 0\nHEIGHT 1\nPOINTS 0\n"
    (path := tmp_path / "a.pcd").write_bytes(
        f"{header}DATA binary_compressed\n".encode() + bytes(8)
    )
    assert sc.io.read(path).points.shape == (0, 3)
