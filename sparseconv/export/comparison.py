"""Holding a new graph to the model on the example, since torch's exporter has faults of its own."""

import warnings
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from .libraries import Inputs

_TOLERANCE = 1e-3  # of an output's largest magnitude; far above rounding, and far below a fault
_NOISE = 1e-6  # what rounding leaves of values that cancel


def compare(path: Path, inputs: Inputs, expected: dict[str, Tensor]) -> None:
    """Refuses a graph that does not load or run, and warns of one that gives other values.

    That is not an error, since a model may break ties in its own way or draw random numbers.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no base class of their own.
        raise NotImplementedError(f"ONNX Runtime cannot load this model: {error}") from error
    try:
        found = session.run(list(expected), {k: v.numpy() for k, v in inputs.examples.items()})
    except Exception as error:
        raise NotImplementedError(f"the ONNX graph fails on the example: {error}") from error
    pairs = zip(expected.items(), map(torch.from_numpy, found), strict=True)
    if wrong := [name for (name, ours), theirs in pairs if not _agree(ours, theirs)]:
        warnings.warn(
            f"on the example, the ONNX graph differs from the model in {', '.join(wrong)}. Unless "
            "the model is random or breaks ties, do not use the file",
            stacklevel=3,
        )


def _agree(expected: Tensor, found: Tensor) -> bool:
    if expected.shape != found.shape or not (expected.is_floating_point() and expected.numel()):
        return torch.equal(expected, found)
    allowed = _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max()) + _NOISE
    return torch.allclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
