"""Runs fuzzers. A case depends on the seed and its number alone, so any one can be run again.

Cases run in a child process, under caps on memory and time, so that a crash is reported too.
"""

import argparse
import ctypes
import faulthandler
import math
import mmap
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import native_cases
import parser_cases

import sparseconv

FUZZERS = {"native": native_cases, "parsers": parser_cases}
MEMORY = 2**30  # beyond what the libraries take. The Makefile gives AddressSanitizer the same.
CPU_SECONDS, WAIT_SECONDS = 20, 300  # for one case
MOST_FAILURES = 5
IS_SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")


class Progress(ctypes.Structure):
    _fields_ = (("case", ctypes.c_long), ("refused", ctypes.c_long))


def cap_memory():
    if not IS_SANITIZED:  # which reserves terabytes
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        resource.setrlimit(resource.RLIMIT_DATA, (pages * mmap.PAGESIZE + MEMORY,) * 2)


def run_cases(fuzzer, folder, seed, progress, last, deadline):
    os.dup2(os.open(folder / "stderr.txt", os.O_WRONLY | os.O_CREAT), 2)
    faulthandler.enable(all_threads=False)
    for alarm in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(alarm, all_threads=False, chain=True)
    warnings.simplefilter("ignore")
    cap_memory()
    while progress.case < last and time.monotonic() < deadline:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS), signal.alarm(WAIT_SECONDS)
        progress.refused += not fuzzer.run(random.Random(f"{seed} {progress.case}"), folder)
        progress.case += 1


def fuzz(name, seed, first, cases, seconds):
    """Returns the number of failures."""
    context, failures = multiprocessing.get_context("fork"), 0
    progress = context.RawValue(Progress, first, 0)
    deadline = time.monotonic() + seconds
    print(f"{name}: seed {seed}, on {Path(sparseconv.__file__).parent}", flush=True)
    while failures < MOST_FAILURES:
        folder = Path(tempfile.mkdtemp(prefix="sparseconv-fuzz-"))
        arguments = FUZZERS[name], folder, seed, progress, first + cases, deadline
        (child := context.Process(target=run_cases, args=arguments)).start()
        child.join()
        if child.exitcode == 0:
            shutil.rmtree(folder)
            break
        for line in (folder / "stderr.txt").read_text(errors="replace").splitlines():
            if "AddressSanitizer failed to allocate" not in line:  # That is the cap at work.
                print(line[:300])
        ending = signal.strsignal(-child.exitcode) if child.exitcode < 0 else "see above"
        again = f"{sys.argv[0]} {name} --seed {seed} --first {progress.case} --cases 1"
        print(f"FAILED ({ending}). Its input is in {folder}. To repeat it: {again}", flush=True)
        progress.case, failures = progress.case + 1, failures + 1
    print(f"{name}: {progress.case - first} cases, {progress.refused} refused, {failures} failed")
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fuzzers", nargs="+", choices=FUZZERS)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--cases", type=int, default=math.inf)
    length.add_argument("--seconds", type=float, default=math.inf)
    options = vars(parser.parse_args())
    sys.exit(any([fuzz(name, **options) for name in options.pop("fuzzers")]))  # noqa: C419
