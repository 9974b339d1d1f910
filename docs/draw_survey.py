"""Draws the README's picture: python docs/draw_survey.py $SPARSECONV_DATA/sites/check/delft.laz"""

import sys
from pathlib import Path

import numpy as np

import sparseconv as sc
from sparseconv import segmentation
from sparseconv.segmentation.plot.plots import save_comparison

model, cloud = segmentation.load("aerial"), sc.io.read(sys.argv[1])
panels = {
    "As it comes": np.full(len(cloud.points), -1),
    "sparseconv predict aerial": segmentation.predict(model, cloud),
}
path = Path(__file__).with_name("survey.png")
turned = cloud.points[:, [1, 0, 2]] * [1, -1, 1]  # so that its long side lies across
save_comparison(path, "Delft, which the model never saw", turned, panels, model.classes)
