"""Seeded random networks, built on spconv or on anything with its interface.

They are in float64, where rounding cannot tip a ReLU or hide a wrong gradient.

Run with spconv 2.3.8 installed, this file records a few of them in recorded/spconv.*.
"""

import json
import random
from pathlib import Path

import numpy as np
import torch

RECORDED = Path(__file__).parent / "recorded" / "spconv"


def random_case(seed):
    """A description in plain lists. Odd seeds have duplicate rows."""
    rng = random.Random(seed)
    ndim = (3, 2, 3, 1, 4)[seed // 2 % 5]
    shape = [
        rng.randint(*{1: (50, 60), 2: (15, 19), 3: (8, 11), 4: (6, 7)}[ndim]) for _ in range(ndim)
    ]
    layers, width = [], 3

    def axes(*choices):
        return [rng.choice(choices) for _ in range(ndim)]

    def conv(kind, kernel_size, **options):
        nonlocal width
        sizes = {"in_channels": width, "out_channels": (width := rng.randint(2, 5))}
        options |= {"kernel_size": kernel_size, "bias": rng.random() < 0.5}
        layers.append([f"{kind}{ndim}d", sizes | options])

    def on_same_sites(key):
        window = {"kernel_size": axes(1, 3, 3, 5 if ndim < 4 else 3), "dilation": axes(1, 1, 2)}
        conv(
            "SubMConv",
            **window,
            padding=rng.randint(0, 2),
            stride=rng.randint(1, 2),
            indice_key=key,
        )
        for step in rng.sample(["again", "norm", "one tap", "regular one tap"], 2):
            if step == "again":
                conv("SubMConv", **window, indice_key=key)
            elif step == "norm":
                layers.extend([["BatchNorm1d", {"num_features": width, "eps": 1e-3}], ["ReLU", {}]])
            elif step == "one tap":
                conv("SubMConv", 1, padding=1, indice_key=key)
            else:
                conv("SparseConv", 1)

    kernels = []
    for level in range(2):
        if level or seed % 8 not in (3, 4):
            on_same_sites(f"same {level}")
        kind = rng.choice(["SparseConv", "SparseConv", "SparseConvTranspose", "SparseMaxPool"])
        kernel = [rng.randint(2, 3), *axes(1, 2, 3)[1:]]
        window = {"stride": axes(1, 2, 2), "padding": [rng.randint(0, k // 2) for k in kernel]}
        window |= {"dilation": axes(1, 1, 2) if level == 0 and ndim < 4 else 1}
        if level == 1:  # So that the grid cannot vanish.
            window["padding"] = [k // 2 if kind != "SparseConvTranspose" else 0 for k in kernel]
        if kind == "SparseMaxPool" and level == 0:  # Later there may be ties, where spconv errs.
            layers.append([f"{kind}{ndim}d", {"kernel_size": kernel, "indice_key": "0", **window}])
        else:
            conv(kind.replace("MaxPool", "Conv"), kernel, indice_key=str(level), **window)
        kernels.append(kernel)
    for level in (1, 0)[: rng.choice([0, 1, 2, 2])]:
        conv("SparseInverseConv", kernels[level], indice_key=str(level))
        on_same_sites(f"up {level}")
    return {"spatial_shape": shape, "layers": layers}


def random_input(shape, duplicates, rows=70, channels=3):
    columns = [torch.randint(size, (rows,)) for size in (2, *shape)]
    coords = torch.stack(columns, 1).unique(dim=0).int()
    if duplicates:
        coords = torch.cat([coords, coords[::3], coords[::7]])
    return torch.randn(len(coords), channels).double(), coords[torch.randperm(len(coords))]


def build(spconv, layers):
    kinds = (getattr(torch.nn, name, None) or getattr(spconv, name) for name, _ in layers)
    return spconv.SparseSequential(
        *(kind(**layer[1]) for kind, layer in zip(kinds, layers, strict=True))
    ).double()


def in_order(x):
    """The indices and features, sorted by site. Repeats keep their order."""
    order = torch.from_numpy(np.lexsort(x.indices.numpy().T[::-1]))
    return x.indices[order], x.features[order]


def gradients_and_buffers(network):
    results = {f"grad/{key}": value.grad for key, value in network.named_parameters()}
    return results | {f"after/{key}": value for key, value in network.named_buffers()}


def run(spconv, network, features, coords, shape):
    features = features.clone().requires_grad_()
    y = network(spconv.SparseConvTensor(features, coords, shape, 2))
    out_coords, out_features = in_order(y)
    out_features.sin().sum().backward()
    return gradients_and_buffers(network) | {
        "out_coords": out_coords,
        "out_features": out_features.detach(),
        "out_shape": torch.tensor(y.spatial_shape),
        "grad_features": features.grad,
    }


def assert_same(actual, expected, tolerance=1e-9):
    """Integers exactly, and the rest relative to each tensor's largest value."""
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        limit = tolerance * max(value.abs().max().item(), 1) if value.is_floating_point() else 0
        torch.testing.assert_close(
            actual[key], value, rtol=0, atol=limit, msg=f"{key}: {{}}".format
        )


def record(seeds):
    import spconv.pytorch as spconv

    spconv.ops.get_current_stream = lambda: 0  # Its backward pass asks for one even on a CPU.
    torch.set_num_threads(1)
    cases, arrays = {f"seed {seed}": random_case(seed) for seed in seeds}, {}
    for seed, (name, case) in zip(seeds, cases.items(), strict=True):
        torch.manual_seed(seed)
        network = build(spconv, case["layers"])
        features, coords = random_input(case["spatial_shape"], seed % 2, rows=40)
        values = {f"state/{key}": value.clone() for key, value in network.state_dict().items()}
        values |= {"features": features, "coords": coords}
        values |= run(spconv, network, features, coords, case["spatial_shape"])
        arrays |= {f"{name}/{key}": value.numpy() for key, value in values.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items())
    RECORDED.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(RECORDED.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    record([0, 3, 6, 9, 22, 23])
