"""Pictures of labelled points."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

_COLOURS = np.array(["#c9b892", "#2a8c5a", "#c8452d", "#2456c4"])


def save_comparison(
    path: Path,
    title: str,
    points: NDArray[np.float64],
    panels: Mapping[str, NDArray[np.int64]],
    names: Sequence[str],
) -> None:
    """The same oblique view of up to four classes, once for each set of labels."""
    x, y, z = (points - points.mean(0)).T
    across, away = 0.94 * x - 0.34 * y, 0.34 * x + 0.94 * y
    up, back_to_front = 0.5 * away + 0.87 * z, np.argsort(0.5 * z - 0.87 * away)
    figure = Figure(figsize=(6 * len(panels), 4), dpi=110, layout="constrained")
    for position, (name, labels) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), position, aspect="equal", title=name)
        colours = _COLOURS[labels[back_to_front]].tolist()
        axes.scatter(across[back_to_front], up[back_to_front], 1.5, colours, linewidths=0)
        axes.set_axis_off()
    key = [Patch(color=colour, label=name) for colour, name in zip(_COLOURS, names, strict=False)]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    figure.suptitle(title)
    figure.savefig(path)
