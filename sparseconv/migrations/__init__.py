"""All that converts data stored by an earlier release. Importing it is enough to apply it."""

from . import fused_models as _fused_models  # noqa: F401
