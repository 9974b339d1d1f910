"""MinkUNet18, or some layers, in this build beside another, such as an earlier commit's.

Each build runs in a process of its own, and the two take turns.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import layer_cases
import torch
from measure import calibrate, cloud, machine, peak_mebibytes, require_close
from spconv_unet import CLASSES, Ours

import sparseconv as sc

SMALL = 1000  # sites
GROUPS = "memory", "small", "time"
JOBS = [("inference", precision) for precision in ("float32", "bfloat16", "int8")]
JOBS += [("training", precision) for precision in ("float32", "bfloat16")]
TURNS = {  # in each pair of processes. The first of several warms up, and does not count.
    "memory": {"inference": 1, "training": 1},
    "small": {"inference": 60, "training": 20},
    "time": {"inference": 5, "training": 3},
    "layer": {"inference": 4, "training": 4},
}


class Case(NamedTuple):
    group: str  # "small" is the time at a quarter of the width, on the cloud's first sites.
    job: str
    precision: str  # Training in bfloat16 is under autocast.
    cloud: str
    layer: str = ""  # one of `layer_cases.CASES`, for the group "layer"

    @property
    def title(self) -> str:
        if self.layer:
            return f"{self.layer}: {self.precision} {self.job}"
        what = f"A quarter of the width on {SMALL:,} sites" if self.group == "small" else self.group
        return f"{what.capitalize()}: {self.precision} {self.job}"


@lru_cache(1)
def prepared(case: Case) -> tuple[Any, ...]:
    torch.manual_seed(0)
    narrowing, sites = (4, SMALL) if case.group == "small" else (1, None)
    model, coords = Ours(sc.nn.BatchNorm, narrowing), cloud(case.cloud)[:sites]
    features = torch.randn(len(coords), 4)
    # A pass over the whole cloud would leave memory in the pool, so that group takes a part.
    sample = slice(SMALL if case.group == "memory" else None)
    density = calibrate(model, features[sample], coords[sample])
    if case.job == "inference":
        model = sc.fuse(model, precision=case.precision)
    return model, features, coords, density


def seconds(case: Case) -> tuple[float, list[Any]]:
    """The time of one pass on a fresh tensor, and the first of its scores."""
    (model, features, coords, _), training = prepared(case), case.job == "training"
    autocast = torch.autocast("cpu", enabled=training and case.precision == "bfloat16")
    model.zero_grad()
    start = time.perf_counter()
    with torch.set_grad_enabled(training), autocast:
        scores = model(features, coords).float()
    if training:
        torch.nn.functional.cross_entropy(scores, coords[:, 1].long() % CLASSES).backward()
    return time.perf_counter() - start, scores[:50].tolist()


@lru_cache(1)
def prepared_layer(case: Case) -> Any:
    torch.manual_seed(0)
    call = layer_cases.CASES[case.layer](layer_cases.Scene(cloud(case.cloud)))
    if case.precision != "float32":  # An early build has only `fuse`.
        rounded = getattr(sc, "compile", sc.fuse)(call.function.eval(), precision=case.precision)
        call = call._replace(function=rounded)
    return getattr(layer_cases, case.job)(call)


def layer_seconds(case: Case) -> tuple[float, list[Any]]:
    """As `seconds`, for a layer."""
    run, start = prepared_layer(case), time.perf_counter()
    result = run()
    return time.perf_counter() - start, layer_cases.tensors_in(result)[0][:50].tolist()


def mebibytes(case: Case) -> tuple[float, list[Any]]:
    """The rise in resident memory over two passes, and the first of the scores."""
    prepared(case)
    results = []
    peak = peak_mebibytes(lambda: results.extend(seconds(case) for _ in range(2)))
    return peak, results[0][1]


def serve() -> None:
    """Answers each line of JSON, which is a `Case`, with another.

    Memory is measured in a fork, which has an unused heap and need not import torch again. Those
    cases must come first, since OpenMP hangs in the fork of a process that has used it.
    """
    for line in sys.stdin:
        case = Case(*json.loads(line))
        if case.group == "memory":
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                answer = pool.submit(mebibytes, case).result()
        else:
            answer = layer_seconds(case) if case.layer else seconds(case)
        print(json.dumps(answer), flush=True)


def take_turns(case: Case, workers: list[Any], pause: float) -> list[tuple[float, ...]]:
    """Each turn's figures: this build's, and the other's."""
    pairs = []
    for turn in range(TURNS[case.group][case.job]):
        answers = {}
        for worker in workers[:: 1 if turn % 2 else -1]:
            time.sleep(pause)  # The other process's threads are still spinning.
            print(json.dumps(case), file=worker.stdin, flush=True)
            answers[worker] = json.loads(worker.stdout.readline())
        figures, scores = zip(*(answers[worker] for worker in workers), strict=True)
        tolerance = 1e-4 if case.precision == "float32" else 0.1
        require_close(f"{case.title}: scores", *map(torch.tensor, scores), tolerance)
        pairs.append(figures)
    return pairs[1:] or pairs


def compare(cases: list[Case], options: argparse.Namespace) -> dict[Case, list[Any]]:
    """Times come from several pairs of processes, since where its memory lies changes a speed."""
    figures, pipes = defaultdict(list), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    for _ in range(options.processes):
        with (
            subprocess.Popen([sys.executable, __file__, "--serve"], text=True, **pipes) as ours,
            subprocess.Popen([options.python, __file__, "--serve"], text=True, **pipes) as theirs,
        ):
            for case in cases:
                figures[case] += take_turns(case, [ours, theirs], options.pause)
        if not (cases := [case for case in cases if case.group != "memory"]):
            break
    return figures


def cell(case: Case, pairs: list[Any]) -> str:
    """The median ratio of this build's figure to the other's, and their own medians."""
    scale, unit = (1, "MiB") if case.group == "memory" else (1e3, "ms")
    own, others = (scale * statistics.median(side) for side in zip(*pairs, strict=True))
    return f"{statistics.median(a / b for a, b in pairs):.3f} ({own:.1f} / {others:.1f} {unit})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter that has the other build")
    parser.add_argument("clouds", nargs="*", default=["sweep", "indoor", "aerial"])
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--processes", type=int, default=2, help="pairs of them, for each time")
    parser.add_argument("--pause", type=float, default=0.01, help="seconds before each turn")
    parser.add_argument("--brief", action="store_true", help="only float32 times on whole clouds")
    parser.add_argument("--layers", nargs="+", help="times these of layer_cases.py instead")
    parser.add_argument("--precision", help="with --layers, times only inference, in this")
    options = parser.parse_args()
    rows = [
        [Case(group, job, precision, name) for name in options.clouds]
        for group in GROUPS
        if group in (["time"] if options.brief else options.only)
        for job, precision in JOBS
        if precision == "float32" or not (options.brief or group == "small")
    ]
    if options.layers:
        jobs = ["inference"] if options.precision else ["inference", "training"]
        rows = [
            [
                Case("layer", job, options.precision or "float32", name, layer)
                for name in options.clouds
            ]
            for layer in options.layers
            for job in jobs
        ]
    figures = compare([case for row in rows for case in row], options)
    print(f"{machine()}. This build over the other.\n")
    print(f"| | {' | '.join(options.clouds)} |\n{'|---' * (1 + len(options.clouds))}|")
    if not options.layers:
        densities = (prepared(Case("time", *JOBS[0], name))[3] for name in options.clouds)
        print(f"| Density of the activations | {' | '.join(f'{x:.2f}' for x in densities)} |")
    for row in rows:
        print(f"| {row[0].title} | {' | '.join(cell(case, figures[case]) for case in row)} |")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
