"""The folder that stores a model: JSON and safetensors, so that loading it runs no code."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .. import checks
from ..io.files import destination, replacing
from ..io.formats import explained
from .classes import Class
from .model import ATTRIBUTES, AerialSegmenter, FirstSegmenter, MetricSegmenter, Segmenter

SETTINGS, WEIGHTS, CHECKPOINT = "settings.json", "weights.safetensors", "checkpoint.safetensors"
READY = {"aerial": Path(__file__).with_name("ready") / "aerial"}  # the models that come with it
_UNIT = "metre"
_KINDS = FirstSegmenter, Segmenter, MetricSegmenter, AerialSegmenter
_VERSIONS = {kind.format_version: kind for kind in _KINDS}


def holds_model(folder: Path) -> bool:
    return (folder / SETTINGS).exists() or (folder / WEIGHTS).exists()


def is_ready(model: str | os.PathLike[str]) -> bool:
    """Whether it means a model that comes with the package."""
    return os.fspath(model) in READY and not _is_users(Path(model))


def beside(file: Path, model: str) -> str:
    """The model that a file names: a path from that file's folder, or a ready model."""
    folder = file.parent / model
    return model if model in READY and not _is_users(folder) else str(folder)


def _is_users(folder: Path) -> bool:
    """Whether it has a model or an unfinished run, which a ready model must not stand in for."""
    return holds_model(folder) or (folder / CHECKPOINT).exists()


def save(model: Segmenter, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    folder = destination(folder)
    if holds_model(folder) and not overwrite:
        raise FileExistsError(f"{folder} already holds a model; pass overwrite=True to replace it")
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / SETTINGS) as text, replacing(folder / WEIGHTS) as weights:
        text.write_bytes(json.dumps(blueprint(model), indent=2).encode() + b"\n")
        weights.write_bytes(safetensors.torch.save(model.state_dict()))


def load(folder: str | os.PathLike[str]) -> Segmenter:
    """A model of any format version, on the CPU and ready to predict.

    Args:
        folder: or "aerial" for the ready model, unless a folder of that name holds one.
    """
    folder = READY[os.fspath(folder)] if is_ready(folder) else Path(folder)
    for name in (SETTINGS, WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} is not a model folder: it has no {name}")
    with explained(f"cannot use {folder / SETTINGS}"):
        model = from_blueprint(json.loads((folder / SETTINGS).read_bytes()))
    try:  # Read and not mapped, so that the file can be replaced while the model is in use.
        weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot read {folder / WEIGHTS}: {error}") from error
    weights = {name: w.float() if w.dtype == torch.half else w for name, w in weights.items()}
    if _layout(weights) != _layout(model.state_dict()):
        raise ValueError(f"{folder / WEIGHTS} is not for the network that {SETTINGS} describes")
    if broken := [name for name, values in weights.items() if not values.isfinite().all()]:
        raise ValueError(f"{folder / WEIGHTS} is damaged: {broken[0]} holds NaN or infinity")
    model.load_state_dict(weights, assign=True)
    return model.eval()


def blueprint(model: Segmenter) -> dict[str, Any]:
    plan: dict[str, Any] = {
        "format_version": model.format_version,
        "classes": [known._asdict() for known in model.classes],
        "voxel_size": model.voxel_size,
        "channels": model.channels,
        "attributes": model.attributes,
    }
    if isinstance(model, MetricSegmenter):
        plan |= {"unit": _UNIT, "ranges": model.ranges, "density": model.density}
    return plan


def from_blueprint(plan: Mapping[str, Any]) -> Segmenter:
    """On the meta device, so that nothing is allocated until the weights prove to fit."""
    version = checks.integer("format_version", _entry(plan, "format_version"))
    if version not in _VERSIONS:
        raise ValueError(
            f"its format_version is {version} and this release reads up to {max(_VERSIONS)}; "
            "upgrade sparseconv"
        )
    classes = [
        Class(_entry(known, "name"), _listed(known, "codes")) for known in _listed(plan, "classes")
    ]
    attributes = ATTRIBUTES if version == 1 else _listed(plan, "attributes")
    channels = [checks.integer("channels", width) for width in _listed(plan, "channels")]
    size = _entry(plan, "voxel_size")
    if isinstance(size, bool) or (isinstance(size, int) and size > sys.float_info.max):
        raise ValueError(f"the voxel size must be a positive length, but is {size!r}")
    learnt = []
    if issubclass(_VERSIONS[version], MetricSegmenter):
        learnt = [_entry(plan, "ranges"), _entry(plan, "density")]
        if _entry(plan, "unit") != _UNIT or not isinstance(learnt[0], Mapping):
            raise ValueError(f"its unit must be {_UNIT!r}, and its ranges a table")
    with torch.device("meta"):
        return _VERSIONS[version](classes, size, channels, attributes, *learnt)


def _entry(table: Any, key: str) -> Any:
    if not isinstance(table, Mapping) or key not in table:
        raise ValueError(f"it has no {key!r}")
    return table[key]


def _listed(table: Any, key: str) -> tuple[Any, ...]:
    if not isinstance(values := _entry(table, key), (list, tuple)):
        raise ValueError(f"{key} must be a list, but is {values!r}")
    return tuple(values)


def _layout(state: dict[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (value.shape, value.dtype) for name, value in state.items()}
