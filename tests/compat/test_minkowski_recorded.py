"""Against what MinkowskiEngine 0.5.4 itself computed."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparseconv.compat.minkowski as ME

RECORDED = Path(__file__).parent / "recorded"
CASES = json.loads((RECORDED / "MinkowskiEngine.json").read_text())


def recorded(prefix):
    with np.load(RECORDED / "MinkowskiEngine.npz") as arrays:
        keys = [key for key in arrays if key.startswith(prefix)]
        return {key.removeprefix(prefix): torch.from_numpy(arrays[key]) for key in keys}


@pytest.mark.parametrize("case", CASES)
def test_recorded_case(case, backend):
    layers = [getattr(ME, s["layer"])(*s["args"], **s["kwargs"]) for s in CASES[case]["layers"]]
    model, arrays = torch.nn.Sequential(*layers), recorded(f"{case}/")
    model.load_state_dict(recorded(f"{case}/state/"))
    features = arrays["features"].requires_grad_()
    y = model(ME.SparseTensor(features, arrays["coords"]))
    y.F.sin().sum().backward()

    order, close = np.lexsort(y.C.numpy().T[::-1]), {"rtol": 1e-4, "atol": 2e-5}
    assert_close(y.C[order], arrays["out_coords"])
    assert_close(y.F[order], arrays["out_features"], **close)
    assert_close(features.grad, arrays["grad_features"], **close)
    gradients = {name: value.grad for name, value in model.named_parameters()}
    expected = recorded(f"{case}/grad/")
    if case == "norms":  # An instance norm cancels this bias, so its gradient is all rounding.
        assert_close(
            gradients.pop("2.linear.bias"), expected.pop("2.linear.bias"), rtol=0, atol=1e-3
        )
    assert_close(gradients, expected, **close)
    assert_close(dict(model.named_buffers()), recorded(f"{case}/after/"), **close)
