"""`BatchNorm` against torch's."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same_values_and_gradients, random_coords
from torch.testing import assert_close

import sparseconv as sc


def cloud(count, channels=3, **options):
    features = torch.randn(count, channels, requires_grad=True)
    return sc.SparseTensor(features, random_coords(count, (9, 9, 9), 2), **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"affine": False, "eps": 0.1}, {"track_running_stats": False}],
)
def test_batch_norm_is_torchs(options):
    theirs, ours = torch.nn.BatchNorm1d(3, **options), sc.nn.BatchNorm(3, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    for training, count in ((True, 40), (True, 7), (False, 20)):
        x = cloud(count)
        actual, expected = ours.train(training)(x).features, theirs.train(training)(x.features)
        assert_close(actual, expected)
        upstream = torch.randn_like(actual)
        assert_close(
            torch.autograd.grad(actual, [x.features, *ours.parameters()], upstream),
            torch.autograd.grad(expected, [x.features, *theirs.parameters()], upstream),
        )
        assert_close(ours.state_dict(), theirs.state_dict())


def test_batch_norm_with_a_strided_weight():
    x, weight = cloud(50), torch.randn(6, requires_grad=True)
    actual = sc.functional.batch_norm(x, None, None, weight[::2], None, True).features
    expected = F.batch_norm(x.features, None, None, training=True) * weight[::2]
    assert_same_values_and_gradients(actual, expected, [x.features, weight])
