"""What training minimises."""

import torch
from torch import Tensor

from .classes import UNLABELLED

_LOVASZ_POINTS = 8192  # It sorts its points, so it takes an even sample of them.


def lovasz_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """The Lovász-softmax loss of Berman, Triki and Blaschko (2018): a smooth 1 - mIoU.

    It is averaged over the classes that are present, and is zero if none is.

    Args:
        scores: [N, classes], before softmax.
        labels: [N] class numbers, with -1 for a point to ignore.
    """
    members = labels == torch.arange(scores.shape[1], device=labels.device)[:, None]
    errors = (members.float() - scores.float().softmax(1).T).abs() * (labels != UNLABELLED)
    errors, order = errors.sort(dim=1, descending=True, stable=True)
    members = members.gather(1, order)
    sizes, hits = members.sum(1, keepdim=True), members.cumsum(1)
    # With the k largest errors counted as wrong, 1 - IoU is k over the union.
    wrong = torch.arange(1, len(labels) + 1, device=labels.device)
    jaccard = wrong / (sizes + wrong - hits)
    steps = jaccard.diff(dim=1, prepend=jaccard.new_zeros(len(jaccard), 1))
    return (errors * steps * (sizes > 0)).sum() / (sizes > 0).sum().clamp(min=1)


def training_loss(scores: Tensor, labels: Tensor, class_weights: Tensor, lovasz: float) -> Tensor:
    total = torch.nn.functional.cross_entropy(
        scores.float(), labels, class_weights, ignore_index=UNLABELLED, reduction="none"
    ).sum()
    loss = total / (class_weights[labels] * (labels != UNLABELLED)).sum().clamp(min=1e-6)
    step = len(labels) // _LOVASZ_POINTS + 1
    return loss + lovasz * lovasz_loss(scores[::step], labels[::step]) if lovasz else loss
