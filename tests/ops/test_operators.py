"""Every operator passes `torch.library.opcheck`, on arguments recorded from real layers."""

import pytest
import torch
from catalogue import CHANNELS, LAYERS, SAMPLES, SIMPLE, inputs, unet
from torch.utils._python_dispatch import TorchDispatchMode

import sparseconv as sc


class Recorder(TorchDispatchMode):
    """Keeps one call of each operator for each choice of its flags and optional arguments."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sparseconv":
            flags = tuple(each if isinstance(each, bool) else each is None for each in args)
            self.calls.setdefault(op.name().split("::")[1], {}).setdefault(flags, args)
        return op(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def calls():
    torch.manual_seed(0)
    features, coords = inputs(30)
    with Recorder() as recorder:
        x = sc.SparseTensor(features, coords, batch_size=SAMPLES)
        layers = [LAYERS[name].make(2).double() for name in LAYERS if name not in SIMPLE]
        layers += [unet(), sc.nn.AvgPool2d(2, overlap_grad="mean")]
        layers += [sc.nn.SubmanifoldConv2d(CHANNELS, 2, 1).double()]
        for y in [layer(x) for layer in layers]:
            getattr(y, "features", y).sum().backward()
        voxels, _ = sc.voxelize(coords[:, 1:].double(), features, 2.0)
        sc.functional.interpolate(voxels, coords[:, 1:].double(), 2.0).sum().backward()
        x + sc.SparseTensor(features, coords.flip(0))
        sc.nn.SerializedAttention(CHANNELS, 2, 3).double()(
            x[[3, -1, 0, 5]]
        ).features.sum().backward()
        with torch.no_grad():
            sc.fuse(unet())(x)
            torch.ops.sparseconv.join(features, features)
            torch.ops.sparseconv.row_order(x.coords)
            torch.ops.sparseconv.normalize(features, *features[:4].abs(), 0.1, features, True)
    return recorder.calls


OPERATORS = [name for name in torch._C._dispatch_get_all_op_names() if "sparseconv::" in name]
WITHOUT_DERIVATIVE = "argmax_rows batch_norm_gradient fused_multiply normalize quantize"
WITHOUT_DERIVATIVE += " grouped_attention_gradient"


@pytest.mark.parametrize("name", sorted(name.split("::")[1] for name in OPERATORS))
@pytest.mark.parametrize("all_flags", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_opcheck(calls, name, all_flags):
    def leaf(value):
        if not isinstance(value, torch.Tensor):
            return value
        needs_grad = value.is_floating_point() and name not in WITHOUT_DERIVATIVE.split()
        return value.detach().clone().requires_grad_(needs_grad)

    for arguments in list(calls[name].values())[: None if all_flags else 1]:
        results = torch.library.opcheck(
            getattr(torch.ops.sparseconv, name), [*map(leaf, arguments)]
        )
        assert set(results.values()) == {"SUCCESS"}


def test_the_compilers_cuda_graphs_leave_out_every_operator():
    for name in OPERATORS:
        operator = getattr(torch.ops.sparseconv, name.split("::")[1]).default
        assert torch.Tag.cudagraph_unsafe in operator.tags
