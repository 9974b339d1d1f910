"""The `sparseconv` command."""

import argparse
import dataclasses
import gc
import math
import platform
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

import torch

from .. import __version__, selfcheck, system
from ..backends import cpu
from ..backends.precision import EXACT, PRECISIONS
from ..io.files import destination
from ..segmentation import Class, Settings
from ..segmentation.data import samples
from ..segmentation.data.units import parse_crs, parse_units
from ..segmentation.prediction.inference import MAX_VOTES
from ..segmentation.training.settings import COLUMNS, CRS_HELP, UNITS
from . import console, convert, download, evaluate, predict, train, view

_DEFAULT = "(default: %(default)s)"
_AS_EXACT = "multiplied as float32, since this SIMD level has nothing quicker"
_FILES: dict[str, Any] = {"type": Path, "metavar": "FILE_OR_FOLDER"}
_METAVARS = {int: "N", float: "X", str: "NAME", Class: "NAME=CODE,CODE"}
_OWN_METAVARS = {"init": "MODEL", "any_of": "[FILES:]CODE=NAME,NAME"}


def _codes(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if words and all(word.isdecimal() and len(word) < 10 for word in words):
        return [int(word) for word in words]
    raise argparse.ArgumentTypeError(f"must be class codes, as in 2,9,17, but is {text!r}")


_CODES: dict[str, Any] = {"type": _codes, "action": "extend", "metavar": "CODE,CODE"}


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # This process is ours.
        gc.freeze()  # Collecting its modules would only take time.
        console.escape_missing_letters()
    options = vars(_parser().parse_args(arguments))
    run = options.pop("run")
    for name, value in options.items():
        if isinstance(value, list) and all(isinstance(item, Path) for item in value):
            options[name] = [path for item in value for path in system.expanded(item)]
    if options.get("out") is not None:
        options["out"] = destination(options["out"])
    try:
        with console.naming_flags():
            return 1 if run(**options) else 0
    except (OSError, ValueError, ImportError, torch.OutOfMemoryError) as error:
        console.complain(error)
        return 1
    except KeyboardInterrupt:
        advice = "; add --resume to go on" if run is train.train else ""
        print(f"sparseconv: interrupted{advice}", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparseconv",
        description="Label point clouds with a sparse U-Net.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"sparseconv {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., Any], summary: str) -> argparse.ArgumentParser:
        name = run.__name__.lstrip("_")
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        return sub

    _add_train(command(train.train, "train a model on labelled files"))
    _add_predict(command(predict.predict, "write files again with predicted classes"))
    _add_evaluate(command(evaluate.evaluate, "score a model, or labelled files against references"))
    _add_view(command(view.view, "draw a file, or its errors, from above and in section"))
    _add_convert(command(convert.convert, "write files in another format"))

    fetch = command(download.download, "fetch IGN's sample lidar, 3.7 MB")
    fetch.add_argument("--out", type=Path, default="lidar", metavar="DIR", help=_DEFAULT)
    fetch.add_argument("--address", default=samples.ADDRESS, metavar="URL", help=_DEFAULT)
    _add_overwrite(fetch, "other files")

    demo = command(train.demo, "train and score a model on a synthetic survey")
    _add_settings(demo, ["minutes", "steps"], minutes=1)
    demo.add_argument(
        "--out", type=Path, default="sparseconv-demo.png", metavar="PNG", help=_DEFAULT
    )

    _add_device(command(_check, "compare a device's results with the reference, and time it"))
    command(_info, "print versions, SIMD level, threads and devices")
    return parser


def _add_train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="*", **_FILES)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the model's folder")
    summary = "labelled files to score the model on; they are not trained on"
    parser.add_argument("--val", nargs="+", action="extend", default=[], help=summary, **_FILES)
    parser.add_argument(
        "--config", type=Path, metavar="TOML", help="settings, which flags override"
    )
    _add_device(parser)
    parser.add_argument("--resume", action="store_true", help="go on with an interrupted run")
    parser.add_argument(
        "--checkpoint-seconds", type=_positive, default=30, metavar="X", help=_DEFAULT
    )
    _add_recursive(parser)
    _add_overwrite(parser, "a model")
    _add_settings(parser, [spec.name for spec in dataclasses.fields(Settings)])


