"""Each test of the GPU backend runs on the emulator or, with `--device cuda`, on a GPU."""

import contextlib
import sys
import warnings

import pytest
import torch
from counting import Tally
from emulator import Emulator, take_gpu_branches

if sys.platform != "linux":
    collect_ignore_glob = ["test_*.py"]  # Triton and NVRTC are not built for it.


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        name = metafunc.config.getoption("--device")
        device = name or pytest.param("emulated", marks=pytest.mark.emulated)
        metafunc.parametrize("gpu", [device], indirect=True)


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


class Gpu:
    """`gpu(function, *arguments)` runs it on the GPU backend, and brings the results back."""

    def __init__(self, device):
        from sparseconv.backends import cuda

        self.device, self.backend = torch.device(device), cuda

    @contextlib.contextmanager
    def active(self):
        with pytest.MonkeyPatch.context() as patch:
            poison_new_memory(patch)
            if self.device.type == "cpu":
                take_gpu_branches(patch)
            yield

    def __call__(self, function, *arguments):
        with self.active():
            return moved(function(*moved(arguments, self.device)), "cpu")

    @contextlib.contextmanager
    def counting_syncs(self):
        """Yields a list that, after the block, has an entry for each host sync."""
        syncs = []
        if self.device.type == "cuda":
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    yield syncs
                finally:
                    torch.cuda.set_sync_debug_mode("default")
            syncs += [w for w in caught if "called a synchronizing" in str(w.message)]
            return
        with Tally() as tally:
            yield syncs
        syncs += tally.syncs.elements()


def poison_new_memory(patch):
    def poisoned(allocate):
        def call(*arguments, **options):
            new = allocate(*arguments, **options)
            return new.fill_(torch.nan if new.is_floating_point() else 0x5A)

        return call

    patch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
    patch.setattr(torch.Tensor, "new_empty_strided", poisoned(torch.Tensor.new_empty_strided))
    patch.setattr(torch, "empty_like", poisoned(torch.empty_like))


def moved(value, device):
    if isinstance(value, (list, tuple)):
        return [moved(item, device) for item in value]
    return value.to(device) if isinstance(value, (torch.Tensor, torch.nn.Module)) else value


@pytest.fixture
def gpu(request, monkeypatch):
    if request.param != "emulated":
        return Gpu(request.param)
    request.getfixturevalue("emulator").install(monkeypatch)
    return Gpu("cpu")


@pytest.fixture
def emulated(emulator, monkeypatch):
    """The whole test runs on the emulator."""
    emulator.install(monkeypatch)
    with Gpu("cpu").active():
        yield


@pytest.fixture
def large_paths(monkeypatch):
    """Makes tables of a few hundred rows take the paths of large ones, on a GPU that they fill."""
    from sparseconv.backends.cuda import convolution, schedules

    monkeypatch.setattr(schedules, "_FEW_ROWS", 0)
    monkeypatch.setattr(convolution, "_PROGRAMS", 0)
    convolution.matrix_product.cache_clear()
    yield
    convolution.matrix_product.cache_clear()


@pytest.fixture
def float32_precision():
    before = torch.backends.cuda.matmul.fp32_precision
    yield lambda name: setattr(torch.backends.cuda.matmul, "fp32_precision", name)
    torch.backends.cuda.matmul.fp32_precision = before
