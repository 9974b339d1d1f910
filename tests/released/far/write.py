"""Wrote the files beside it: a model of format version 4, and a checkpoint with sets of classes."""

from pathlib import Path

import torch

import sparseconv as sc
from sparseconv import segmentation

HERE = Path(__file__).parent

if __name__ == "__main__":
    survey = sc.io.read(HERE.parent / "model-1.npz")
    classes = [segmentation.Class("a", (0,)), segmentation.Class("b", (1,))]
    far = {"far_context": True, "any_of": ["2=a,b"], "crop_points": 500, "classes": classes}
    settings = segmentation.Settings(
        steps=40, channels=(4, 4), crops=1, label_field="predicted", **far
    )
    training = segmentation.Training([survey], settings)
    for step in training:
        if step.step == 38:
            training.save_checkpoint(HERE / "checkpoint.safetensors")
    segmentation.save(training.model, HERE / "model-4")
    labels = torch.from_numpy(segmentation.predict(training.model, survey)).to(torch.int8)
    losses = [step.loss for step in training.history]
    torch.save({"labels": labels, "losses": losses}, HERE / "model-4.pt")
