"""PLY files, spelt out byte by byte."""

import struct

import numpy as np
import pytest
from sample_files import CODES, refused

import sparseconv as sc
from sparseconv.io.source import open_cloud

pytestmark = pytest.mark.usefixtures("small_chunks")

PLY = """ply
format {} 1.0
comment EPSG:2154
element camera 1
property uchar lens
element vertex 2
property float x
property float y
property float z
property char class
{}element face 2
property list uchar int vertex_indices
end_header
"""


def test_ply_keeps_its_comments_and_faces(tmp_path):
    def binary(extra, layout, *vertices):
        body = struct.pack(f">B{layout}{layout}B1iB2i", 9, *vertices, 1, 0, 2, 0, 1)
        return PLY.format("binary_big_endian", extra).encode() + body

    def text(extra, first, second):
        return f"{PLY.format('ascii', extra)}9\n{first}\n{second}\n1 0\n2 0 1\n".encode()

    path, target, extra = tmp_path / "a.ply", tmp_path / "b.ply", "property float sure\n"
    for x, before, after in [
        (1, binary("", "3fb", *range(1, 9)), binary(extra, "3fbf", 1, 2, 3, 2, 1, 5, 6, 7, 3, 1)),
        (
            6600000.123,  # which float32 cannot hold
            text("", "6600000.123 2 3.0 4", "5 6 7 8"),
            text(extra, "6600000.123 2 3.0 2 1.0", "5 6 7 3 1.0"),
        ),
    ]:
        path.write_bytes(before)
        assert sc.io.read(path).points.tolist() == [[x, 2, 3], [5, 6, 7]]
        open_cloud(path).rewrite(target, {"class": CODES[:2], "sure": np.ones(2, np.float32)})
        assert target.read_bytes() == after
        path.write_bytes(before[:-6])
        refused(path, "2 face rows")
