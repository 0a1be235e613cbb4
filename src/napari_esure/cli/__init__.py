"""The `napari-esure` script. torch is imported only by the commands that need it."""

from napari_esure.cli.commands import app


def main() -> None:
    app(prog_name="napari-esure")
