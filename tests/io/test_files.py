"""Finding the clouds in a folder, and replacing a file whole or not at all."""

import pytest

from sparseconv.io import files


@pytest.mark.parametrize(
    ("present", "found"),
    [
        ("a.LAZ b.xyz notes.txt index.csv ._a.laz c.jpg", "a.LAZ b.xyz"),
        ("README.txt a.csv b.txt", "a.csv b.txt"),
        ("poses.txt velodyne/0.bin labels/0.label", "velodyne/0.bin"),
    ],
)
def test_finding_clouds(tmp_path, present, found):
    for name in present.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(files.find_clouds([tmp_path, tmp_path])) == [
        tmp_path / name for name in found.split()
    ]


def test_replacing_takes_over_from_a_killed_run_but_not_from_a_live_one(tmp_path):
    path = tmp_path / "a"
    (tmp_path / ".a.partial").write_text("left by a killed run")
    with files.replacing(path) as partial:
        partial.write_text("whole")
        with pytest.raises(OSError, match="another process"), files.replacing(path):
            pass
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), files.replacing(path):
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "whole"
