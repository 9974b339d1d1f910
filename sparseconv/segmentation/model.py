"""The network that labels points, and the folder that stores it."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from .. import checks, nn, ops
from ..functional import voxelize
from ..io.files import replacing
from ..models import UNet
from .classes import Class, check_classes
from .scene import FEATURES

FORMAT_VERSION = 1
SETTINGS, WEIGHTS = "settings.json", "weights.safetensors"
_MAX_LEVELS = 16


class Segmenter(torch.nn.Module):
    """A U-Net over the voxels, then a small head over each point, so a voxel's points can differ.

    Args:
        channels: the U-Net's width at each level, finest first.
    """

    def __init__(
        self,
        classes: Sequence[Class],
        voxel_size: float,
        channels: Sequence[int] = (16, 32, 48, 64, 96),
    ) -> None:
        super().__init__()
        check_classes(classes)
        if not isinstance(voxel_size, (int, float)) or not 0 < voxel_size < math.inf:
            raise ValueError(f"the voxel size must be a positive length, but is {voxel_size!r}")
        checks.integer("the number of levels", len(channels), 1, _MAX_LEVELS)
        self.classes, self.voxel_size, self.channels = list(classes), voxel_size, list(channels)
        inputs, hidden = FEATURES + 1, 32
        self.unet = UNet(inputs, hidden, stem_channels=channels[0], down_channels=channels[1:])
        self.detail = torch.nn.Linear(inputs, hidden, bias=False)
        self.head = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(hidden, len(classes)))

    def forward(self, points: Tensor, features: Tensor, batch: Tensor | None = None) -> Tensor:
        """Class scores for `points`, which are in voxel units."""
        height_in_voxel = points[:, 2:] - (points[:, 2:] + 1e-6).floor()
        inputs = torch.cat([features, 2 * height_in_voxel.float() - 1], 1)
        voxels, index = voxelize(points, inputs, 1.0, batch=batch)
        context = ops.take_rows(self.unet(voxels).features, index)
        return self.head(context + self.detail(inputs - voxels.features[index]))


def holds_model(folder: Path) -> bool:
    return (folder / SETTINGS).exists() or (folder / WEIGHTS).exists()


def save(model: Segmenter, folder: Path) -> None:
    settings = {
        "format_version": FORMAT_VERSION,
        "classes": [known._asdict() for known in model.classes],
        "voxel_size": model.voxel_size,
        "channels": model.channels,
    }
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / SETTINGS) as text, replacing(folder / WEIGHTS) as weights:
        text.write_text(json.dumps(settings, indent=2) + "\n")
        weights.write_bytes(safetensors.torch.save(model.state_dict()))


def load(folder: Path) -> Segmenter:
    for name in (SETTINGS, WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} is not a model folder: it has no {name}")
    try:
        settings = json.loads((folder / SETTINGS).read_bytes())
        if checks.integer("format_version", settings["format_version"]) != FORMAT_VERSION:
            raise ValueError(
                f"its format_version is {settings['format_version']!r} and this release reads "
                f"{FORMAT_VERSION}; upgrade sparseconv"
            )
        classes = [Class(entry["name"], tuple(entry["codes"])) for entry in settings["classes"]]
        with torch.device("meta"):  # Nothing is allocated until the weights prove to fit.
            model = Segmenter(classes, settings["voxel_size"], settings["channels"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot use {folder / SETTINGS}: {problem}") from error

    try:
        weights = safetensors.torch.load_file(folder / WEIGHTS)
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot read {folder / WEIGHTS}: {error}") from error
    if _layout(weights) != _layout(model.state_dict()):
        raise ValueError(f"{folder / WEIGHTS} is not for the network that {SETTINGS} describes")
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _layout(state: dict[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (value.shape, value.dtype) for name, value in state.items()}
