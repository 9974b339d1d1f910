"""All that converts data stored by an earlier release."""

from . import fused_models, renamed  # noqa: F401
