"""Whether this thread is inside a call of a module that `compile` returned."""

import threading
from typing import Any


class _Thread(threading.local):
    # While that is so, a `Trace` of `fusion.tracing`, to which layers then give their work.
    trace: Any = None


thread = _Thread()
