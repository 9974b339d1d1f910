"""MinkUNet18 on a GPU beside its peers, with fresh rulebooks, and the time to a first result.

Every side gets the same weights, torch's norms, the same precision and one rulebook per level.
"""

import argparse
import contextlib
import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import torch
from measure import cloud, median_seconds, relative_error
from spconv_unet import CLASSES, Ours, SpconvUNet
from torch import Tensor

from sparseconv import backends

PEERS = {"spconv-triton": "spconv_triton", "spconv": "spconv"}
TOLERANCE = 3e-2  # Of the outputs' norm, after fifty layers with ten bits of mantissa.
FIRST_RESULT = """
import time; start = time.perf_counter()
import torch, measure, spconv_unet
coords = measure.cloud("indoor").cuda()
with torch.no_grad():
    spconv_unet.Ours().cuda().half().eval()(coords.new_ones(len(coords), 4).half(), coords).cpu()
print(time.perf_counter() - start)
"""


class Case:
    """One batch, in one precision, and a network from each side."""

    def __init__(self, name: str, samples: int, half: bool, device: str) -> None:
        torch.manual_seed(0)
        ours = Ours()
        self.models: dict[str, torch.nn.Module] = {"sparseconv": ours}
        for peer, package in PEERS.items():
            if has_gpu_kernels(package):
                importlib.import_module(f"{package}.constants").SPCONV_ALLOW_TF32 = True
                layers = importlib.import_module(f"{package}.pytorch")
                self.models[peer] = SpconvUNet(ours.unet, layers, samples)
        self.models["reference"] = ours
        # Cast whole, since the peers' autocast leaves inference in float32.
        dtype = torch.float16 if half else torch.float32
        for model in self.models.values():
            model.to(device, dtype)
        one = cloud(name)
        self.coords = torch.cat([one + one.new_tensor([n, 0, 0, 0]) for n in range(samples)])
        self.coords = self.coords.to(device)
        self.features = torch.randn(len(self.coords), 4, device=device).to(dtype)
        self.labels = torch.randint(CLASSES, (len(self.coords),), device=device)

    @torch.no_grad()
    def infer(self, model: torch.nn.Module) -> Tensor:
        return model.eval()(self.features, self.coords).float()

    def train(self, model: torch.nn.Module) -> Tensor:
        model.train().zero_grad()
        scores = model(self.features, self.coords).float()
        loss = torch.nn.functional.cross_entropy(scores, self.labels)
        (loss * 2**14).backward()  # Or float16 gradients would be zeros, which run faster.
        return scores.detach()

    def run(self, step: Callable[[torch.nn.Module], Tensor], side: str) -> Tensor:
        plain = mock.patch.object(backends, "for_device", lambda _: backends.reference)
        with plain if side == "reference" else contextlib.nullcontext():
            result = step(self.models[side])
        result[:1].cpu()  # Waits for the device.
        return result

    def cell(self, step: Callable[[torch.nn.Module], Tensor], repeats: int) -> str:
        """Only the sides that give our values are timed."""
        ours, notes, sides = self.run(step, "sparseconv"), [], ["sparseconv"]
        for side in list(self.models)[1:]:
            try:
                error = relative_error(self.run(step, side), ours)
            except Exception as failure:  # One side's failure should not hide the others' times.
                notes.append(f"{side} failed with {type(failure).__name__}")
                continue
            if error <= TOLERANCE:
                sides.append(side)
            elif side == "reference":
                raise SystemExit(f"our outputs differ from the reference's by {error:.1e}")
            else:
                notes.append(f"{side} differs by {error:.1e}")
        if len(sides) == 1:
            return ", ".join(["not checked, so not timed", *notes])
        quick = [side for side in sides if side != "reference"]
        times = median_seconds([partial(self.run, step, side) for side in quick], repeats)
        times += median_seconds([partial(self.run, step, side) for side in sides[len(quick) :]], 1)
        best, rival = min(zip(times[1:], sides[1:], strict=True))
        parts = [f"{side} {1e3 * time:.1f}" for side, time in zip(sides, times, strict=True)]
        return ", ".join([f"**{best / times[0]:.2f}x** {rival}", *parts, *notes])


def shorten_peer_tuning() -> None:
    """spconv-triton would compile about 2,800 kernels here, which takes over half an hour."""
    gemm = importlib.import_module("spconv_triton.pytorch._impl.gemm")
    for kernel in (gemm._gather_gemm_kernel, gemm._dweight_masked_kernel):
        kernel.configs = kernel.configs[:5:4]  # A middling tile, and a larger one.
    print("spconv-triton tries two tile shapes, not all: quote a ratio only from --full-tuning.")


def has_gpu_kernels(package: str) -> bool:
    if not importlib.util.find_spec(package):
        return False
    return package != "spconv" or not importlib.import_module("spconv.cppconstants").CPU_ONLY_BUILD


def seconds_to_first_result() -> float:
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), empty)
        script = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})" + FIRST_RESULT
        return float(
            subprocess.check_output([sys.executable, "-c", script], env=os.environ | caches)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # spconv-triton keeps the tiles that suit its first cloud, so that is one of middling size.
    parser.add_argument("clouds", nargs="*", default=["aerial", "sweep", "indoor", "dense"])
    parser.add_argument("--samples", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--full-tuning", action="store_true", help="let the peer tune in full")
    options = parser.parse_args()

    torch.backends.cuda.matmul.fp32_precision = "tf32"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"First result from empty caches: {seconds_to_first_result():.1f} s\n")
    for peer, package in PEERS.items():
        if not has_gpu_kernels(package):
            print(f"{peer} is not installed for a GPU, and is left out.")
    if has_gpu_kernels("spconv_triton") and not options.full_tuning:
        shorten_peer_tuning()
    print("A cell is our speed over the fastest other side's, and then milliseconds.\n")
    print("| Type | Cloud | Samples | Inference | Training step |\n|---|---|---|---|---|")
    for kind, name, samples in product(("float16", "TF32"), options.clouds, options.samples):
        case, cells = Case(name, samples, kind == "float16", "cuda"), []
        for step in (case.infer, case.train):
            try:
                cells.append(case.cell(step, options.repeats))
            except torch.OutOfMemoryError:
                cells.append("out of memory")
        print(f"| {kind} | `{name}` | {samples} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
