"""`compat.install`, in a process of its own, since it changes what `import` gives."""

import subprocess
import sys

SCRIPT = """
import sys, types, warnings
import pytest, sparseconv as sc
from sparseconv.compat import install, minkowski, sparseconvnet, spconv

assert not {"spconv", "sparseconvnet", "MinkowskiEngine", "cumm"} & set(sys.modules)
with pytest.raises(ValueError, match="torchsparse"):
    install("spconv", "torchsparse")
assert "spconv" not in sys.modules

sys.modules["sparseconvnet"] = real = types.ModuleType("sparseconvnet")
with pytest.warns(RuntimeWarning, match="the real sparseconvnet is already imported"):
    install()
assert sys.modules.pop("sparseconvnet") is real

warnings.simplefilter("error")
install(), install()
import MinkowskiEngine, sparseconvnet as scn, spconv.pytorch as given
assert (MinkowskiEngine, scn, given) == (minkowski, sparseconvnet, sc.compat.spconv)
"""


def test_the_original_names_resolve_only_when_asked_and_never_over_the_real_library():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
