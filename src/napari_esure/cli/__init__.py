"""The `napari-esure` script. torch is imported only by the commands that need it."""

import atexit
import gc

from napari_esure.cli.commands import app


def main() -> None:
    atexit.register(gc.freeze)  # a last collection over torch's objects would take half a second
    app(prog_name="napari-esure")
