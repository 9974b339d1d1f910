"""The `sparseconv` command."""

import argparse
import math
import platform
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from . import __version__
from .backends import cpu
from .segmentation import commands


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        options.pop("run")(**options)
    except (OSError, ValueError) as error:
        print(f"sparseconv: error: {commands.printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("sparseconv: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparseconv",
        description="Label lidar surveys with a sparse U-Net.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"sparseconv {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        return sub

    train = command("train", commands.train_command, "train a model on labelled LAS or LAZ files")
    train.add_argument("inputs", nargs="+", type=Path, metavar="FILE_OR_FOLDER")
    train.add_argument(
        "--val",
        nargs="+",
        action="extend",
        default=[],
        type=Path,
        metavar="FILE_OR_FOLDER",
        help="labelled files to score the model on; they are not trained on",
    )
    train.add_argument(
        "--classes",
        action="append",
        default=[],
        metavar="NAME=CODE,CODE",
        help="a class and its classification codes; repeat for each (default: each code found)",
    )
    train.add_argument(
        "--voxel-size",
        type=_positive,
        default=0.33,
        metavar="M",
        help="in the files' unit of length (default: %(default)s)",
    )
    _add_duration(train, minutes=10)
    train.add_argument("--seed", type=_whole(0), default=0, help="(default: %(default)s)")
    train.add_argument("--out", required=True, type=Path, metavar="DIR", help="the model's folder")
    train.add_argument("--overwrite", action="store_true", help="replace a model already there")

    predict = command("predict", commands.predict_command, "write files again with new classes")
    predict.add_argument("model", type=Path, metavar="DIR", help="a folder that train wrote")
    predict.add_argument("input", type=Path, metavar="INPUT", help="a LAS or LAZ file, or a folder")
    predict.add_argument(
        "--out", required=True, type=Path, metavar="OUTPUT", help="a LAS or LAZ file, or a folder"
    )
    predict.add_argument("--overwrite", action="store_true", help="replace files already there")

    demo = command("demo", commands.demo_command, "train and score a model on a synthetic survey")
    _add_duration(demo, minutes=1)
    demo.add_argument(
        "--out",
        type=Path,
        default="sparseconv-demo.png",
        metavar="PNG",
        help="the picture to write (default: %(default)s)",
    )

    command("info", _info, "print versions, SIMD level, threads and devices")
    return parser


def _add_duration(parser: argparse.ArgumentParser, minutes: float) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--minutes",
        type=_positive,
        default=minutes,
        metavar="M",
        help="how long to train (default: %(default)s)",
    )
    group.add_argument("--steps", type=_whole(1), metavar="N", help="or how many steps, repeatably")


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number such as 0.5, but is {text!r}")


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.isdecimal() and least <= int(text) < 2**63:
            return int(text)
        raise argparse.ArgumentTypeError(f"must be a whole number from {least}, but is {text!r}")

    return parse


def _info() -> None:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    devices = [f"cuda:{index} ({name})" for index, name in enumerate(gpus)]
    if torch.backends.mps.is_available():
        devices.append("mps (plain-torch reference)")
    rows = {
        "sparseconv": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{package: version(package) for package in ("torch", "numpy", "laspy")},
        "SIMD": f"{cpu.SIMD} (this processor runs {', '.join(cpu.SIMD_LEVELS)})",
        "threads": f"{torch.get_num_threads()} ({'OpenMP' if cpu.OPENMP else 'no OpenMP'})",
        "devices": ", ".join(["cpu", *devices]),
    }
    for name, value in rows.items():
        print(f"{name:<12}{value}")
