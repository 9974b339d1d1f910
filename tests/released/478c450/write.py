"""Wrote the files beside it, with the library of commit 478c450. Tests rebuild its `NETWORKS`."""

from pathlib import Path

import torch
from torch.nn.utils.parametrizations import weight_norm

import sparseconv as sc
import sparseconv.compat.minkowski as ME
import sparseconv.compat.sparseconvnet as scn
import sparseconv.compat.spconv as spconv
from sparseconv import nn, segmentation
from sparseconv.compat.minkowski.modules.resnet_block import BasicBlock

HERE = Path(__file__).parent


def chain():
    return nn.Sequential(
        *(nn.SubmanifoldConv2d(2, 4, 3), torch.nn.BatchNorm1d(4), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(4, 4, 3, 2, 1, groups=2, bias=False), nn.BatchNorm(4), nn.ReLU()),
        *(nn.ConvTranspose2d(4, 6, 2, 2, groups=2), nn.BatchNorm(6)),
        nn.Conv2d(6, 12, 2, groups=6),
        nn.OffsetConv(12, 2, [(0, 1), (1, 0)], bias=False),
    )


def blocks():
    first = nn.ResidualBlock(2, 3, dimensions=2, norm=lambda n: nn.BatchNorm(n, 0.1, affine=False))
    first.relu = nn.LeakyReLU(0.3)
    return nn.Sequential(first, nn.ResidualBlock(3, 3, dimensions=2, norm=nn.LayerNorm))


def weight_normed():
    return nn.Sequential(weight_norm(nn.Conv2d(2, 3, 2)), nn.BatchNorm(3), nn.ReLU())


def for_spconv():
    return spconv.SparseSequential(
        spconv.SubMConv2d(2, 3, 3), torch.nn.BatchNorm1d(3), torch.nn.ReLU()
    )


def for_minkowski():
    return torch.nn.Sequential(
        ME.MinkowskiConvolution(2, 3, 3, dimension=2), BasicBlock(3, 3, dimension=2)
    )


def for_sparseconvnet():
    return scn.Sequential(scn.SubmanifoldConvolution(2, 2, 3, 3, False), scn.BatchNormReLU(3))


NETWORKS = {
    "unet": lambda: sc.models.UNet(2, 3, stem_channels=2, down_channels=[3], dimensions=2),
    "chain": chain,
    "blocks": blocks,
    "weight norm": weight_normed,
    "spconv": for_spconv,
    "minkowski": for_minkowski,
    "sparseconvnet": for_sparseconvnet,
}


@torch.no_grad()
def scores(name, model, features, coords):
    """What a network gives, in a form that does not depend on the order of its rows."""
    if name == "spconv":
        return model(spconv.SparseConvTensor(features, coords, [9, 9], 1)).features
    if name == "minkowski":
        return model(ME.SparseTensor(features, coords)).F
    if name == "sparseconvnet":
        return model(scn.InputLayer(2, 9)([coords.roll(-1, 1), features])).features
    return model(sc.SparseTensor(features, coords, spatial_shape=9)).to_dense()


class FromRows(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, features, coords):
        return self.model(sc.SparseTensor(features, coords)).features


def cloud(count):
    cells = torch.randperm(81)[:count]
    return torch.randn(count, 2), torch.stack([0 * cells, cells // 9, cells % 9], 1).int()


def write_networks():
    inputs, states, models = cloud(40), {}, {}
    for name, make in NETWORKS.items():
        model = make().eval()
        for key, values in model.state_dict().items():
            if values.is_floating_point() and values.ndim == 1:
                values.uniform_(0.5 if "var" in key else -0.5, 1.5)
        fused = sc.fuse(model)
        states[name] = {
            "plain": model.state_dict(),
            "fused": fused.state_dict(),
            "scores": scores(name, model, *inputs),
        }
        models[name] = {"plain": model, "fused": fused}
    torch.save({"inputs": inputs, "networks": states}, HERE / "states.pt")
    del models["weight norm"]["plain"]  # torch does not pickle a parametrized module.
    x = sc.SparseTensor(*inputs)
    models["unet"]["plain"](x)
    torch.save({"networks": models, "plan": sc.RulebookPlan(x), "x": x}, HERE / "pickled.pt")
    rows = {0: torch.export.Dim("rows")}
    for kind, model in models["unet"].items():
        with torch.no_grad():
            program = torch.export.export(FromRows(model), cloud(30), dynamic_shapes=(rows, rows))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, HERE / f"{kind}.pt2")


def write_segmenter():
    """A checkpoint two steps before the end of a run on `../model-1.npz`, and that run's model."""
    survey = sc.io.read(HERE.parent / "model-1.npz")
    settings = segmentation.Settings(
        steps=40, voxel_size=0.7, channels=(4, 4), crops=1, label_field="predicted"
    )
    training = segmentation.Training([survey], settings)
    for step in training:
        if step.step == 38:
            training.save_checkpoint(HERE / "checkpoint.safetensors")
    segmentation.save(training.model, HERE / "model-2")
    labels = torch.from_numpy(segmentation.predict(training.model, survey))
    losses = [step.loss for step in training.history]
    torch.save({"labels": labels, "losses": losses}, HERE / "model-2.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    write_networks()
    write_segmenter()
