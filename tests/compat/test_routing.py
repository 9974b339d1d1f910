"""What a plan relies on in each drop-in's convolutions, and their checks of assigned features."""

import pytest
import torch
from libraries import LIBRARIES
from torch.testing import assert_close

import sparseconv as sc
import sparseconv.compat.minkowski as ME
import sparseconv.compat.sparseconvnet as scn
import sparseconv.compat.spconv as spconv
from sparseconv.backends.interface import QuantizedActivations
from sparseconv.compat import torchsparse, torchsparse1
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
            assert output is not given and given._values is opaque is output._values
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


REBUILDS = {
    "spconv": lambda x, features: spconv.SparseConvTensor(
        features, x.indices, x.spatial_shape, x.batch_size, indice_dict=x.indice_dict
    ),
    "sparseconvnet": lambda x, features: scn.SparseConvNetTensor(
        features, x.metadata, x.spatial_size
    ),
    "minkowski": lambda x, features: ME.SparseTensor(
        features, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager
    ),
    "torchsparse": lambda x, features: torchsparse.SparseTensor(features, x.C, x.s),
    "torchsparse1": lambda x, features: torchsparse1.SparseTensor(features, x.C, x.s),
}


class Rebuilding(torch.nn.Module):
    """Between a convolution, its norm and a sum, it makes new tensors with the constructor."""

    def __init__(self, name):
        super().__init__()
        self.name, (self.conv, *_) = name, LIBRARIES[name].network()
        self.norm = torch.nn.BatchNorm1d(4)

    def forward(self, x):
        rebuilt, features = REBUILDS[self.name], LIBRARIES[self.name].features
        other, y = self.conv(x), self.conv(x)
        y = rebuilt(y, features(y))
        y = rebuilt(y, self.norm(features(y)))
        if self.name == "sparseconvnet":
            y = scn.AddTable()([y, other])
        else:
            y += other
        return features(y).relu()


@drop_ins
@torch.no_grad()
def test_fusion_continues_across_a_constructor_and_a_sum(name):
    model, x = Rebuilding(name).eval(), LIBRARIES[name].cloud()
    compiled = sc.compile(model)
    assert_close(compiled(x), model(x))
    (norm,) = (row for row in sc.explain(compiled).rows if row.layer == "norm")
    assert norm.fused.startswith("convolution + batch norm + sum + ")


class Editing(torch.nn.Module):
    """Through NumPy, it makes a site repeat between two layers."""

    def __init__(self, make, field):
        super().__init__()
        self.first, self.second, self.field = make(2, 3, 3), make(3, 2, 3), field

    def forward(self, x):
        y = self.first(x)
        coords = getattr(y, self.field).numpy()
        coords[7] = coords[3]
        return self.second(y)


@pytest.mark.parametrize(
    ("name", "make", "field"),
    [
        ("spconv", spconv.SubMConv3d, "indices"),
        ("torchsparse", torchsparse.nn.Conv3d, "coords"),
        ("torchsparse1", torchsparse1.nn.Conv3d, "coords"),
    ],
)
@torch.no_grad()
def test_a_compiled_model_sees_an_edit_between_its_layers(name, make, field):
    library, model = LIBRARIES[name], Editing(make, field)
    y = sc.compile(model)(library.cloud())
    edited = getattr(y, field).roll(1, 1) if name == "torchsparse1" else getattr(y, field)
    hidden = library.features(model.first(library.cloud()))
    expected = model.second(library.tensor(hidden, edited.clone()))
    assert torch.equal(edited[7], edited[3])
    assert_close(library.features(y), library.features(expected))
