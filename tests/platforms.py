"""What the tests must do differently on Windows."""

import multiprocessing
import signal
import socket
import subprocess
import sys

IS_WINDOWS = sys.platform == "win32"
START_METHODS = [n for n in ("fork", "spawn") if n in multiprocessing.get_all_start_methods()]
# torch.compile's own backend needs MSVC there. This one traces just the same.
COMPILER = "aot_eager" if IS_WINDOWS else "inductor"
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


def make_link(link, target):
    """A symbolic link, or a hard one on Windows, where the first needs a privilege."""
    (link.hardlink_to if IS_WINDOWS else link.symlink_to)(target)


def launches(count):
    """For each process to start so that `count` work together: Python's flags, and variables."""
    if not IS_WINDOWS:
        local = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        return [(["-m", "torch.distributed.run", f"--nproc-per-node={count}", *local], {})]
    # There torchrun asks for libuv, which torch's build lacks. So this sets what it would.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    return [([], shared | {"RANK": str(r), "LOCAL_RANK": str(r)}) for r in range(count)]
