"""Draws sites.png from what the layers really compute."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import sparseconv as sc

INK = [(1, 2), (2, 2), (3, 3), (4, 4), (5, 5), (6, 5), (7, 5), (8, 4), (8, 9)]

coords = torch.tensor([(0, *site) for site in INK])
x = sc.SparseTensor(torch.ones(len(INK), 1), coords, spatial_shape=12)
coarse, up = sc.nn.Conv2d(1, 1, 2, stride=2)(x), sc.nn.ConvTranspose2d(1, 1, 2, stride=2)
panels = {
    "Submanifold, kernel 3": sc.nn.SubmanifoldConv2d(1, 1, 3)(x),
    "Regular, kernel 3": sc.nn.Conv2d(1, 1, 3, padding=1)(x),
    "Regular, kernel 2, stride 2": coarse,
    "Then transposed": up(coarse),
    "Or transposed onto a target": up(coarse, target=x),
}

figure = Figure(figsize=(13, 3.3), dpi=100, layout="constrained")
for axes, (title, y) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
    active = y.with_features(torch.ones(len(y.coords), 1)).to_dense()[0, 0]
    edges = torch.linspace(0, 12, len(active) + 1)
    axes.pcolormesh(edges, edges, active, cmap="Blues", vmin=-0.2, vmax=2.2, edgecolors="white")
    axes.scatter(coords[:, 2] + 0.5, coords[:, 1] + 0.5, 14, "black")
    axes.set(title=title, aspect="equal", ylim=(12, 0))
    axes.set_axis_off()
figure.supxlabel("Dots are the input's sites, and shaded cells the output's.")
figure.savefig(Path(__file__).with_name("sites.png"))
