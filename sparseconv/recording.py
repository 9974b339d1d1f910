"""Whether this thread is inside a call of a module that `compile` returned."""

import threading
from typing import Any


class _Thread(threading.local):
    # While that is so, a `fusion.tracing.trace.Trace`. Layers then give it their work and do not run it.
    trace: Any = None


thread = _Thread()
