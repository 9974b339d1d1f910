import gc
import logging
import os
from pathlib import Path

import pytest
import torch

from sparseconv import backends
from sparseconv.backends import cpu, reference


def pytest_addoption(parser):
    parser.addoption(
        "--device", help="run tests/backends/cuda on this GPU, and not on the emulator"
    )


def pytest_configure(config):
    # Tracing makes many objects, and by default spends an eighth of its time collecting them.
    gc.set_threshold(20_000)
    # pytest gives a handler to a logger that does not propagate, which would turn this one on.
    logging.getLogger("torch.__trace").propagate = True
    if not config.getoption("--device"):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def use(name, monkeypatch):
    if name == "reference":
        monkeypatch.setattr(backends, "for_device", lambda device: reference)
    elif name != "native":
        monkeypatch.setattr(cpu, "SIMD", name)


@pytest.fixture(params=["reference", "native"])
def backend(request, monkeypatch):
    use(request.param, monkeypatch)


# The levels that are left out differ from another only in int8.
LEVELS = [name for name in cpu.SIMD_LEVELS if not name.endswith(("+vnni", "+dot"))]


@pytest.fixture(params=["reference", *LEVELS])
def every_kernel(request, monkeypatch):
    use(request.param, monkeypatch)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def data():
    if not os.environ.get("SPARSECONV_DATA"):
        pytest.skip("SPARSECONV_DATA does not name the folder of real scans")
    return Path(os.environ["SPARSECONV_DATA"])


@pytest.fixture
def public_models():
    if not os.environ.get("SPARSECONV_MODELS"):
        pytest.skip("SPARSECONV_MODELS does not name the folder of other projects' model files")
    return Path(os.environ["SPARSECONV_MODELS"])


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A model folder, beside the two files that it was trained on."""
    from surveys import CLASSES, run, write_survey  # Here, since the GPU tests need no laspy.

    folder = tmp_path_factory.mktemp("trained")
    write_survey(folder / "a.laz", 1), write_survey(folder / "B.LAS", 2, point_format=3)
    arguments = "--voxel-size", 0.7, "--steps", 60, "--crops", 2, "--crop-size", 24
    assert run("train", folder, *CLASSES, *arguments, "--out", folder / "model") == 0
    return folder / "model"
