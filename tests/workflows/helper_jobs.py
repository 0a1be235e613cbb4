"""Functions for helper processes, which import this file by its name."""

import os
from pathlib import Path


def obey(order, is_stopped):
    """Print, as a library might, and then end, or wait to be stopped, or just say which process this is."""
    print("stray output", flush=True)
    if order == "crash":
        os._exit(1)
    if isinstance(order, Path):
        order.write_text("waiting")
        is_stopped.wait()
        order.write_text("stopped")
    return os.getpid()
