"""The entry point of the `sparseconv` command.

It is outside the package so that `sparseconv --help` does not wait for torch. Importing any part of
the package imports torch, in order to register operators and safe globals.
"""

import importlib.util
import runpy
import sys
from pathlib import Path


def main() -> int:
    package = importlib.util.find_spec("sparseconv")  # This finds it, and does not import it.
    if package and package.origin and sys.argv[1:] in (["-h"], ["--help"]):
        commands = runpy.run_path(str(Path(package.origin).with_name("cli") / "commands.py"))
        parser, _ = commands["parsers"](version="")
        parser.print_help()
        return 0
    from sparseconv import cli

    return cli.main()
