"""Run the command line, for ``python -m napari_esure``."""

from napari_esure.cli import main

main()
