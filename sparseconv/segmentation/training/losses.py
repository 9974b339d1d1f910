"""What training minimises."""

import torch
from torch import Tensor

from ..classes import UNLABELLED

_LOVASZ_POINTS = 8192  # It sorts its points, so it takes an even sample of them.


def lovasz_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """The Lovász-softmax loss of Berman, Triki and Blaschko (2018): a smooth 1 - mIoU.

    It is averaged over the classes that are present, and is zero if none is.

    Args:
        scores: [N, classes], before softmax.
        labels: [N] class numbers, with -1 for a point to ignore.
    """
    members = labels == torch.arange(scores.shape[1], device=labels.device)[:, None]
    return _lovasz(scores, members, labels != UNLABELLED)


def _lovasz(scores: Tensor, members: Tensor, is_known: Tensor) -> Tensor:
    """The masks [classes, N] say which points are in each class, and for which that is known."""
    errors = (members.float() - scores.float().softmax(1).T).abs() * is_known
    errors, order = errors.sort(dim=1, descending=True, stable=True)
    members = members.gather(1, order)
    sizes, hits = members.sum(1, keepdim=True), members.cumsum(1)
    # With the k largest errors counted as wrong, 1 - IoU is k over the union.
    wrong = torch.arange(1, len(scores) + 1, device=scores.device)
    jaccard = wrong / (sizes + wrong - hits)
    steps = jaccard.diff(dim=1, prepend=jaccard.new_zeros(len(jaccard), 1))
    return (errors * steps * (sizes > 0)).sum() / (sizes > 0).sum().clamp(min=1)


def training_loss(
    scores: Tensor, labels: Tensor, allowed: Tensor, class_weights: Tensor, lovasz: float
) -> Tensor:
    """Weighted cross-entropy, and the Lovász loss. Any class that a label allows is right.

    Args:
        allowed: [labels, classes], with each class alone first.
    """
    logs = scores.float().log_softmax(1)
    sets = [logs[:, members].logsumexp(1, keepdim=True) for members in allowed[logs.shape[1] :]]
    weights = (allowed * class_weights).sum(1) / allowed.sum(1)
    total = torch.nn.functional.nll_loss(
        torch.cat([logs, *sets], 1), labels, weights, ignore_index=UNLABELLED, reduction="none"
    ).sum()
    loss = total / (weights[labels] * (labels != UNLABELLED)).sum().clamp(min=1e-6)
    if not lovasz:
        return loss
    step = len(labels) // _LOVASZ_POINTS + 1
    scores, labels = scores[::step], labels[::step]
    members = labels == torch.arange(scores.shape[1], device=labels.device)[:, None]
    is_known = (members | ~allowed[labels].T) & (labels != UNLABELLED)
    return loss + lovasz * _lovasz(scores, members, is_known)
