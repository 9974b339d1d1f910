"""Plots of labelled points, and of a run's progress."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, colors, rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from ...io.files import making, replacing
from ..training.loop import Step, Validation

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
_WRONG, _RIGHT = "#d0008f", "#dddddd"
_SECTION_AXES = "distance", "z"


class Section(NamedTuple):
    """A thin slab. Here and beside it, `labels` has a column of true and one of given classes."""

    line: NDArray[np.float64]  # x and y of each end
    points: NDArray[np.float64]  # along the line, across it, and up
    labels: NDArray[np.int64]


def palette(names: Sequence[str]) -> NDArray[np.float64]:
    """An RGB row for each class, and a last, grey one for points in no class."""
    spare = [*_OTHERS, *colormaps["turbo"](np.arange(len(names)) * 0.618 % 1)][::-1]
    chosen = [_BY_NAME.get(name) or spare.pop() for name in names]
    return np.array([colors.to_rgb(colour) for colour in [*chosen, "#bbbbbb"]])


def by_height(
    points: NDArray[np.float64], scale: NDArray[np.float64] | None = None
) -> NDArray[np.float64]:
    """The colours span the heights in `scale`, or else those of the points."""
    scale = points[:, 2] if scale is None else scale
    return colormaps["viridis"](colors.Normalize(scale.min(), scale.max())(points[:, 2]))[:, :3]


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
    labels: NDArray[np.int64],
    section: Section,
    names: Sequence[str],
) -> None:
    """From above, from the side and in section. Without classes, colour is height."""
    (x, y, z), (along, across, up) = points.T, section.points.T
    paint, cut = by_height(points), by_height(section.points, z)
    if names:
        paint, cut = (palette(names)[each[:, 1]] for each in (labels, section.labels))
    heights = [_shape(x, y), _shape(x, z), _shape(along, up)]
    figure = Figure(figsize=(9, 8 * sum(heights) + 3), dpi=110, layout="constrained")
    top, side, slab = figure.subplots(3, height_ratios=heights)
    dots = _chart(top, "Top", ("x", "y"), x, y, z, paint)
    _chart(side, "Side", ("x", "z"), x, z, -y, paint)
    _chart(slab, "Section, on the dashed line", _SECTION_AXES, along, up, -across, cut)
    top.plot(*section.line.T, "k--", linewidth=0.8)
    if not names:
        dots.set_clim(z.min(), z.max())
        figure.colorbar(dots, ax=[top, side, slab], label="z", shrink=0.6)
    _finish(figure, path, title, names, bool(names and (labels[:, 1] < 0).any()))


@rc_context(_LITERAL)
def save_errors(
    path: Path,
    title: str,
    points: NDArray[np.float64],
    labels: NDArray[np.int64],
    section: Section,
    names: Sequence[str],
) -> None:
    """Truth, prediction and errors: side by side from above, then each in section."""
    (x, y, z), (along, across, up) = points.T, section.points.T
    heights = [_shape(x, y), *[3 * min(_shape(along, up), 0.3)] * 3]
    figure = Figure(figsize=(15, 4.6 * sum(heights) + 4), dpi=110, layout="constrained")
    cells = figure.add_gridspec(4, 3, height_ratios=heights)
    panels = zip(_panels(labels, names), _panels(section.labels, names), strict=True)
    for at, ((name, paint, in_front), (cut_name, cut, cut_in_front)) in enumerate(panels):
        top, slab = figure.add_subplot(cells[0, at]), figure.add_subplot(cells[at + 1, :])
        _chart(top, name, ("x", "y"), x, y, z + in_front * (np.ptp(z) + 1), paint)
        top.plot(*section.line.T, "k--", linewidth=0.8)
        nearness = cut_in_front * (np.ptp(across) + 1) - across
        _chart(slab, f"{cut_name}, on the dashed line", _SECTION_AXES, along, up, nearness, cut)
    _finish(figure, path, title, names, bool((labels < 0).any()))


def save_curves(path: Path, history: Sequence[Step], validations: Sequence[Validation]) -> None:
    runs = np.array_split(np.array(history), min(len(history), 100))
    means = dict(zip(Step._fields, np.array([run.mean(0) for run in runs]).T, strict=True))
    scores = dict(zip(Validation._fields, np.array(validations).T, strict=False))
    titles = {
        "loss": "Loss",
        "accuracy": "Accuracy",
        "mean_iou": "Mean IoU",
        "learning_rate": "Learning rate",
    }
    names = [name for name in titles if name in means | scores]
    figure = Figure(figsize=(4 * len(names), 3.2), dpi=100, layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
        for table, colour, label in (means, "C0", "training crops"), (scores, "C1", "--val files"):
            if name in table:
                axes.plot(table["step"], table[name], ".-", color=colour, markersize=3, label=label)
        axes.set(title=titles[name], xlabel="step")
        if name in scores:
            axes.legend()
    _finish(figure, path, "Training" if validations else "On the training crops", [])


def _panels(labels: NDArray[np.int64], names: Sequence[str]) -> Iterator[tuple[str, Any, Any]]:
    """Each one's title, its colours, and the points to draw over the others."""
    truth, given = labels.T
    yield "Truth", palette(names)[truth], False
    yield "Prediction", palette(names)[given], False
    is_wrong = (truth != given) & (truth >= 0)
    paint = np.where(is_wrong[:, None], colors.to_rgb(_WRONG), colors.to_rgb(_RIGHT))
    yield f"Errors: {is_wrong.sum() / max((truth >= 0).sum(), 1):.1%}", paint, is_wrong


def _shape(across: NDArray[np.float64], up: NDArray[np.float64]) -> float:
    """A panel's height over its width."""
    return float(np.clip(np.ptp(up) / (np.ptp(across) or 1), 0.15, 1.1))


def _chart(axes: Any, title: str, names: tuple[str, str], *dots: Any) -> Any:
    axes.set(aspect="equal", title=title, xlabel=names[0], ylabel=names[1])
    axes.ticklabel_format(useOffset=False, style="plain")
    axes.locator_params("x", nbins=4)  # Map coordinates have six or seven digits.
    return _draw(axes, *dots)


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
    with making(path.parent), replacing(path) as partial:
        figure.savefig(partial, format="png")
