"""`PointCloud`, which needs no file library, and how it finds a field by name."""

import subprocess
import sys

import numpy as np
import pytest

import sparseconv as sc


def test_importing_needs_no_file_library():
    libraries = {"laspy", "laszip", "lazrs", "lzf", "open3d", "pye57", "pyproj"}
    code = f"import sparseconv, sys; print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"set()"


def test_fields_and_labels_by_name():
    def cloud(**attributes):
        arrays = {name: np.array(values) for name, values in attributes.items()}
        return sc.io.PointCloud(np.zeros((2, 3)), arrays)

    assert cloud(Intensity=[1, 2], intensity=[3, 4]).field("intensity").tolist() == [3, 4]
    assert cloud(scalar_ReturnNumber=[1, 2]).field("return_number").tolist() == [1, 2]
    labels = cloud(scalar_Classification=[2.0, np.nan]).labels()
    assert labels.tolist() == [2, -1] and labels.dtype == np.int64
    assert cloud(classification=[0, 0], Class=[1, 2]).labels().tolist() == [1, 2]
    assert cloud(label=[1, 2], truth=[3, 4]).labels("TRUTH").tolist() == [3, 4]
    for message, action in [
        ("no field 'b', only .'a'", lambda: cloud(a=[1, 2]).field("b")),
        ("could be any", lambda: cloud(Ab=[1, 2], aB=[1, 2]).field("ab")),
        ("no label field among .'a'", cloud(a=[1, 2]).labels),
        ("could be any", cloud(label=[1, 2], classification=[2, 2]).labels),
        ("whole number", cloud(label=[1.5, 2]).labels),
        ("whole number", cloud(label=["tree", "roof"]).labels),
    ]:
        with pytest.raises(ValueError, match=message):
            action()
