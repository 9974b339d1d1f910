"""Wrote the files beside it: a model of format version 3, and a checkpoint of version 2."""

from pathlib import Path

import torch

import sparseconv as sc
from sparseconv import segmentation

HERE = Path(__file__).parent

if __name__ == "__main__":
    survey = sc.io.read(HERE.parent / "model-1.npz")
    settings = segmentation.Settings(steps=40, channels=(4, 4), crops=1, label_field="predicted")
    training = segmentation.Training([survey], settings)
    for step in training:
        if step.step == 38:
            training.save_checkpoint(HERE / "checkpoint.safetensors")
    segmentation.save(training.model, HERE / "model-3")
    labels = torch.from_numpy(segmentation.predict(training.model, survey)).to(torch.int8)
    losses = [step.loss for step in training.history]
    torch.save({"labels": labels, "losses": losses}, HERE / "model-3.pt")
