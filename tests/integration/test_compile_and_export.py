"""Layers and models under `torch.compile` and `torch.export`."""

import copy

import pytest
import torch
from catalogue import CHANNELS, LAYERS, SAMPLES, SIDE, SIMPLE, inputs, unet
from cheaper import in_new_process, slow
from platforms import COMPILER
from torch.testing import assert_close

import sparseconv as sc

ROWS = {0: torch.export.Dim("rows")}


class FromRows(torch.nn.Module):
    def __init__(self, model, unwrap=True, **options):
        super().__init__()
        self.model, self.unwrap, self.options = model, unwrap, options

    def forward(self, features, coords):
        y = self.model(sc.SparseTensor(features, coords, **self.options))
        return y.features if self.unwrap and isinstance(y, sc.SparseTensor) else y


def step(net, features, *rest):
    y = net(features, *rest)
    gradients = torch.autograd.grad(y.square().sum(), [features, *net.parameters()])
    return y, gradients, list(net.buffers())


def assert_one_graph_serves(net, counts=(31, 55, 100), make=inputs, **options):
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(net), fullgraph=True, dynamic=True, **options)
    for count in counts:
        given = make(count)
        is_new = count == counts[0] or count < 2
        with torch.compiler.set_stance("default" if is_new else "fail_on_recompile"):
            assert_close(step(compiled, *given), step(net, *given))
    return compiled


@pytest.mark.parametrize("compiler", ["aot_eager", slow(COMPILER)])
def test_one_compiled_graph_serves_a_unet_at_every_size(compiler):
    compiled = assert_one_graph_serves(FromRows(unet()), backend=compiler)
    features, coords = inputs(40)
    coords[1] = coords[0]
    with pytest.raises(ValueError, match="duplicate"):
        compiled(features, coords)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LAYERS if name not in SIMPLE])
def test_every_layer_compiles(name):
    net = FromRows(LAYERS[name].make(2).double(), batch_size=SAMPLES)
    assert_one_graph_serves(net, backend="aot_eager")


@pytest.mark.slow
def test_a_compiled_unet_with_one_site_or_none():
    assert_one_graph_serves(FromRows(unet()), (1, 0), backend="aot_eager")


@pytest.mark.slow
def test_a_checkpointed_unet_compiles():
    assert_one_graph_serves(FromRows(unet(checkpoint=True)), backend="aot_eager")


@pytest.mark.slow
def test_a_classifier_compiles_for_any_batch_size():
    sizes = {"stem_channels": 3, "channels": [3], "blocks": 1, "dimensions": 2}
    net = FromRows(sc.models.ResNet(CHANNELS, 2, **sizes, dtype=torch.float64))
    assert_one_graph_serves(net, (31, 5, 100), backend="aot_eager")


@pytest.mark.slow
def test_a_compiled_model_takes_and_gives_sparse_tensors():
    net = unet().eval()
    compiled = torch.compile(net, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (31, 55):
        x = sc.SparseTensor(*inputs(count), batch_size=SAMPLES)
        with torch.compiler.set_stance("default" if count == 31 else "fail_on_recompile"):
            y = compiled(x)
        assert y.metadata is x.metadata
        assert_close(y.features, net(sc.SparseTensor(x.features, x.coords)).features)
    assert_close(compiled(x).features, y.features)  # Now with its rulebooks.


LOAD_AND_RUN = """
import os, torch, sparseconv
os.chdir(os.environ["FOLDER"])
program = torch.export.load("program.pt2").module()
with torch.no_grad():
    torch.save([program(*given) for given in torch.load("inputs.pt")], "outputs.pt")
"""


def test_an_exported_unet_runs_on_other_clouds_in_a_new_process(tmp_path):
    net, clouds = FromRows(unet(), unwrap=False).eval(), [inputs(n) for n in (70, 4, 1, 0)]
    program = torch.export.export(net, inputs(30), dynamic_shapes=(ROWS, ROWS))
    with (tmp_path / "program.pt2").open("wb") as file:  # On Windows, torch opens only ASCII names.
        torch.export.save(program, file)
    torch.save(clouds, tmp_path / "inputs.pt")
    in_new_process(LOAD_AND_RUN, FOLDER=str(tmp_path))
    for y, given in zip(torch.load(tmp_path / "outputs.pt"), clouds, strict=True):
        assert_close(y.to_dense(spatial_shape=SIDE), net(*given).to_dense(spatial_shape=SIDE))


def test_an_exported_model_trains():
    net = FromRows(sc.nn.Sequential(sc.nn.Conv2d(CHANNELS, 2, 3, 2), sc.nn.BatchNorm(2))).double()
    program = torch.export.export(copy.deepcopy(net), inputs(30), dynamic_shapes=(ROWS, ROWS))
    given = inputs(70)
    assert_close(step(program.module(), *given), step(net, *given))


def test_exporting_with_a_sparse_argument_bakes_no_sites_in():
    net = sc.nn.Conv2d(CHANNELS, 2, 3, 2).double()
    x, other = (sc.SparseTensor(*inputs(count), batch_size=SAMPLES) for count in (30, 70))
    net(x)
    program = torch.export.export(net, (x,), dynamic_shapes=([ROWS, ROWS],))
    y, expected = program.module()(other), net(other)
    assert_close([y.features, y.coords, y.stride], [expected.features, expected.coords, (2, 2)])


@pytest.mark.parametrize("tracer", ["export", slow("compile")])
def test_a_trace_builds_the_reverse_table_that_inference_left_out(tracer):
    x, layer = sc.SparseTensor(*inputs(30)), sc.nn.Conv2d(CHANNELS, 2, 3, 2).double()

    class OnKnownSites(torch.nn.Module):
        def forward(self, features):
            return layer(x.with_features(features)).features

    net, features = OnKnownSites(), x.features.detach().requires_grad_()
    with torch.no_grad():
        net(features)
    if tracer == "export":
        traced = torch.export.export(net, (features,)).module()
    else:
        traced = torch.compile(net, fullgraph=True, backend="aot_eager")
    expected = step(FromRows(layer), features, x.coords)[1][0]
    for each in traced, net:
        assert_close(torch.autograd.grad(each(features).square().sum(), features)[0], expected)


def test_a_trace_leaves_nothing_in_the_caches_of_real_sites():
    x, layer = sc.SparseTensor(*inputs(30)), sc.nn.Conv2d(CHANNELS, 2, 3, 2).double()

    class OnKnownSites(torch.nn.Module):
        def forward(self, features):
            return layer(x.with_features(features)).features

    program = torch.export.export(OnKnownSites(), (x.features,))
    assert_close(layer(x).features, program.module()(x.features))
