"""Packs all that `gpu_check.py` needs into one folder, for a GPU machine with no network."""

import argparse
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [
    *("pyproject.toml", "setup.py", "README.md", "LICENSE", "csrc", "sparseconv", "benchmarks"),
    "sparseconv_launcher.py",
    *("tests/backends/cuda", ":(glob)tests/*.py", ":!sparseconv/segmentation/model/ready"),
]
TARGET = ["--python-version=3.12", "--platform=manylinux_2_28_x86_64"]
TARGET += ["--platform=manylinux2014_x86_64"]
# spconv's wheel repeats its kernels for each architecture, which only a large dictionary finds.
XZ = {"id": lzma.FILTER_LZMA2, "preset": 3, "dict_size": 2**26}
MAX_BYTES = 60_000_000


def pack_peers(archive: Path) -> None:
    """Downloads the peers for Python 3.12 on x86-64 Linux. It takes a few minutes."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        site, partial = Path(scratch, "peers"), Path(scratch, archive.name)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        wanted = ["--only-binary=:all:", "--requirement", ROOT / "benchmarks" / "gpu_peers.txt"]
        subprocess.run([*pip, *TARGET, *wanted, "--target", site], check=True)
        with lzma.open(partial, "wb", filters=[XZ]) as file, tarfile.open(None, "w", file) as tar:
            tar.add(site, "peers")
        partial.replace(archive)


def pack(folder: Path, peers: Path, clouds: Path) -> None:
    """The sources are taken as they are in the working tree, committed or not."""
    git = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *SOURCES]
    names = subprocess.check_output(git, cwd=ROOT, text=True).split("\0")
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(folder / "sources.tar.gz", "w:gz") as tar:
        for name in (name for name in names if (ROOT / name).is_file()):
            tar.add(ROOT / name, name)
        for cloud in sorted(clouds.glob("*.npy")):
            tar.add(cloud.resolve(), f"data/clouds/{cloud.name}")
    shutil.copyfile(peers, folder / "peers.tar.xz")
    shutil.copy(ROOT / "benchmarks" / "gpu_run.sh", folder / "run")
    size = sum(path.stat().st_size for path in folder.iterdir())
    if size >= MAX_BYTES:
        sys.exit(f"{folder} holds {size / 1e6:.1f} MB, and must stay under {MAX_BYTES / 1e6:.0f}")
    print(f"{folder}: {size / 1e6:.1f} MB. On the GPU's machine: bash {folder}/run RESULTS")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the peers' archive")
    parser.add_argument("--folder", type=Path, help="the bundle; without it, make that archive")
    parser.add_argument("--clouds", type=Path, help="the folder of the benchmarks' clouds")
    options = parser.parse_args()
    if options.folder:
        pack(options.folder, options.peers, options.clouds)
    else:
        pack_peers(options.peers)


if __name__ == "__main__":
    main()