def _add_predict(parser: argparse.ArgumentParser) -> None:
    _add_model_and_files(parser)
    parser.add_argument("--out", required=True, help="a file, or a folder", **_FILES)
    parser.add_argument("--confidence", action="store_true", help="add each class's probability")
    summary = "write that probability in this field (default: confidence)"
    parser.add_argument("--probability-field", metavar="NAME", help=summary)
    parser.add_argument("--keep", default=[], help="codes to leave as they are", **_CODES)
    parser.add_argument("--only", help="the only codes to replace", **_CODES)
    summary = "also replace codes that the model cannot write, as 0 and 1 always are"
    parser.add_argument("--replace-unknown", action="store_true", help=summary)
    summary = "give isolated low points the code 7, and isolated high ones 18"
    parser.add_argument("--mark-noise", action="store_true", help=summary)
    summary = "add the field HeightAboveGround, in z's unit"
    parser.add_argument("--height-above-ground", action="store_true", help=summary)
    summary = "the metres at which codes 4 and 5 begin (default for aerial: 0.5,2)"
    parser.add_argument("--vegetation-heights", type=_heights, metavar="X,X", help=summary)
    _add_overwrite(parser, "files")


def _add_evaluate(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s MODEL FILE_OR_FOLDER ... [options]\n"
        "       %(prog)s [MODEL] FILE_OR_FOLDER ... --reference FILE_OR_FOLDER ... [options]"
    )
    _add_model_and_files(parser).required = False  # With --reference, one path may be all.
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    summary = "the true labels of the same points, in files of the same names; no model is run"
    parser.add_argument("--reference", nargs="+", action="extend", help=summary, **_FILES)
    summary = "a code that may be any of some classes, as in train; repeat for each"
    meaning = _OWN_METAVARS["any_of"]
    parser.add_argument("--any-of", action="append", default=[], metavar=meaning, help=summary)
    _add_truth(parser)


def _add_view(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, metavar="PNG", help="(default: the file's name, here)")
    where.add_argument("--window", action="store_true", help="open Open3D's window instead")
    summary = "the true labels of the same points: draws truth, prediction and errors"
    parser.add_argument("--reference", type=Path, metavar="FILE", help=summary)
    _add_truth(parser)
    parser.add_argument("--model", type=Path, metavar="MODEL", help="use this model's classes")
    summary = "the ends of the cross-section (default: along x, through the most errors)"
    parser.add_argument("--section", type=_line, metavar="X,Y,X,Y", help=summary)
    _add_reading(parser)
    _add_overwrite(parser, "a picture")


def _add_truth(parser: argparse.ArgumentParser) -> None:
    summary = "the field of the true codes, if it is unusual"
    parser.add_argument("--reference-field", metavar="NAME", help=summary)
    summary = "a class and its codes; repeat for each (default: each code found)"
    parser.add_argument("--classes", action="append", metavar=_METAVARS[Class], help=summary)
    parser.add_argument("--config", type=Path, metavar="TOML", help="use this file's classes")


def _add_convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", **_FILES)
    parser.add_argument("--out", required=True, help="a file, or a folder", **_FILES)
    parser.add_argument("--to", metavar="SUFFIX", help="the format for a folder, such as copc.laz")
    _add_columns(parser)
    summary = "the coordinate system of files that record none, such as EPSG:2154"
    parser.add_argument("--crs", metavar="NAME", help=summary)
    summary = "fields to leave out"
    parser.add_argument("--drop", type=_names, default=[], metavar="NAME,NAME", help=summary)
    _add_recursive(parser)
    _add_overwrite(parser, "files")


def _add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--columns", type=_names, metavar="NAME,NAME", help=COLUMNS)


