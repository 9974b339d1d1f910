"""What the tests must do differently on Windows."""

import multiprocessing
import signal
import subprocess
import sys

IS_WINDOWS = sys.platform == "win32"
START_METHODS = [n for n in ("fork", "spawn") if n in multiprocessing.get_all_start_methods()]
# Options of `Popen` for a process that will get a Ctrl-C, which reaches all that share a console.
INTERRUPTIBLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {}

_PRESS_IN_ITS_CONSOLE = """
import ctypes, sys
system = ctypes.windll.kernel32
system.FreeConsole()
assert system.AttachConsole(int(sys.argv[1]))
assert system.SetConsoleCtrlHandler(None, True) and system.GenerateConsoleCtrlEvent(0, 0)
"""


def press_ctrl_c(process):
    if IS_WINDOWS:
        subprocess.run([sys.executable, "-c", _PRESS_IN_ITS_CONSOLE, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)
