"""MinkUNet18 in ONNX Runtime, beside spconv and our own fused model. Rulebooks are timed."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import spconv.pytorch as spconv
import torch
from measure import cloud, machine, median_seconds, on_threads, peak_mebibytes, require_close
from spconv_unet import Ours, SpconvUNet
from torch import Tensor

import sparseconv as sc

COPIES = 8


def runner(path: Path) -> Callable[[Tensor, Tensor], Tensor]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would else spin through the start of the next side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)

    def run(features: Tensor, coords: Tensor) -> Tensor:
        inputs = {"features": features.numpy(), "coords": coords.numpy()}
        return torch.from_numpy(session.run(["output"], inputs)[0])

    return run


def memory(path: Path, name: str, copies: int) -> float:
    """MiB for so many copies of a cloud, as one batch."""
    one, run = cloud(name), runner(path)
    coords = torch.cat([one + torch.IntTensor([sample, 0, 0, 0]) for sample in range(copies)])
    features = torch.randn(len(coords), 4)
    return peak_mebibytes(lambda: run(features, coords))


@torch.no_grad()
def column(ours: Ours, path: Path, name: str, repeats: int) -> list[str]:
    coords = cloud(name)
    features = torch.randn(len(coords), 4)
    sides = runner(path), SpconvUNet(ours.unet, spconv).eval(), sc.fuse(ours)
    runs = [lambda side=side: side(features, coords) for side in sides]
    expected = on_threads(1, runs[1])  # On more, spconv's values vary from run to run.
    for run in runs[::2]:
        require_close("outputs", run(), expected, 1e-4)
    time, theirs, fused = median_seconds(runs, repeats)

    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, large = (pool.apply(memory, (path, name, copies)) for copies in (1, COPIES))
    return [
        f"**{theirs / time:.2f}x** ({1e3 * time:,.0f} / {1e3 * theirs:,.0f} ms)",
        f"{fused / time:.2f}x",
        f"{small:,.0f} MiB, {large / small:.1f} times",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clouds", nargs="*", default=["sweep", "indoor", "aerial"])
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    print(f"{machine()}, ONNX Runtime {onnxruntime.__version__}.\n")
    torch.manual_seed(0)
    ours = Ours(sc.nn.BatchNorm).eval()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        sc.export_onnx(ours.unet, sc.SparseTensor(torch.ones(9, 4), cloud("sweep")[:9]), path)
        columns = [column(ours, path, name, options.repeats) for name in options.clouds]
    print(f"| | {' | '.join(f'`{name}`' for name in options.clouds)} |")
    print("|---" * (1 + len(columns)) + "|")
    rows = "Speed over spconv", "Over our fused model", f"Memory, and for {COPIES} such samples"
    for cells in zip(rows, *columns, strict=True):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
