"""All that converts data stored by an earlier release."""

from . import fused_models as _fused_models  # noqa: F401
