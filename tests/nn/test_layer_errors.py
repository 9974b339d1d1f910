"""Bad arguments to the pooling, local and other less common layers get an error that names them."""

import numpy as np
import pytest
import torch

import sparseconv as sc
from sparseconv import functional, nn
from sparseconv.compat import caffe


def line(values, **options):
    features = torch.tensor(values, dtype=torch.float32)[:, None].requires_grad_()
    coords = torch.tensor([[0, position] for position in range(len(values))])
    return sc.SparseTensor(features, coords, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LocalConv3d(64, 64, 512, 3), r"weight of shape \[510, .*54,650.\d GiB"),
        (lambda: nn.LocalConv1d(1, 1, 2, 3), "which is empty"),
        (lambda: nn.LocalConv1d(1, 1, 4, 3)(line([1], spatial_shape=5)), r"\(4,\).*\(5,\)"),
        (lambda: nn.SubmanifoldLocalConv1d(1, 1, 2, 3)(line([1, 2, 3])), "outside.*input_size"),
        (lambda: nn.LocalConv1d(1, 1, 3, 3)(line([1]), target=line([1, 2])), "target must lie"),
        (lambda: nn.LocalConv1d(2, 1, 3, 3)(torch.zeros(1, 3)), "takes 2 channels"),
        (lambda: nn.MaxPool2d(2)(line([1])), "needs 3 columns"),
        (lambda: nn.AvgPool1d(2, overlap_grad="max"), "overlap_grad must be one of"),
        (lambda: functional.fold(line([1]), kernel_size=2), "no multiple of the 2 taps"),
        (lambda: functional.fold(line([1], spatial_shape=3), 9, 1), r"has \(9,\) windows"),
        (
            lambda: functional.interpolate(line([1]), torch.ones(1, 1), 1, batch=torch.tensor([1])),
            "batch_size is 1",
        ),
        (lambda: functional.prune(line([1]), torch.ones(1)), "mask must be torch.bool"),
        (lambda: functional.broadcast_add(line([1]), torch.ones(2, 1)), r"must be \[1, 1\]"),
        (lambda: nn.OffsetConv(1, 1, [(0,), (0,)]), "1 repeat"),
        (lambda: nn.OffsetConv(1, 1, [(0,), (0, 1)]), "an offset must be"),
        (lambda: nn.InstanceNorm(2)(line([1])), "takes 2 channels"),
        (lambda: caffe.from_blobs([np.zeros((4, 1, 18, 12))], 5, 3), r"needs \[4, 1, 18, 9\]"),
        (lambda: caffe.to_blobs(nn.LocalConv2d(1, 1, 5, (2, 3))), "square kernel"),
        (lambda: caffe.to_blobs(nn.LocalConv2d(1, 1, 2, 3, 1, 1)), "no larger than the input"),
    ],
)
def test_the_error_names_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
