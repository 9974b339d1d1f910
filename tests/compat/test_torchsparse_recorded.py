"""Against what CPU builds of TorchSparse 1.4.0 and 2.1.0 computed, rows in their order."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparseconv as sc
from sparseconv.compat import torchsparse, torchsparse1

RECORDED = Path(__file__).parent / "recorded"
CASES = json.loads((RECORDED / "torchsparse1.json").read_text())
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def recorded(file, prefix):
    with np.load(RECORDED / f"{file}.npz") as arrays:
        keys = [key for key in arrays if key.startswith(prefix)]
        return {key.removeprefix(prefix): torch.from_numpy(arrays[key]) for key in keys}


def network(library, layers):
    made = (getattr(library.nn, s["layer"])(*s["args"], **s["kwargs"]) for s in layers)
    return torch.nn.Sequential(*made)


def results(library, model, feats, coords):
    feats = feats.clone().requires_grad_()
    y = model(library.SparseTensor(feats, coords))
    found = {"values": y} if isinstance(y, torch.Tensor) else {"values": y.F, "coords": y.C}
    found["values"].sin().sum().backward()
    found |= {f"grad {name}": value.grad for name, value in model.named_parameters()}
    return found | {"grad": feats.grad} | dict(model.named_buffers())


@pytest.mark.filterwarnings("ignore:TorchSparse ignores")
@pytest.mark.parametrize("case", CASES)
def test_a_recorded_network(case, backend):
    model, given = network(torchsparse1, CASES[case]), recorded("torchsparse1", "given/")
    model.load_state_dict(recorded("torchsparse1", f"{case}/state/"))
    found = results(torchsparse1, model, given["feats"], given["coords"])
    assert_close(found, recorded("torchsparse1", f"{case}/results/"), **CLOSE)


@pytest.mark.parametrize("name", ["SparseResUNet42", "SparseResNet21D"])
def test_a_recorded_backbone(name):
    """2.0's backbones, on 1.4's layers."""
    model, given = getattr(torchsparse1.backbones, name), recorded("torchsparse1", "given/")
    model = model(in_channels=3, width_multiplier=1 / 16).eval()
    generator = torch.Generator().manual_seed(0)
    for _, value in sorted(model.named_parameters()):
        value.data.copy_(
            torch.randint(-4 if value.ndim > 1 else 1, 6, value.shape, generator=generator) / 8
        )
    for each in model, sc.fuse(model):
        outputs = each(torchsparse1.SparseTensor(given["feats"], given["coords"]))
        for place, y in enumerate(outputs):
            expected = recorded("torchsparse1", f"{name}/{place}/")
            assert_close(y.C, expected["coords"])
            assert (y.F - expected["values"]).norm() < 1e-4 * expected["values"].norm()


def helper_results(library, feats, coords, points):
    """Hashing, the way from points to voxels and back, quantising and collation."""
    F, is_first = library.nn.functional, library.__version__ < "2"
    offsets = library.nn.utils.get_kernel_offsets(2, 2)
    found = {"hash": F.sphash(coords), "offsets": offsets}
    found["odd offsets"] = library.nn.utils.get_kernel_offsets((3, 1, 5), 2, (1, 1, 3))
    found["hashes"] = F.sphash(coords[coords[:, 3] == 0], offsets)

    cells = torch.nn.functional.pad((points / 2).floor().int() * 2, (0, 1))
    voxels = cells.unique(dim=0)
    index = (cells[:, None] == voxels).all(2).int().argmax(1).int()
    found["counts"] = F.spcount(index, len(voxels) + 1)
    found["means"] = F.spvoxelize(feats, index, found["counts"])
    matches = (cells[None, :, None, :3] + offsets[:, None, None] == voxels[:, :3]).all(3)
    corners = matches.int().argmax(2).where(matches.any(2), -1)
    found["weights"] = weights = F.calc_ti_weights(points, corners if is_first else corners.T, 2)
    found["at points"] = F.spdevoxelize(
        found["means"], corners.T, weights.T if is_first else weights
    )
    if is_first:  # 2.1 needs a GPU for this.
        found["query"] = F.sphashquery(F.sphash(cells, offsets), F.sphash(cells))
    else:
        found["parents"] = F.spdownsample(
            coords.roll(1, 1), (2, 1, 3), 3 * (1,), 0, None, "minkowski"
        )

    lifted = (points - points.amin(0)).numpy()
    quantized = library.utils.quantize.sparse_quantize(
        lifted, (1, 2, 0.7), return_index=True, return_inverse=True
    )
    found |= {f"quantized {place}": torch.from_numpy(each) for place, each in enumerate(quantized)}
    sample = {"x": library.SparseTensor(lifted[quantized[1]], quantized[0]), "more": {"a": lifted}}
    batch = library.utils.collate.sparse_collate_fn([sample, sample])
    return found | {"batch": batch["x"].C, "batch feats": batch["x"].F, "more": batch["more"]["a"]}


@pytest.mark.parametrize("library", [torchsparse1, torchsparse], ids=["1.4", "2.1"])
def test_the_recorded_helpers(library, backend):
    file = library.__name__.rpartition(".")[2]
    found = helper_results(library, **recorded("torchsparse1", "given/"))
    assert_close(found, recorded(file, "helpers/"), **CLOSE)
