"""Compiles, for one architecture, each Triton kernel as the launch code asks for it.

It prints a JSON line per compiled kernel. It is a program because a process can either interpret
Triton or compile it.
"""

import importlib
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from sparseconv.backends import cuda
from sparseconv.backends.reference import FixedNorm

MODULES = [getattr(cuda, name) for name in ("channelwise", "convolution", "local", "rows")]
MODULES.append(importlib.import_module("sparseconv.backends.cuda.schedules"))


def compile_only(architecture):
    """Makes every launch compile its kernel and stop there. Returns the set that collects them."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    compiled, cuda.driver.current_stream = {}, lambda device: 0

    def run(function, programs, *arguments, **options):
        kernel = function.warmup(*arguments, grid=(1,), enable_fp_fusion=True, **options)
        name = f"{function.fn.__module__.rpartition('.')[2]}.{function.fn.__name__}"
        compiled[kernel.hash] = name, arguments[0], kernel

    for module in MODULES:
        module.run = run
    return compiled


def describe(name, first, kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    used = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    ptx = kernel.asm["ptx"]
    return {
        "name": name,
        "dtype": str(first.dtype),
        "ragged": first.shape[-1] % 8 != 0,
        "tf32": "inputPrecision = tf32" in kernel.asm["ttir"],
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        "shared": kernel.metadata.shared,
        "tensor cores": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx))),
        "async copies": "cp.async" in ptx,
        "float atomics": bool(re.search(r"\b(atom|red)\.\S*\.b?f\d\d", ptx)),
    }


def matrix_kernels(dtype, outputs, inputs, taps=2, bias=False):
    table, features = torch.zeros(taps, 9, dtype=torch.int32), torch.zeros(9, inputs, dtype=dtype)
    weight = features.new_zeros(1, outputs, inputs, taps)
    cuda.gather_multiply(features, weight, weight[0, :, 0, 0] if bias else None, table, False)
    if outputs == 128:
        norm = FixedNorm(*torch.ones(4, outputs), 0.1)
        cuda.fused_multiply(features, weight, None, table, False, None, None, norm)
    cuda.weight_gradient(features, features.new_zeros(9, outputs), table, 1)


def other_kernels(dtype, channels):
    table, x = torch.zeros(2, 90, dtype=torch.int32), torch.zeros(90, channels, dtype=dtype)
    index, filters = torch.zeros(90, dtype=torch.int64), x.new_zeros(1, channels, channels, 2)
    cuda.gather_multiply(x, x.new_zeros(channels, 1, 1, 2), x[0], table, False)
    cuda.weight_gradient(x, x, table, channels)
    cuda.gather_won(x, cuda.gather_max(x, table)[1], table)
    cuda.local_gradient(x, x, table, index, 1)
    cuda.sum_rows(x, index, 1)
    cuda.argmax_rows(x, index, 1)
    for flag in (False, True):
        cuda.blend(x, table.float(), table, flag, 90)
        cuda.local_multiply(x, filters, table, False, index, index, flag)


def main(architecture):
    compiled = compile_only(architecture)
    for dtype, precision in ((torch.half, "ieee"), (torch.float, "tf32"), (torch.float, "ieee")):
        torch.backends.cuda.matmul.fp32_precision = precision
        for width in (32, 64, 128):
            matrix_kernels(dtype, width, width)
    matrix_kernels(torch.bfloat16, 128, 128, taps=27, bias=True)  # Its sum is split.
    matrix_kernels(torch.float16, 32, 4)
    matrix_kernels(torch.float16, 127, 127)
    matrix_kernels(torch.float32, 127, 127)
    other_kernels(*{80: (torch.float32, 5)}.get(architecture, (torch.bfloat16, 64)))
    for entry in compiled.values():
        print(json.dumps(describe(*entry)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
