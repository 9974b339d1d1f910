"""Wrote the files beside it, with the library of commit 7ebe432. Tests rebuild its `NETWORKS`."""

from pathlib import Path

import torch

import sparseconv as sc
import sparseconv.compat.minkowski as ME
import sparseconv.compat.sparseconvnet as scn
import sparseconv.compat.spconv as spconv
from sparseconv import nn
from sparseconv.compat import spconv1, torchsparse, torchsparse1

HERE = Path(__file__).parent


def wide():
    """Its middle layer is wide enough to be quantised."""
    return nn.Sequential(
        *(nn.Conv3d(2, 16, 1), nn.BatchNorm(16), nn.ReLU()),
        *(nn.SubmanifoldConv3d(16, 16, (1, 1, 3)), nn.BatchNorm(16), nn.ReLU()),
        nn.SubmanifoldConv3d(16, 2, 1),
    )


def attention():
    return nn.Sequential(
        nn.Linear(2, 4),
        nn.WindowAttention(4, 2, 3, True),
        nn.SerializedAttention(4, 1, 8, "hilbert"),
    )


def point_transformer():
    sizes = {"depths": (1, 1), "decoder_channels": (2,), "decoder_depths": (1,)}
    sizes |= {"head_channels": 2, "patch_size": 8, "mlp_ratio": 1, "stem_kernel_size": 1}
    return sc.models.PointTransformerV3(2, 2, channels=(2, 4), **sizes)


def for_torchsparse(library):
    layers = library.nn
    return torch.nn.Sequential(
        *(layers.Conv3d(2, 3, 2, 2), layers.BatchNorm(3), layers.ReLU()),
        layers.Conv3d(3, 2, 2, 2, transposed=True),
    )


def native(features, coords):
    return sc.SparseTensor(features, coords, spatial_shape=6)


def of_spconv(features, coords):
    return spconv.SparseConvTensor(features, coords, [6] * 3, 1)


# A name, then how to make the network and how to make its input.
NETWORKS = {
    "wide": (wide, native),
    "attention": (attention, native),
    "point transformer": (point_transformer, native),
    "unet": (lambda: sc.models.UNet(2, 3, stem_channels=2, down_channels=[2]), native),
    "torch's container": (
        lambda: torch.nn.Sequential(nn.Conv3d(2, 2, 3, 2, 1), nn.SyncBatchNorm(2), nn.ReLU()),
        native,
    ),
    "spconv": (
        lambda: spconv.SparseSequential(spconv.SubMConv3d(2, 2, 3), torch.nn.BatchNorm1d(2)),
        of_spconv,
    ),
    "spconv 1": (lambda: spconv1.SubMConv3d(2, 2, 3, indice_key="a"), of_spconv),
    "minkowski": (lambda: ME.MinkowskiConvolution(2, 2, 3, dimension=3), ME.SparseTensor),
    "sparseconvnet": (
        lambda: scn.SubmanifoldConvolution(3, 2, 2, 3, True),
        lambda features, coords: scn.InputLayer(3, 6)([coords.roll(-1, 1), features]),
    ),
    "torchsparse": (lambda: for_torchsparse(torchsparse), torchsparse.SparseTensor),
    "torchsparse 1": (
        lambda: for_torchsparse(torchsparse1),
        lambda features, coords: torchsparse1.SparseTensor(features, coords.roll(-1, 1)),
    ),
}


@torch.no_grad()
def scores(model, x):
    """What a network gives, in a form that does not depend on the order of its rows."""
    y = model(x)
    if isinstance(y, sc.SparseTensor):
        return y.to_dense()
    return y.F if hasattr(y, "F") else y.features


def cloud(count):
    cells = torch.randperm(216)[:count]
    coords = torch.stack([0 * cells, cells // 36, cells // 6 % 6, cells % 6], 1)
    return torch.randn(count, 2), coords.int()


def write_networks(inputs):
    states, pickles = {}, {}
    for name, (make, tensor) in NETWORKS.items():
        model, x = make().eval(), tensor(*inputs)
        for key, values in model.state_dict().items():
            if values.is_floating_point() and values.ndim == 1:
                values.uniform_(0.5 if "var" in key else -0.5, 1.5)
        states[name] = {"state": model.state_dict(), "scores": scores(model, x)}
        pickles[name] = {"x": x, "plain": model, "fused": sc.fuse(model)}
        scores(pickles[name]["fused"], x)
    for precision in "int8", "bfloat16":
        pickles["wide"][precision] = sc.fuse(pickles["wide"]["plain"], precision=precision)
    pickles["plan"] = sc.RulebookPlan(pickles["unet"]["x"])
    coarse = sc.functional.avg_pool(native(*inputs), 3, 2, 1)
    tensors = {"coarse": coarse, "dense": coarse.to_dense(), "inputs": inputs}
    torch.save({**tensors, "networks": states}, HERE / "states.pt")
    torch.save(pickles, HERE / "pickled.pt")
    return pickles


def write_programs(pickles):
    """Each takes a sparse tensor and returns one."""
    rows = {0: torch.export.Dim("rows")}
    for name, kind in ("wide", "int8"), ("attention", "plain"), ("torch's container", "plain"):
        with torch.no_grad():
            program = torch.export.export(
                pickles[name][kind], (native(*cloud(30)),), dynamic_shapes=([rows, rows],)
            )
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, HERE / f"{name.split()[-1]}.pt2")


if __name__ == "__main__":
    torch.manual_seed(0)
    write_programs(write_networks(cloud(40)))
