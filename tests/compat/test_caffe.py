"""Caffe's weights for a locally connected layer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sparseconv.compat import caffe


@pytest.mark.parametrize("count", [1, 2])
def test_caffe_blobs_both_ways(count):
    random = np.random.default_rng(0)
    blobs = [random.normal(size=(4, 1, 18, 12)), random.normal(size=(1, 1, 4, 12))][:count]
    layer, x = caffe.from_blobs(blobs, (5, 7), 3, 2, 1), torch.randn(1, 2, 5, 7).double()
    expected = (blobs[0][:, 0] * F.unfold(x, 3, 1, 1, 2).numpy()).sum(1) + sum(
        b[0, 0] for b in blobs[1:]
    )
    assert_close(layer(x)[0].flatten(1), torch.from_numpy(expected))
    assert_close(caffe.to_blobs(layer), blobs, rtol=0, atol=0)
