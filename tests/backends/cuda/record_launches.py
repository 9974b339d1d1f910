"""Makes each launch both directly and by Triton's dispatch, and prints what the driver was given.

It is a program because a process can either interpret Triton or compile it.
"""

import contextlib
import ctypes
import json

import torch
from idle_gpu import pretend_to_have_a_gpu

SHAPE_AND_STREAM = (0, 28), (32, 8)  # where they are in a CUlaunchConfig, and their sizes


def main():
    driver, seen, sizes, switches = pretend_to_have_a_gpu(), [], [], []
    import triton.language as tl

    from sparseconv.backends import cuda
    from sparseconv.backends.cuda import device, programs
    from sparseconv.backends.cuda.programs import Launcher, Pointers
    from sparseconv.backends.interface import Epilogue, FixedNorm, Running, leaky_relu
    from sparseconv.rulebook import Rulebook

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def record(config, function, parameters):
        parts = [ctypes.string_at(config + start, size) for start, size in SHAPE_AND_STREAM]
        parts += [ctypes.string_at(parameters[place], size) for place, size in enumerate(sizes)]
        seen.append([function, switches[:], *(part.hex() for part in parts)])

    @contextlib.contextmanager
    def switch_to(index):
        switches.append(index)
        yield
        switches.pop()

    def launch_both_ways(launcher, programs, tensors, numbers, last=None):
        kernel, last = launcher._kernel, last or Pointers()
        arguments = *tensors, *last.tensors, *numbers
        kinds = zip(kernel.jit.fn.__annotations__.values(), arguments, strict=False)
        given = [kind for kind, value in kinds if value is not None]
        sizes[:] = [8 if kind is tl.tensor or kind is tl.int64 else 4 for kind in given]
        launch(launcher, programs, tensors, numbers, last)
        dispatches = []
        kernel.jit.pre_run_hooks[:] = [lambda *_, **__: dispatches.append(1)]
        launch(launcher, programs, tensors, numbers, last)
        is_direct = not dispatches
        kernel.dispatch(programs, *arguments, *launcher._constants, options=launcher._options)
        print(json.dumps({"is_direct": is_direct, "launches": seen[-3:]}))

    ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(record, ctypes.c_void_p).value
    launch, Launcher.launch, torch.cuda.device = Launcher.launch, launch_both_ways, switch_to
    # Triton specialises on 1 and on 16s unless told not to, and always on types and alignment.
    for rows, dtype, start in (
        (1, torch.half, 0),
        (32, torch.half, 0),
        (7, torch.bfloat16, 0),
        (7, torch.half, 1),
    ):
        device.is_current = lambda index, rows=rows: rows != 32
        if dtype == torch.bfloat16:  # From here on, it is as with another release of Triton.
            programs._KNOWN_LAUNCHERS = ()
        x, vector = (
            torch.zeros(start + rows * 32, dtype=dtype)[start:].view(rows, 32),
            torch.ones(32),
        )
        table, weight = torch.zeros(27, rows, dtype=torch.int32), torch.zeros(1, 32, 32, 27)
        epilogue = Epilogue(None, FixedNorm(*[vector] * 4, rows / 8), leaky_relu(0.25))
        kernel = cuda.prepare_convolution(cuda.prepare_weight(weight, dtype, packs=True), epilogue)
        kernel(x, Rulebook(table, None, rows == 1), x)
        if dtype == torch.half and not start:
            cuda.weight_gradient(x, x, table, 1)
            running = Running(vector, vector, table.new_zeros((), dtype=torch.int64), 1)
            cuda.batch_norm(x, vector, vector, 1, None, True, running)


if __name__ == "__main__":
    main()
