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


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_fields_that_we_do_not_use_never_block_a_read(tmp_path, encoding):
    header = "FIELDS x _ y z _ none odd a[m] a[m] n\nSIZE 4 1 4 4 1 4 3 1 1 1\n"
    header += "TYPE F U F F U F U U U U\nCOUNT 1 2 1 1 1 0 1 1 1 1\nWIDTH 1\nPOINTS 1\n"
    binary = struct.pack("<f2sff4s3B", 1, b"ab", 2, 3, b"cdef", 4, 5, 6)
    body = b"1 0 0 2 3 nan 70000 4 5 6.0\n" if encoding == "ascii" else binary
    path, target = tmp_path / "a.pcd", tmp_path / "b.pcd"
    path.write_bytes(f"{header}DATA {encoding}\n".encode() + body)
    open_cloud(path).rewrite(target, {"label": np.uint8([7])})
    cloud = sc.io.read(target)
    assert cloud.points.tolist() == [[1, 2, 3]]
    found = {name: values.tolist() for name, values in cloud.attributes.items()}
    assert found == {"a[m]": [4], "a[m]_2": [5], "n": [6], "label": [7]}
    assert target.read_bytes().endswith(body[:-1] + b" 7\n" if body != binary else body + b"\7")


def test_padding_that_was_not_compressed(tmp_path):
    header = b"FIELDS x y z _\nSIZE 4 4 4 1\nTYPE F F F U\nCOUNT 1 1 1 4\nWIDTH 1\nPOINTS 1\n"
    body = struct.pack("<IIB3f", 13, 12, 11, 1, 2, 3)
    (path := tmp_path / "a.pcd").write_bytes(header + b"DATA binary_compressed\n" + body)
    assert sc.io.read(path).points.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("origin", "width", "encoding", "size"),
    [
        ((0, 0, 0), 90, "binary", 4),
        ((7e5, 6.6e6, 0), 90, "ascii", 8),
        ((2, 48, 0), 0.01, "ascii", 8),
    ],
)
def test_float32_is_written_unless_it_moves_the_points(tmp_path, origin, width, encoding, size):
    points = np.random.default_rng(0).random((20, 3)) * width + origin
    colours = {"red": [0x1200] * 20, "green": [0x34FF] * 20, "blue": [0xFFFF] * 20}
    sc.io.write(tmp_path / "a.pcd", sc.io.PointCloud(points, colours))
    file = pypcd4.PointCloud.from_path(tmp_path / "a.pcd")
    assert (file.metadata.data, file.metadata.size) == (encoding, (size, size, size, 2, 2, 2, 4))
    assert np.array_equal(file.numpy(("x", "y", "z")), points.astype(f"f{size}"))
    assert file.pc_data["rgb"].tolist() == [0x1234FF] * 20


@pytest.mark.parametrize("stored", [b"\xff\xff", b"\3abcd", b"\x0f" + bytes(16)])
def test_compressed_points_that_are_damaged_too_few_or_too_many(tmp_path, stored):
    header = b"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 1\nPOINTS 1\nDATA binary_compressed\n"
    (path := tmp_path / "a.pcd").write_bytes(header + struct.pack("<II", len(stored), 12) + stored)
    refused(path, "compressed points are damaged")
