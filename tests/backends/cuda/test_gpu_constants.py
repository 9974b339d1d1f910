"""Layers put their few numbers on a GPU without synchronising its stream."""

import ast
from pathlib import Path

import pytest
import torch
from catalogue import CHANNELS, LAYERS, SAMPLES, SIDE
from counting import Tally
from oracle import random_coords
from torch._subclasses import FakeTensorMode

import sparseconv as sc
from sparseconv.backends import placement

pytestmark = pytest.mark.emulated

LAYER_CODE = "functional", "nn", "models", "ops", "backends", "compat"
MAY_COPY = {
    "backends/placement.py": ["constant", "_uploaded"],  # These are the helper itself.
    # The reference's primitives for sites synchronise anyway, to learn their results' sizes.
    "backends/reference.py": ["reach", "parents", "quantize", "_affine"],
    # Users call these two, to get a tensor of their own. No layer does.
    "compat/torchsparse/helpers.py": ["make_tensor"],
    "compat/torchsparse_common/convolution.py": ["get_kernel_offsets"],
}


def is_blocking_copy(node):
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return False
    devices = [ast.unparse(each.value) for each in node.keywords if each.arg == "device"]
    is_factory = node.func.attr in ("tensor", "as_tensor", "asarray")
    return node.func.attr == "new_tensor" or (is_factory and devices not in ([], ["'cpu'"]))


def test_layer_code_makes_no_tensor_on_a_device_from_python_numbers():
    home, found = Path(sc.__file__).parent, []
    for path in (path for folder in LAYER_CODE for path in (home / folder).rglob("*.py")):
        name = path.relative_to(home).as_posix()
        for statement in ast.parse(path.read_bytes()).body:
            if getattr(statement, "name", None) not in MAY_COPY.get(name, []):
                found += [f"{name}:{n.lineno}" for n in ast.walk(statement) if is_blocking_copy(n)]
    assert not found, "use backends.placement.constant"


@pytest.mark.parametrize(
    ("scale", "uploads"),
    [
        (lambda x: x * x.new_tensor([1, 2]), 1),
        (lambda x: x * x.new_tensor(2), 1),
        (lambda x: x * torch.tensor([1, 2], device=x.device), 1),
        (lambda x: x * torch.as_tensor(2, device=x.device), 1),
        (lambda x: x * torch.tensor([1, 2]).to(x.device), 1),
        (lambda x: x[:, [1, 0]], 1),
        (lambda x: x * torch.tensor(2, device="cpu"), 0),
        (lambda x: x * placement.constant([1, 271828], x), 0),
    ],
)
def test_blocking_copies_to_the_device_count_as_syncs(emulated, scale, uploads):
    x = torch.ones(3, 2)
    with Tally() as tally:
        scale(x)
    assert tally.syncs["upload"] == tally.syncs.total() == uploads


def test_no_layer_makes_a_blocking_copy(emulated):
    coords, features = random_coords(20, (SIDE, SIDE), 3), torch.randn(20, CHANNELS)
    layers, copying = {name: entry.make(2) for name, entry in LAYERS.items()}, []
    for name, layer in layers.items():
        with Tally(runs_triton=False) as tally:
            layer(sc.SparseTensor(features, coords, batch_size=SAMPLES))
        copying += [name] * tally.syncs["upload"]
    assert not copying


def test_a_constant_from_inference_mode_serves_autograd(emulated):
    x = torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        first = placement.constant([0.5, 31415], x)
    assert placement.constant([0.5, 31415], x) is first
    assert torch.autograd.grad((x * first).sum(), x)[0].tolist() == [0.5, 31415]


def test_a_captured_graph_fills_in_its_own_constants(emulated, monkeypatch):
    x = torch.ones(2, dtype=torch.int32)
    cached = placement.constant([2**30, -3], x)
    monkeypatch.setattr(placement, "is_capturing", lambda tensor: True)
    with Tally() as tally:
        own = placement.constant([2**30, -3], x)
    assert own is not cached and own.dtype == x.dtype and own.tolist() == [2**30, -3]
    assert not tally.syncs and not tally.launches["copy_"]


def test_a_tracers_constants_are_not_cached(emulated):
    class Scale(torch.nn.Module):
        def forward(self, x):
            return x * placement.constant([5, 16180], x)

    x = torch.ones(2)
    with FakeTensorMode() as mode:
        Scale()(mode.from_tensor(x))
    compiled = torch.compile(Scale(), backend="eager", fullgraph=True)
    for run in (torch.export.export(Scale(), (x,)).module(), compiled, Scale()):
        assert run(x).tolist() == [5, 16180]
