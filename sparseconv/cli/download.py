"""`sparseconv download`."""

from pathlib import Path

from ..segmentation.data import samples
from . import console
from .console import say


def download(out: Path, address: str, overwrite: bool) -> None:
    console.check_writable(out)
    for sample in samples.SAMPLES:
        target = out / sample.name
        if target.exists() and sample.matches(target.read_bytes()):
            say(f"{target} is already there")
            continue
        if target.exists() and not overwrite:
            raise FileExistsError(f"{target} is not the sample; pass --overwrite to replace it")
        samples.fetch(sample, target, address)
        say(f"Downloaded {target}")
    say("The points and their labels are published by IGN, the French mapping agency (MIT licence)")
