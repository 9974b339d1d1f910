"""MinkUNet18 in this build beside another build of sparseconv, such as an earlier commit's.

Each build runs in a process of its own, and the two take turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from functools import cache
from typing import Any

import torch
from measure import cloud, machine, peak_mebibytes, require_close
from spconv_unet import CLASSES, Ours

import sparseconv as sc

SMALL = 1000  # sites


@cache
def prepared(name: str, rows: int | None) -> tuple[Any, ...]:
    torch.manual_seed(0)
    model, coords = Ours(sc.nn.BatchNorm), cloud(name)[:rows]
    return model, sc.fuse(model), torch.randn(len(coords), 4), coords


def seconds(job: str, name: str, rows: int | None = None) -> tuple[float, list[Any]]:
    """The time of one pass, and the first of its scores."""
    model, fused, features, coords = prepared(name, rows)
    model.zero_grad()
    start = time.perf_counter()
    with torch.set_grad_enabled(job == "training"):
        scores = (model if job == "training" else fused)(features, coords)
    if job == "training":
        torch.nn.functional.cross_entropy(scores, coords[:, 1].long() % CLASSES).backward()
    return time.perf_counter() - start, scores[:50].tolist()


def mebibytes(job: str, name: str) -> tuple[float, list[Any]]:
    """The rise in resident memory over two passes, and the first of the scores."""
    prepared(name, None)
    results = []
    peak = peak_mebibytes(lambda: results.extend(seconds(job, name) for _ in range(2)))
    return peak, results[0][1]


def serve() -> None:
    """Answers each line of JSON, which names a function above and its arguments, with another."""
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), flush=True)


def compare(request: list[Any], turns: int, options: argparse.Namespace) -> tuple[float, str]:
    """The median ratio of this build's figure to the other's, and their own medians.

    It uses several pairs of processes, since where its memory lies changes a process's speed.
    """
    figures, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    for _ in range(options.processes):
        with (
            subprocess.Popen([sys.executable, __file__, "--serve"], **pipes) as ours,
            subprocess.Popen([options.python, __file__, "--serve"], **pipes) as theirs,
        ):
            pairs = []
            for turn in range(turns):
                answers = {}
                for worker in (ours, theirs)[:: 1 if turn % 2 else -1]:
                    time.sleep(options.pause)  # The other process's threads are still spinning.
                    print(json.dumps(request), file=worker.stdin, flush=True)
                    answers[worker] = json.loads(worker.stdout.readline())
                require_close("scores", *(torch.tensor(a[1]) for a in answers.values()), 1e-4)
                pairs.append((answers[ours][0], answers[theirs][0]))
            figures += pairs[1:] or pairs  # The first turn warms up.
    scale, unit = (1e3, "ms") if request[0] == "seconds" else (1, "MiB")
    own, others = (scale * statistics.median(side) for side in zip(*figures, strict=True))
    return statistics.median(a / b for a, b in figures), f"{own:.1f} / {others:.1f} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter that has the other build")
    parser.add_argument("clouds", nargs="*", default=["sweep", "indoor", "aerial"])
    parser.add_argument("--processes", type=int, default=3, help="pairs of them, for each figure")
    parser.add_argument("--pause", type=float, default=0.01, help="seconds before each turn")
    parser.add_argument("--brief", action="store_true", help="only the times on whole clouds")
    options = parser.parse_args()
    rows = {  # the function, the job, the sites to keep, and the turns in each process
        "Fused inference": ("seconds", "inference", [], 9),
        f"Fused inference on {SMALL:,} sites": ("seconds", "inference", [SMALL], 100),
        "Training step": ("seconds", "training", [], 4),
        f"Training step on {SMALL:,} sites": ("seconds", "training", [SMALL], 30),
        "Memory in fused inference": ("mebibytes", "inference", [], 1),
        "Memory in training": ("mebibytes", "training", [], 1),
    }
    print(f"{machine()}. This build over the other.\n")
    print(f"| | {' | '.join(options.clouds)} |\n{'|---' * (1 + len(options.clouds))}|")
    for title, (function, job, sites, turns) in rows.items():
        if options.brief and (sites or function != "seconds"):
            continue
        requests = ([function, job, name, *sites] for name in options.clouds)
        cells = (compare(each, turns, options) for each in requests)
        print(f"| {title} | {' | '.join(f'{r:.3f} ({own})' for r, own in cells)} |", flush=True)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
