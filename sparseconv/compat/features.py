"""Checks of the features that a program may have assigned to a drop-in's tensor."""

from typing import Any

from torch import Tensor

from .. import checks
from ..backends.interface import QuantizedActivations
from ..nn.packing import Packable, Rule


def check_matrix(name: str, features: Any) -> None:
    """They must be [N, C]. Between two fused layers they may be quantised activations."""
    if type(features) is QuantizedActivations:
        return
    checks.instance(name, features, Tensor, "a tensor")
    checks.tensor(name, features, "N", "C")


def check_features(name: str, features: Any, coords_name: str, coords: Tensor) -> None:
    """They must also have a row for each row of `coords`, and be on the same device."""
    if type(features) is not QuantizedActivations:
        check_matrix(name, features)
        checks.same_rows(name, features, coords_name, coords)


def for_empty_input(layer: Packable, rule: Rule, channels: int) -> Rule:
    """The same rule, for an input that has no rows and may have any width."""

    def apply(features: Tensor) -> Tensor:
        features = features.reshape(0, channels)
        return rule(features) if callable(rule) else layer._multiply(features, rule)

    return apply
