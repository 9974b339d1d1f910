"""Draws the README's picture: python docs/draw_survey.py MODEL_FOLDER LABELLED_TILE"""

import sys
from pathlib import Path

import sparseconv as sc
from sparseconv import segmentation
from sparseconv.segmentation.classes import to_labels
from sparseconv.segmentation.picture import save_comparison

model, cloud = segmentation.load(sys.argv[1]), sc.io.read(sys.argv[2])
panels = {
    "IGN's labels": to_labels(model.classes, cloud.labels()),
    "Prediction": segmentation.predict(model, cloud),
}
path, names = Path(__file__).with_name("survey.png"), [known.name for known in model.classes]
save_comparison(path, "A tile that the model has not seen", cloud.points, panels, names)
