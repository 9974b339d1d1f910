"""Reading a file of settings."""

from pathlib import Path

import pytest

from sparseconv.segmentation import (
    Settings,
)

ROOT = Path(__file__).parents[2]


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
        ("[classes]\na = 1\nb = 2\nexclude = [12]", "before the line"),
        ("ignore = [2]\n[classes]\na = 1\nb = 2", "both in a class and ignored"),
    ],
)
def test_bad_settings(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ValueError, match=f"a.toml.*{message}"):
        Settings.read(tmp_path / "a.toml")
