"""`sparseconv check`."""

import argparse
import time

from .. import selfcheck
from . import console, flags
from .info import info


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_device(parser)


def check(device: str | None) -> bool:
    """Prints a report, and returns whether anything was wrong."""
    chosen, start, wrong = console.chosen_device(device), time.perf_counter(), 0
    info()
    print(f"\nOn {chosen}, each result's difference from the reference's, and its limit:")
    for line in selfcheck.report(chosen):
        print(line, flush=True)
        wrong += isinstance(line, selfcheck.Outcome) and not line.passed
    verdict = f"{wrong} wrong: do not rely on this device" if wrong else "All right"
    print(f"\n{verdict}. This took {time.perf_counter() - start:.0f} s.")
    return wrong > 0
