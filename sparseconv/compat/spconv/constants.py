"""spconv's settings. Those that choose an algorithm may be assigned, and change nothing."""

import os

__all__ = ["SAVED_WEIGHT_LAYOUT", "SPCONV_ALLOW_TF32", "SPCONV_USE_DIRECT_TABLE"]

# The layout of the checkpoints to be loaded, where K is out, C is in and RS is the kernel:
# "RSCK" for spconv 1, "RSKC" for the native algorithm of 2.1, and "KRSC" or "" for today's.
SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")
SPCONV_ALLOW_TF32 = False
SPCONV_USE_DIRECT_TABLE = True
