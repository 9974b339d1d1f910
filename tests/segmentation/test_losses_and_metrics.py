"""The loss and the scores against their definitions."""

import itertools

import numpy as np
import torch
from torch.testing import assert_close

from sparseconv import segmentation
from sparseconv.segmentation import (
    Class,
)


def test_the_lovasz_loss_is_the_extension_of_one_minus_iou():
    scores, labels = torch.randn(9, 4), torch.tensor([0, 0, 1, 1, 1, 3, -1, 0, -1])
    expected = []
    for label in (0, 1, 3):  # The integral, over thresholds, of the loss of the errors above each.
        members = (labels == label)[labels >= 0]
        errors = (members.float() - scores.softmax(1)[labels >= 0, label]).abs()
        levels = itertools.pairwise([0, *errors.sort().values])
        wrong = [(high - low, errors >= high) for low, high in levels]
        expected.append(sum(width * each.sum() / (each | members).sum() for width, each in wrong))
    assert_close(segmentation.lovasz_loss(scores, labels), torch.stack(expected).mean())
    assert segmentation.lovasz_loss(scores, torch.full((9,), -1)) == 0


def test_scores_by_hand():
    scores = segmentation.Scores([Class(name, (code,)) for code, name in enumerate("abc")])
    scores.add(np.array([0, 0, 0, 1, -1]), np.array([0, 0, 1, 1, 2]))
    assert scores.summary().startswith("mIoU 0.583, accuracy 0.750, over 4")  # (2/3 + 1/2) / 2
    assert scores.as_dict()["iou"]["c"] is None
    assert scores.as_dict()["precision"] == {"a": 1, "b": 1 / 2, "c": None}
    assert scores.as_dict()["recall"] == {"a": 2 / 3, "b": 1, "c": None}


def test_a_class_that_the_truth_lacks_is_shown_and_left_out_of_the_mean():
    scores = segmentation.Scores([Class(name, (code,)) for code, name in enumerate("abc")])
    scores.add(np.array([0, 0, 1, 1]), np.array([0, 2, 1, 1]))
    assert scores.iou.tolist() == [1 / 2, 1, 0] and scores.mean_iou == 3 / 4
    assert scores.summary().endswith("the mean covers 2 of 3 classes, as no point is scored as c")
    assert scores.as_dict()["mean_covers"] == ["a", "b"]
