from typer.testing import CliRunner

from napari_esure.cli import app
from napari_esure.workflows import journal


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != journal.NAME)
