"""The `napari-esure` script. `main` prepares the process, and then runs one of the commands of `commands.py`.

torch takes seconds to import, so only the commands that need it do so.
"""

import atexit
import gc
import io
import os
import signal
import sys
from pathlib import Path

from napari_esure.cli.commands import app


def main() -> None:
    """Run the command that the script's arguments name."""
    # Python's last garbage collection, over all of torch's objects, would take half a second. Freezing skips them.
    atexit.register(gc.freeze)

    # Where Linux has huge pages, torch is told to use them. With small pages, a quarter of the time of a network pass
    # goes on page faults.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

    # A scheduler's time limit sends SIGTERM, which then ends a run as tidily as Ctrl-C does.
    is_gui = sys.argv[1:2] == ["gui"]
    if not is_gui:
        signal.signal(signal.SIGTERM, signal.default_int_handler)

    # Printing must not fail, although a code page may lack σ, and a file's name may be in no encoding at all.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    app(prog_name="napari-esure")
