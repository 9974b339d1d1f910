"""Pictures of labelled points, and of a run's progress."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from ..io.files import replacing
from .training import Step

_LITERAL: Any = {"text.parse_math": False, "text.usetex": False}  # Names are users' text.
_BY_NAME = {
    "ground": "#c9b892",
    "vegetation": "#2a8c5a",
    "low vegetation": "#a5cf7a",
    "medium vegetation": "#62b068",
    "high vegetation": "#2a8c5a",
    "building": "#c8452d",
    "water": "#58b4e0",
}
_OTHERS = ["#2456c4", "#e08a1e", "#8e4bb0", "#17a8a8", "#e377c2", "#7a5230", "#b5b522", "#444444"]


def palette(names: Sequence[str]) -> NDArray[np.float64]:
    """An RGB row for each class, and a last, grey one for points in no class."""
    spare = [*_OTHERS, *colormaps["turbo"](np.arange(len(names)) * 0.618 % 1)][::-1]
    chosen = [_BY_NAME.get(name) or spare.pop() for name in names]
    return np.array([colors.to_rgb(colour) for colour in [*chosen, "#bbbbbb"]])


def by_height(points: NDArray[np.float64]) -> NDArray[np.float64]:
    return colormaps["viridis"](colors.Normalize()(points[:, 2]))[:, :3]


@rc_context(_LITERAL)
def save_comparison(
    path: Path,
    title: str,
    points: NDArray[np.float64],
    panels: Mapping[str, NDArray[np.int64]],
    names: Sequence[str],
) -> None:
    """The same oblique view, once for each set of labels."""
    x, y, z = (points - points.mean(0)).T
    across, away = 0.94 * x - 0.34 * y, 0.34 * x + 0.94 * y
    figure = Figure(figsize=(6 * len(panels), 4), dpi=110, layout="constrained")
    for position, (name, labels) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), position, aspect="equal", title=name)
        _draw(axes, across, 0.5 * away + 0.87 * z, 0.5 * z - 0.87 * away, palette(names)[labels])
        axes.set_axis_off()
    _finish(figure, path, title, names)


@rc_context(_LITERAL)
def save_views(
    path: Path,
    title: str,
    points: NDArray[np.float64],
    labels: NDArray[np.int64] | None,
    names: Sequence[str],
) -> None:
    """From above and from the side. Without labels, colour is height."""
    x, y, z = points.T
    paint = by_height(points) if labels is None else palette(names)[labels]
    heights = (np.ptp(points, axis=0)[1:] / (np.ptp(x) or 1)).clip(0.15, 1.1)
    figure = Figure(figsize=(9, 8 * heights.sum() + 2), dpi=110, layout="constrained")
    top, side = figure.subplots(2, height_ratios=heights)
    for axes, name, up, nearness, axis in ((top, "Top", y, z, "y"), (side, "Side", z, -y, "z")):
        dots = _draw(axes, x, up, nearness, paint)
        axes.set(aspect="equal", title=name, xlabel="x", ylabel=axis)
        axes.ticklabel_format(useOffset=False, style="plain")
    if labels is None:
        dots.set_clim(z.min(), z.max())
        figure.colorbar(dots, ax=[top, side], label="z", shrink=0.6)
    _finish(figure, path, title, names, labels is not None and bool((labels < 0).any()))


def save_curves(path: Path, history: Sequence[Step]) -> None:
    figure, table = Figure(figsize=(12, 3.2), dpi=100, layout="constrained"), np.array(history)
    runs = np.array_split(table, min(len(table), 100))
    means = dict(zip(Step._fields, np.array([run.mean(0) for run in runs]).T, strict=True))
    for axes, name in zip(
        figure.subplots(1, 3), ("loss", "accuracy", "learning_rate"), strict=True
    ):
        axes.plot(means["step"], means[name], marker=".", markersize=3)
        axes.set(title=name.replace("_", " ").capitalize(), xlabel="step")
    _finish(figure, path, "On the training crops", [])


def _draw(axes: Any, across: Any, up: Any, nearness: Any, paint: NDArray[np.float64]) -> Any:
    order, size = np.argsort(nearness), float(np.clip(3e5 / len(paint), 1, 20))
    return axes.scatter(across[order], up[order], size, paint[order], linewidths=0)


def _finish(
    figure: Figure, path: Path, title: str, names: Sequence[str], unlabelled: bool = False
) -> None:
    if entries := [*names, *["no class"] * unlabelled]:
        key = [Patch(color=colour) for colour in palette(names)[: len(entries)]]
        legend = figure.legend(
            key, ["-"] * len(key), loc="outside lower center", ncols=min(len(key), 5), frameon=False
        )
        for text, name in zip(legend.get_texts(), entries, strict=True):
            text.set_text(name)  # Given to `legend`, a name that starts with _ might be dropped.
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        figure.savefig(partial, format="png")