def _add_recursive(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--recursive", action="store_true", help="take subfolders too")


def _add_settings(parser: argparse.ArgumentParser, names: list[str], **defaults: float) -> None:
    """A flag that is not given is left out, so that a file or a checkpoint can give the setting."""
    settings = parser.add_argument_group("settings")
    duration = settings.add_mutually_exclusive_group()
    for spec in [spec for spec in dataclasses.fields(Settings) if spec.name in names]:
        kind, summary = spec.metadata["kind"], spec.metadata["summary"]
        if spec.default not in (None, ()):
            summary += f" (default: {defaults.get(spec.name, spec.default)})"
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind is Class:
            options = {"action": "append", "metavar": _METAVARS[kind]}
        elif kind is not bool:
            options = {"type": kind, "metavar": _OWN_METAVARS.get(spec.name, _METAVARS[kind])}
            options |= {"nargs": "*", "action": "extend"} if spec.metadata["many"] else {}
        options = {"exclude": _CODES, "columns": {"type": _names, "metavar": "NAME,NAME"}}.get(
            spec.name, options
        )
        group = duration if spec.name in ("minutes", "steps") else settings
        flag = f"--{spec.name.replace('_', '-')}"
        group.add_argument(flag, default=argparse.SUPPRESS, help=summary, **options)


def _add_model_and_files(parser: argparse.ArgumentParser) -> argparse.Action:
    """Returns the argument of the files."""
    summary = "aerial, which is ready to use, or a folder that train wrote"
    parser.add_argument("model", type=Path, metavar="MODEL", help=summary)
    inputs = parser.add_argument("inputs", nargs="+", **_FILES)
    summary = f"rotations to average over: slower, and a little better {_DEFAULT}"
    parser.add_argument("--votes", type=_votes, default=1, metavar="N", help=summary)
    summary = (
        f"what the network multiplies in: lower may be quicker, and change a few labels {_DEFAULT}"
    )
    parser.add_argument("--precision", choices=PRECISIONS, default=EXACT, help=summary)
    summary = "codes of points to hide from the model, and to leave as they are"
    parser.add_argument("--exclude", default=[], help=summary, **_CODES)
    summary = "take each file alone, with no buffer from those that adjoin it"
    buffers = parser.add_mutually_exclusive_group()
    buffers.add_argument("--no-neighbours", dest="neighbours", action="store_false", help=summary)
    summary = "take the files for parts of one cloud, even where they look like separate surveys"
    buffers.add_argument("--one-survey", action="store_true", help=summary)
    _add_reading(parser)
    _add_recursive(parser)
    _add_device(parser)
    return inputs


def _add_reading(parser: argparse.ArgumentParser) -> None:
    summary = "the field of codes, if it is unusual"
    parser.add_argument("--label-field", metavar="NAME", help=summary)
    parser.add_argument("--units", type=_checked_by(parse_units), metavar="NAME", help=UNITS)
    parser.add_argument("--crs", type=_checked_by(parse_crs), metavar="NAME", help=CRS_HELP)
    _add_columns(parser)


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def _add_overwrite(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--overwrite", action="store_true", help=f"replace {what} already there")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split("," if "," in text else None)]


def _checked_by(parse: Callable[[str], object]) -> Callable[[str], str]:
    def checked(text: str) -> str:
        try:
            parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return checked


def _line(text: str) -> list[float]:
    with suppress(ValueError):
        ends = [float(number) for number in _names(text)]
        if len(ends) == 4 and all(map(math.isfinite, ends)) and ends[:2] != ends[2:]:
            return ends
    raise argparse.ArgumentTypeError(f"must be two places, as in 0,50,100,50, but is {text!r}")


def _heights(text: str) -> list[float]:
    with suppress(ValueError):
        low, high = map(float, _names(text))
        return [low, high]
    raise argparse.ArgumentTypeError(f"must be two heights, as in 0.5,2, but is {text!r}")


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number such as 0.5, but is {text!r}")


def _votes(text: str) -> int:
    if text.isdecimal() and 1 <= int(text) <= MAX_VOTES:
        return int(text)
    raise argparse.ArgumentTypeError(
        f"must be a whole number from 1 to {MAX_VOTES}, but is {text!r}"
    )


def _check(device: str | None) -> bool:
    """Prints a report, and returns whether anything was wrong."""
    chosen, start, wrong = console.chosen_device(device), time.perf_counter(), 0
    _info()
    print(f"\nOn {chosen}, each result's difference from the reference's, and its limit:")
    for line in selfcheck.report(chosen):
        print(line, flush=True)
        wrong += isinstance(line, selfcheck.Outcome) and not line.passed
    verdict = f"{wrong} wrong: do not rely on this device" if wrong else "All right"
    print(f"\n{verdict}. This took {time.perf_counter() - start:.0f} s.")
    return wrong > 0


def _info() -> None:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    devices = [f"cuda:{index} ({name})" for index, name in enumerate(gpus)]
    packages = ["torch", "numpy", "laspy"]
    if gpus:
        for_gpus = "triton", "triton-windows", "cuda-bindings"
        packages += [name for name in for_gpus if any(distributions(name=name))]
    if torch.backends.mps.is_available():
        devices.append("mps (plain-torch reference)")
    rows = {
        "sparseconv": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{package: version(package) for package in packages},
        "SIMD": f"{cpu.SIMD} (this processor runs {', '.join(cpu.SIMD_LEVELS)})",
        **{name: cpu.narrow_instruction(name) or _AS_EXACT for name in PRECISIONS[1:]},
        "threads": f"{torch.get_num_threads()} ({'OpenMP' if cpu.OPENMP else 'no OpenMP'})",
        "devices": ", ".join(["cpu", *devices]),
    }
    for name, value in rows.items():
        print(f"{name:<{max(12, 1 + len(name))}}{value}")
