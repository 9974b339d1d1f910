"""Ways to keep `make test` short."""

import contextlib
import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


def slow(*case):
    """A further case of a test, which only `make test-slow` runs."""
    return pytest.param(*case, marks=pytest.mark.slow)


def seeds(quick, total):
    return [*range(quick), *map(slow, range(quick, total))]


def in_new_process(code, **variables):
    """What the code prints, in a process that has not imported sparseconv. Its error is raised.

    Importing torch takes seconds, so where a process can fork, that is done once for all of them.
    """
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload(["pytest", "torch"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_printed_by, code, variables).result()


def _printed_by(code, variables):
    os.environ.update(variables)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()
