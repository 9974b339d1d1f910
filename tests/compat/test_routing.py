"""What a plan relies on in each drop-in's convolutions, and their checks of assigned features."""

import pytest
import torch
from libraries import LIBRARIES

from sparseconv.backends.interface import QuantizedActivations
from sparseconv.fusion.layer import ConvolutionLayer

drop_ins = pytest.mark.parametrize("name", [name for name in LIBRARIES if name != "native"])


def holding(x, features):
    twin = x.detach().clone()
    setattr(twin, twin._features_name, features)
    return twin


@drop_ins
def test_routing_needs_only_the_shape_of_the_features(name):
    x = LIBRARIES[name].cloud()
    for layer in LIBRARIES[name].network().eval():
        y = layer(x)
        if isinstance(layer, ConvolutionLayer):
            opaque = QuantizedActivations(None, None, tuple(x._values.shape))
            given = holding(x, opaque)
            rulebook, output = layer._route(given)
            assert output is not given and given._values is opaque
            assert rulebook.table.shape[1] == len(y._values)
            assert torch.equal(layer._multiply(x._values, rulebook), y._values)
        x = y


@drop_ins
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda features: None, TypeError, "must be a tensor"),
        (lambda features: features.numpy(), TypeError, "must be a tensor"),
        (lambda features: features.to_sparse(), TypeError, "must be a dense tensor"),
        (lambda features: features[:, 0], ValueError, r"must be \[N, C\]"),
        (lambda features: features[1:], ValueError, "has 49 rows"),
        (lambda features: features[:, :1], ValueError, "takes 2 channels"),
    ],
)
def test_assigned_features_are_checked_on_known_sites(name, spoil, error, message):
    x, layer = LIBRARIES[name].cloud(), LIBRARIES[name].network()[0]
    layer(x)
    setattr(x, x._features_name, spoil(x._values))
    with pytest.raises(error, match=message):
        layer(x)
