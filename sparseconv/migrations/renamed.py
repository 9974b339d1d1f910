"""The names under which earlier releases' pickles look for what has since moved."""

import sys
import types
from typing import Any

from ..fusion import fusing, packing, roles
from ..nn import blocks
from . import fused_models

_MOVED: dict[str, dict[str, Any]] = {
    "sparseconv.nn.fused": {"FusedConv": fused_models.FusedConv},
    "sparseconv.nn.fusing": {"_Layers": fusing.SequentialLayers, "_merge": fusing.run_sequential},
    "sparseconv.nn.packing": {"Packing": packing.Packing},
    "sparseconv.nn.roles": {"SameForward": roles.SameForward},
}

for _name, _members in _MOVED.items():
    vars(sys.modules.setdefault(_name, types.ModuleType(_name))).update(_members)
vars(blocks)["_FusedBlock"] = fused_models.FusedBlock
