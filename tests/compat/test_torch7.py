"""Torch7's locally connected layer."""

import pytest
import torch

from sparseconv.compat import torch7


def test_torch7_shapes_and_initialisation():
    layer = torch7.SpatialConvolutionLocal(3, 8, 20, 11, 5, 2, 3, 1, 1)
    assert (layer.weight.shape, layer.bias.shape) == ((12, 6, 8, 3, 2, 5), (8, 12, 6))
    for std, bound in ((None, 30**-0.5), (2, 2 * 3**0.5)):
        layer.reset(std)
        assert all(0.98 * bound < p.abs().max() <= bound for p in layer.parameters())
    with pytest.raises(ValueError, match=r"takes \[3, 11, 20\].*got \[3, 20, 11\]"):
        layer(torch.zeros(3, 20, 11))
